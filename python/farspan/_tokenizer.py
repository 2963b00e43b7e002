"""A model's tokenizer and chat template."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import tokenizers

from farspan import _checks, _deepseek_chat
from farspan._files import read_settings, read_text
from farspan._messages import Render, check_messages, render_unfinished

Message = Mapping[str, Any]

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# transformers takes these itself. Handed to the template, they would be ignored without a word.
_TENSOR_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask")


class Tokenizer:
    """The tokenizer.json of a folder, with methods spelled as in transformers."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        settings = read_settings(folder / "tokenizer_config.json")
        self._backend = _load_backend(folder / "tokenizer.json")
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
        # The batch call is the one that releases the GIL and keeps no offsets.
        [encoding] = self._backend.encode_batch_fast(
            [_checks.text("text", text)], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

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

    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()), default=0)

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
        """The token ids of a conversation, or its text. Other keywords are variables of the template."""
        for name in _TENSOR_OPTIONS:
            if options.get(name):
                _checks.refuse(name, "left out, since the result is a plain list", options[name])
        if continue_final_message and add_generation_prompt:
            _checks.refuse(
                "add_generation_prompt", "False with continue_final_message", add_generation_prompt
            )
        variables = self.special_tokens_map | options
        variables.update(tools=tools, documents=documents, add_generation_prompt=add_generation_prompt)
        render = self._choose_format(chat_template, has_tools=tools is not None)
        if continue_final_message:
            render = functools.partial(render_unfinished, render)
        text = render(check_messages(conversation), variables)
        if not tokenize:
            return text
        ids = self.encode(text, add_special_tokens=False)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)} if return_dict else ids

    def _choose_format(self, asked: str | None, *, has_tools: bool) -> Render:
        if self._built_in_format and asked is None and not self.chat_template:
            return self._built_in_format
        from farspan import _chat_template  # Jinja is slow to import

        return functools.partial(_chat_template.render, self._choose_template(asked, has_tools=has_tools))

    def _choose_template(self, asked: str | None, *, has_tools: bool) -> str:
        own = self.chat_template or {}
        templates = {"default": own} if isinstance(own, str) else own
        if asked is not None:
            return templates.get(_checks.text("chat_template", asked), asked)
        name = "tool_use" if has_tools and "tool_use" in templates else "default"
        if name not in templates:
            raise ValueError(
                "the model has no chat template; pass one as chat_template, or use a plain prompt"
            )
        return templates[name]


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


def _add_missing_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Some models list their newest tokens in tokenizer_config.json alone."""
    listed = settings.get("added_tokens_decoder") or {}
    for token_id in sorted(listed, key=int):
        if backend.token_to_id(listed[token_id]["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**listed[token_id])])


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: token for name in _SPECIAL_TOKENS if (token := settings.get(name))}
    return {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}


def _built_in_format(folder: Path) -> Render | None:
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
