"""A model's tokenizer and chat template."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import tokenizers
from tokenizers import decoders, pre_tokenizers

from farspan import _checks, _deepseek_chat
from farspan._files import read_settings, read_text
from farspan._messages import Chat, Format, check_messages
from farspan._text.fitting import fit
from farspan._text.markers import ControlTokens
from farspan._text.prompts import PromptEncoder
from farspan._text.values import plain_data

Message = Mapping[str, Any]

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# transformers takes these itself. Handed to the template, they would be ignored without a word.
_TENSOR_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask")
_OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json")


class Tokenizer:
    """The tokenizer.json of a folder, with methods spelled as in transformers."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        settings = read_settings(folder / "tokenizer_config.json")
        if not has_tokenizer(folder):
            raise FileNotFoundError(why_no_tokenizer(folder))
        self._backend = _load_backend(folder / "tokenizer.json")
        _apply_llama_spacing(self._backend, settings)
        try:
            _add_missing_tokens(self._backend, settings)
            self.special_tokens_map = _special_tokens(
                read_settings(folder / "special_tokens_map.json") | settings
            )
            templates = _template_files(folder) or _inline_templates(settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise OSError(f"{folder / 'tokenizer_config.json'} has a malformed entry: {error!r}") from None
        # One template, or several by name.
        self.chat_template: str | dict[str, str] | None = (
            templates["default"] if list(templates) == ["default"] else templates or None
        )
        self._built_in_format = None if templates else _built_in_format(folder)
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.bos_token_id = self.convert_tokens_to_ids(self.bos_token) if self.bos_token else None
        self.eos_token_id = self.convert_tokens_to_ids(self.eos_token) if self.eos_token else None
        added = self._backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._control = ControlTokens(added)
        unknown = getattr(self._backend.model, "unk_token", self.special_tokens_map.get("unk_token"))
        self._prompts = PromptEncoder(self._backend, self._control, self._control.ids.get(unknown or ""))

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat template, or a format that is built in."""
        return bool(self.chat_template or self._built_in_format)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(_checks.text("token", token))
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._backend, _checks.text("text", text), add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that has no token, as in the padding of a model's vocabulary, gives no text."""
        ids = _checks.token_ids("token_ids", token_ids if isinstance(token_ids, Iterable) else [token_ids])
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def _is_silent(self, token_id: int, *, skip_special_tokens: bool) -> bool:
        """Whether `decode` leaves this id out."""
        return (skip_special_tokens and token_id in self._special_ids) or self._piece(token_id) is None

    def _piece(self, token_id: int) -> str | None:
        """As the vocabulary spells it."""
        piece: str | None = self._backend.id_to_token(token_id)
        return piece

    @overload
    def apply_chat_template(
        self, conversation: Sequence[Message], *, tokenize: Literal[False], **options: Any
    ) -> str: ...
    @overload
    def apply_chat_template(
        self, conversation: Sequence[Message], *, return_dict: Literal[True], **options: Any
    ) -> dict[str, list[int]]: ...
    @overload
    def apply_chat_template(self, conversation: Sequence[Message], **options: Any) -> list[int]: ...
    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **options: Any,
    ) -> str | list[int] | dict[str, list[int]]:
        """The token ids of a conversation, or its text. Other keywords are variables of the template.

        In the ids, only the template makes control tokens. The text cannot tell them from their spelling.
        """
        for name in _TENSOR_OPTIONS:
            if value := options.pop(name, None):
                _checks.refuse(name, "left out, since the result is a plain list", value)
        options.update(tools=tools, documents=documents, add_generation_prompt=add_generation_prompt)
        chat = self._prepare_chat(conversation, options, chat_template, continues=continue_final_message)
        if not tokenize:
            return chat.render()
        ids = self._prompts.encode(chat, _encode)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)} if return_dict else ids

    def _prepare_chat(
        self,
        conversation: Sequence[Message],
        variables: Mapping[str, Any],
        template: str | None = None,
        *,
        continues: bool,
    ) -> Chat:
        """`variables` include `tools`, `documents` and `add_generation_prompt`."""
        if continues and variables["add_generation_prompt"]:
            _checks.refuse("add_generation_prompt", "False with continue_final_message", True)
        if "messages" in variables:
            raise ValueError("messages is the conversation, and cannot also be given as a variable")
        variables = {name: plain_data(name[:100], value) for name, value in variables.items()}
        for name in ("tools", "documents"):
            if not isinstance(variables[name], list | tuple | None):
                _checks.refuse(name, "a list", variables[name])
            variables[name] = variables[name] or None  # Some templates announce even an empty list.
        format = self._choose_format(template, has_tools=bool(variables["tools"]))
        return fit(Chat(format, check_messages(conversation), variables, continues))

    def _choose_format(self, asked: str | None, *, has_tools: bool) -> Format:
        if self._built_in_format and asked is None and not self.chat_template:
            return self._built_in_format
        own = self.chat_template or {}
        templates = {"default": own} if isinstance(own, str) else own
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if asked is not None:
            name = _checks.text("chat_template", asked)
        elif name not in templates:
            raise ValueError(
                "the model has no chat template; pass one as chat_template, or use a plain prompt"
            )
        from farspan._chat_template import read_template  # Jinja is slow to import

        return read_template(
            templates.get(name, name),
            tuple(self.special_tokens_map.items()),
            is_own=name in templates,
            is_for_tools=name == "tool_use",
        )


def has_tokenizer(folder: Path) -> bool:
    # A link to nothing is a damaged tokenizer, and not the lack of one.
    return os.path.lexists(folder / "tokenizer.json")


def why_no_tokenizer(folder: Path) -> str:
    """What the folder lacks, and how to make it. A download from the hub leaves the older files out."""
    older = " and ".join(name for name in _OLDER_FILES if (folder / name).exists())
    origin = str(folder) if older else "NAME"
    command = f"AutoTokenizer.from_pretrained({origin!r}).save_pretrained({str(folder)!r})"
    source = f", only {older}; transformers makes it" if older else "; if the model has a tokenizer, make it"
    return f"{folder} has no tokenizer.json{source} with {command}"


def _encode(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # The batch call is the one that releases the GIL and keeps no offsets.
    [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise OSError(f"{path} is not a valid tokenizer: {error}") from None
    # Some files keep the limits that they were trained with, which would cut a long prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _apply_llama_spacing(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """For Llama 2's kind, transformers takes the leading space from the settings and not from the file."""
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama and getattr(backend.model, "byte_fallback", False)):  # DeepSeek's have only the name.
        return
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)


def _add_missing_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Some models list their newest tokens in tokenizer_config.json alone."""
    listed = settings.get("added_tokens_decoder") or {}
    for token_id in sorted(listed, key=int):
        if backend.token_to_id(listed[token_id]["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**listed[token_id])])


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: token for name in _SPECIAL_TOKENS if (token := settings.get(name))}
    return {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}


def _built_in_format(folder: Path) -> Format | None:
    return _deepseek_chat.FORMATS.get(str(read_settings(folder / "config.json").get("model_type")))


def _template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    paths["default"] = folder / "chat_template.jinja"
    return {name: read_text(path) for name, path in paths.items() if path.exists()}


def _inline_templates(settings: Mapping[str, Any]) -> dict[str, str]:
    inline = settings.get("chat_template") or []
    return (
        {"default": inline} if isinstance(inline, str) else {one["name"]: one["template"] for one in inline}
    )
