"""A model's tokenizer and chat template."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, overload

from farspan import _checks
from farspan._documents.document import Document
from farspan._files import read_settings, read_text
from farspan._gguf import Metadata
from farspan._text.chat import deepseek
from farspan._text.chat.built_in_tools import with_tools
from farspan._text.chat.fitting import fit
from farspan._text.chat.messages import Chat, Format, Message, Messages, check_conversation, check_messages
from farspan._text.chat.prompts import ChatPrompt, Encode, PromptEncoder
from farspan._text.chat.system_messages import with_system_anywhere
from farspan._text.chat.values import plain_data
from farspan._text.tokens import from_folder, from_gguf
from farspan._text.tokens.markers import ControlTokens
from farspan._text.tokens.vocabulary import Vocabulary, encode_whole

# transformers takes these itself. Handed to the template, they would be ignored without a word.
_TENSOR_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_assistant_tokens_mask")
# GGUF's names for the model types whose chat formats are built in.
_MODEL_TYPES = {"deepseek32": "deepseek_v32", "deepseek4": "deepseek_v4"}


class Tokenizer:
    """The tokenizer of a folder or a GGUF file, with methods spelled as in transformers."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder)
        self.name_or_path = str(path)
        self.vocabulary, templates, model_type = _read_gguf(path) if path.is_file() else _read_folder(path)
        self.special_tokens_map = self.vocabulary.special_tokens
        # A model has one template, or several by name.
        self.chat_template: str | dict[str, str] | None = (
            templates["default"] if list(templates) == ["default"] else templates or None
        )
        self._built_in_format = deepseek.FORMATS.get(model_type or "")
        # Each conversation begins with these. Its own system message replaces theirs.
        self.opening_messages: Sequence[Message] = ()
        self.bos_token = self.special_tokens_map.get("bos_token")
        self.eos_token = self.special_tokens_map.get("eos_token")
        self.bos_token_id = self.convert_tokens_to_ids(self.bos_token) if self.bos_token else None
        self.eos_token_id = self.convert_tokens_to_ids(self.eos_token) if self.eos_token else None
        self._prompts = PromptEncoder(self.vocabulary)

    def __len__(self) -> int:
        return int(self.vocabulary.backend.get_vocab_size())

    @property
    def can_chat(self) -> bool:
        """Whether the model has a chat template, or a format that is built in."""
        return bool(self.chat_template or self._built_in_format)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id: int | None = self.vocabulary.backend.token_to_id(_checks.text("token", token))
        return token_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode_whole(self.vocabulary.backend, _checks.text("text", text), add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that has no token, as in the padding of a model's vocabulary, gives no text."""
        ids = _checks.token_ids("token_ids", token_ids if isinstance(token_ids, Iterable) else [token_ids])
        if unused := self.vocabulary.unused_ids:
            ids = [token_id for token_id in ids if token_id not in unused]
        return str(self.vocabulary.backend.decode(ids, skip_special_tokens=skip_special_tokens))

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
        chat = self.prepare_chat(conversation, options, chat_template, continues=continue_final_message)
        if not tokenize:
            return chat.render()
        ids = self.encode_chat(chat)
        return {"input_ids": ids, "attention_mask": [1] * len(ids)} if return_dict else ids

    def prepare_chat(
        self,
        conversation: Sequence[Message],
        variables: Mapping[str, Any],
        template: str | None = None,
        *,
        continues: bool,
    ) -> Chat:
        """Checks a conversation and fits it to the model's chat format.

        `variables` must include `tools`, `documents` and `add_generation_prompt`.
        """
        if continues and variables["add_generation_prompt"]:
            _checks.refuse("add_generation_prompt", "False with continue_final_message", True)
        if "messages" in variables:
            raise ValueError("messages is the conversation, and cannot also be given as a variable")
        if isinstance(given := variables["documents"], list | tuple) and any(
            isinstance(one, Document) for one in given
        ):
            raise ValueError("documents is a variable of the template; put a Document in a message's content")
        variables = {name: plain_data(name[:100], value) for name, value in variables.items()}
        for name in ("tools", "documents"):
            if not isinstance(variables[name], list | tuple | None):
                _checks.refuse(name, "a list", variables[name])
            variables[name] = variables[name] or None  # Some templates announce even an empty list.
        has_tools = bool(variables["tools"])
        format = self._choose_format(template, has_tools=has_tools)
        messages, documents = check_conversation(conversation)
        if self.opening_messages:
            messages = _opened_with(check_messages(self.opening_messages), messages)
        if format is not self._built_in_format:
            format = _with_what_it_lacks(format, messages, has_tools=has_tools)
        if documents and (seconds := documents[0].stored_at) is not None:
            format = _at_time(format, seconds)
        return fit(Chat(format, messages, variables, continues, documents=documents))

    def encode_chat(self, chat: Chat, encode: Encode = encode_whole) -> ChatPrompt:
        """`encode` turns plain text into ids. The server passes one that gives up on too long a text."""
        prompt = self._prompts.encode(chat, encode)
        if (start := self.vocabulary.chat_start_id) is not None and prompt[:1] != [start]:
            prompt.insert(0, start)
        return prompt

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
                "the model has no chat template; pass one as chat_template, name the original model as "
                "tokenizer, or use a plain prompt"
            )
        from farspan._text.chat.template import read_template  # Jinja is slow to import

        return read_template(
            templates.get(name, name),
            tuple(self.special_tokens_map.items()),
            is_own=name in templates,
            is_for_tools=name == "tool_use",
        )


def _with_what_it_lacks(template: Format, messages: Messages, *, has_tools: bool) -> Format:
    """A template is probed only for a conversation that asks more of it than plain turns."""
    if has_tools or any("tool_calls" in message for message in messages):
        return with_tools(template, has_tools=has_tools)
    has_late_system = any(message["role"] in ("system", "developer") for message in messages[1:])
    return with_system_anywhere(template) if has_late_system else template


def _at_time(format: Format, seconds: int) -> Format:
    """Stops a template's clock, since today's date would change the prefix of a stored document."""
    clock = {"strftime_now": datetime.fromtimestamp(seconds).strftime}

    def render(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
        return format.render(messages, {**variables, **clock}, control)

    return dataclasses.replace(format, render=render)


def _opened_with(opening: Messages, messages: Messages) -> Messages:
    if messages[0]["role"] not in ("system", "developer"):
        return opening + messages
    return [messages[0], *(one for one in opening if one["role"] != "system"), *messages[1:]]


def _read_gguf(path: Path) -> tuple[Vocabulary, dict[str, str], str | None]:
    """The vocabulary, the templates by name, and the model's type if there is no template."""
    metadata = Metadata(path)
    vocabulary = from_gguf.read_vocabulary(metadata)
    key = "tokenizer.chat_template"
    keys = {name: f"{key}.{name}" for name in metadata.under(f"{key}.")} | {"default": key}
    templates = {name: text for name, own in keys.items() if (text := metadata.get(own, str))}
    architecture = metadata.get("general.architecture", str) or ""
    return vocabulary, templates, None if templates else _MODEL_TYPES.get(architecture)


def _read_folder(folder: Path) -> tuple[Vocabulary, dict[str, str], str | None]:
    from_folder.require_tokenizer(folder)
    settings = read_settings(folder / "tokenizer_config.json")
    vocabulary = from_folder.read_vocabulary(folder, settings)
    with from_folder.reading_settings(folder):
        templates = _template_files(folder) or _inline_templates(settings)
    model_type = None if templates else str(read_settings(folder / "config.json").get("model_type"))
    return vocabulary, templates, model_type


def _template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    paths["default"] = folder / "chat_template.jinja"
    return {name: read_text(path) for name, path in paths.items() if path.exists()}


def _inline_templates(settings: Mapping[str, Any]) -> dict[str, str]:
    inline = settings.get("chat_template") or []
    return (
        {"default": inline} if isinstance(inline, str) else {one["name"]: one["template"] for one in inline}
    )
