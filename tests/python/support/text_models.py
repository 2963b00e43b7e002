"""Small tokenizers, a chat template, a model that says what it is told to, and tools for it to call."""

import itertools
import json
import shutil

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from farspan._text.chat.prompts import ChatPrompt
from farspan._text.replies.parser import ReplyParser
from farspan._text.tokens.markers import NO_TOKENS
from farspan._text.tools.use import ToolUse

# In both tokenizers, ids below 256 are the bytes. The models have 320 ids, so the last ones have no token.
AB, CD, START, END, PADDING = 256, 257, 258, 259, 319
VOCAB_SIZE = 320

# It uses what Qwen3's does: namespace, a reversed slice, string methods, tojson and enable_thinking.
TEMPLATE = """\
{% set state = namespace(last_question=none) %}
{% for turn in messages[::-1] %}
  {% if state.last_question is none and turn.role == 'user' and not turn.content.startswith('!') %}
    {% set state.last_question = loop.revindex0 %}
  {% endif %}
{% endfor %}
{% for tool in tools or [] %}
<|start|>tool {{ tool | tojson }}<|end|>
{% endfor %}
{% for turn in messages %}
  {% if turn.role not in ['system', 'user', 'assistant', 'tool'] %}
    {{ raise_exception('no such role: ' + turn.role) }}
  {% endif %}
  {% set words = turn.content %}
  {% if '</think>' in words and state.last_question is not none and loop.index0 < state.last_question %}
    {% set words = words.split('</think>')[-1].lstrip('\\n') %}
  {% endif %}
<|start|>{{ turn.role + ': ' + words }}
  {%- for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>
{% endfor %}
{% if add_generation_prompt %}
<|start|>assistant:
  {%- if enable_thinking is defined and enable_thinking is false %} <think></think>{% endif %}
{% endif %}
"""


def write_byte_tokenizer(folder, **settings):
    """Byte-level, like Qwen's. `settings` are laid over its tokenizer_config.json."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = map(chr, itertools.count(256))
    vocab = {chr(byte) if byte in printable else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocab | {"ab": AB, "cd": CD}, [("a", "b"), ("c", "d")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    return _save(backend, folder, {"eos_token": "<|end|>", "chat_template": TEMPLATE, **settings})


def write_piece_tokenizer(folder, **settings):
    """Like Llama 2's: it adds a start token and a space, drops that space again, and falls back on bytes."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab |= {"▁a": AB, "▁b": CD, "<|start|>": START, "<|end|>": END, "▁": 260, "a": 261, "b": 262}
    backend = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", START)])
    return _save(backend, folder, {"bos_token": "<|start|>", "eos_token": "<|end|>", **settings})


def added_tokens(contents, special=()):
    """An added_tokens_decoder for the byte-level tokenizer. The ids begin at 260."""
    return {str(260 + i): {"content": one, "special": one in special} for i, one in enumerate(contents)}


def _save(backend, folder, settings):
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_tokenizer(checkpoint, folder, **settings):
    """A copy of the checkpoint, with the byte-level tokenizer."""
    return write_byte_tokenizer(shutil.copytree(checkpoint, folder, dirs_exist_ok=True), **settings)


def scripted_model(folder, script, *, eos_token_id=None, **settings):
    """A Llama in which each token of `script` calls up the next, and any other token the first.

    Its layer adds nothing, so the head alone decides, and leaves sampling no choice.
    """
    assert len(set(script)) == len(script)
    following = dict(itertools.pairwise(script))
    head = np.zeros((VOCAB_SIZE, VOCAB_SIZE), np.float32)
    head[[following.get(token, script[0]) for token in range(VOCAB_SIZE)], range(VOCAB_SIZE)] = 10
    inner = 32
    reading = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    tensors = {
        "lm_head": head,
        "model.embed_tokens": np.eye(VOCAB_SIZE),
        "model.layers.0.self_attn.o_proj": np.zeros((VOCAB_SIZE, inner)),
        "model.layers.0.mlp.down_proj": np.zeros((VOCAB_SIZE, inner)),
        **{f"model.layers.0.{name}": np.zeros((inner, VOCAB_SIZE)) for name in reading},
        **{f"model.{name}": np.ones(VOCAB_SIZE) for name in norms},
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": VOCAB_SIZE,
        "intermediate_size": inner,
        "num_attention_heads": 1,
        "head_dim": inner,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }
    write_byte_tokenizer(folder, **settings)
    weights = {f"{name}.weight": tensor.astype(np.float32) for name, tensor in tensors.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_token_id}))
    return folder


def tool(name, /, *, strict=None, **properties):
    """A tool in OpenAI's form, whose arguments are all required."""
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": parameters} | ({} if strict is None else {"strict": strict})
    return {"type": "function", "function": function}


def chat_prompt(form, before=""):
    """A prompt without ids, whose reply has the given format and comes after that marker of reasoning."""
    prompt = ChatPrompt()
    prompt.reply_format, prompt.last_marker = form, before
    return prompt


def reply_parser(form, tools, *, before="", control=NO_TOKENS, **use):
    return ReplyParser(chat_prompt(form, before), control, ToolUse(tools, **use))


def parse_reply(pieces, form, tools, *, is_whole=True, **options):
    """The reasoning, the content, and each call's name and joined arguments."""
    parser, reasoning, content, calls = reply_parser(form, tools, **options), [], [], []
    for index, piece in enumerate(pieces):
        parts = parser.add(piece, last=index == len(pieces) - 1, is_whole=is_whole)
        reasoning.append(parts.reasoning)
        content.append(parts.content)
        for call in parts.calls:
            calls += [] if call.name is None else [(call.name, [])]
            assert call.index == len(calls) - 1
            calls[-1][1].append(call.arguments)
    return "".join(reasoning), "".join(content), [(name, "".join(given)) for name, given in calls]
