"""The keys in which GGUF stores a tokenizer, and files that hold only keys."""

import json

import gguf
from gguf_files import Contents

KEY = "tokenizer.ggml."


def tokenizer_keys(folder, pre="gpt-2", padded_to=0):
    """What llama.cpp's converter makes of a folder's byte-level tokenizer."""
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    entries = {index: (token, gguf.TokenType.NORMAL) for token, index in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    count = max(padded_to, max(entries) + 1)
    tokens, kinds = zip(
        *(entries.get(at, (f"[PAD{at}]", gguf.TokenType.UNUSED)) for at in range(count)), strict=True
    )
    keys = {
        KEY + "model": "gpt2",
        KEY + "pre": pre,
        KEY + "tokens": list(tokens),
        KEY + "token_type": list(map(int, kinds)),
        KEY + "merges": [one if isinstance(one, str) else " ".join(one) for one in spec["model"]["merges"]],
        "tokenizer.chat_template": settings.get("chat_template"),
    }
    named = {name: settings.get(f"{name}_token") for name in ("bos", "eos")}
    return keys | {f"{KEY}{name}_token_id": tokens.index(token) for name, token in named.items() if token}


def write_keys(path, keys, architecture="llama"):
    """A key whose value is None is left out."""
    return Contents(architecture, {key: value for key, value in keys.items() if value is not None}, {}).write(
        path
    )
