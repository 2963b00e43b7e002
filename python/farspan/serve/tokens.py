"""/tokenize and /detokenize, which take the bodies of both vLLM and llama.cpp, and the count of a chat."""

from farspan import _checks
from farspan.serve.chat_fields import take_prompt
from farspan.serve.completion_fields import ChunkOptions, take_settings
from farspan.serve.conversation import ChatRequest, encode_prompt
from farspan.serve.dialects import TOKEN_LIMITS
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.handler import Json, Query
from farspan.serve.model import ServedModel
from farspan.serve.reasoning import take_reasoning

MAX_SPELLED_TOKENS = 2**18  # that one request may have turned into text


class Tokenize(Query):
    """llama.cpp's `content` gets no special tokens by default, and vLLM's `prompt` does."""

    prompt_field = "prompt"

    def answer(self, model: ServedModel, fields: Fields) -> Json:
        model.card(fields.take("model", _checks.text, "") or model.names[0])
        with_strings = fields.take("return_token_strs", _checks.boolean, False)
        with_pieces = fields.take("with_pieces", _checks.boolean, False)
        if fields.peek("messages") is not None:
            request = ChatRequest(**take_prompt(fields, take_reasoning(fields)))
            fields.finish()
            ids: list[int] = encode_prompt(model, request, must_fit=False)
        else:
            is_vllm = fields.peek("content") is None
            text = fields.need("prompt" if is_vllm else "content", _checks.text)
            adds = fields.take("add_special_tokens" if is_vllm else "add_special", _checks.boolean, is_vllm)
            fields.finish()
            ids = model.encode(text, add_special_tokens=adds, must_fit=False)
        if with_strings or with_pieces:
            _require_few(ids, "return_token_strs" if with_strings else "with_pieces")
        vocabulary = model.tokenizer_for("text").vocabulary
        return {
            "count": len(ids),
            "max_model_len": model.max_model_len,
            "tokens": [{"id": token, "piece": _piece(model, token)} for token in ids] if with_pieces else ids,
            "token_strs": list(map(vocabulary.piece, ids)) if with_strings else None,
        }


class Detokenize(Query):
    prompt_field = "tokens"

    def answer(self, model: ServedModel, fields: Fields) -> Json:
        model.card(fields.take("model", _checks.text, "") or model.names[0])
        ids = fields.need("tokens", _checks.token_ids)
        fields.finish()
        _require_few(ids, "tokens")
        tokenizer = model.tokenizer_for("text")
        size = max(len(tokenizer), model.vocab_size)
        _checks.integer("tokens: a token id", max(ids, default=0), high=size - 1)
        text = tokenizer.decode(ids)
        return {"prompt": text, "content": text}


class ChatInputTokens(Query):
    """llama.cpp's /v1/chat/completions/input_tokens. The body may have the usual settings of a chat."""

    translates = True

    def answer(self, model: ServedModel, fields: Fields) -> Json:
        ChunkOptions.take(fields)
        request = ChatRequest(**take_settings(fields, model), **take_prompt(fields, take_reasoning(fields)))
        for name in TOKEN_LIMITS:
            fields.take(name, _checks.integer, 0, low=1)
        fields.finish()
        model.card(request.model or model.names[0])
        return {"input_tokens": len(encode_prompt(model, request, must_fit=False))}


def _require_few(ids: list[int], param: str) -> None:
    if len(ids) > MAX_SPELLED_TOKENS:
        message = f"{param} may spell at most {MAX_SPELLED_TOKENS} tokens, got {len(ids)}"
        raise ApiError(400, message, param=param)


def _piece(model: ServedModel, token: int) -> str | list[int]:
    """A part of a character is given as its bytes."""
    raw = model.token_texts.bytes_of(token)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
