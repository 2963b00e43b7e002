"""Builds a tokenizer from the vocabulary in a GGUF file: byte-level BPE, or SentencePiece's BPE."""

from typing import Any, NoReturn

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from farspan._gguf import Metadata
from farspan._text.tokens.splitting import SPLITTINGS, Splitting
from farspan._text.tokens.vocabulary import NoTokenizer, Vocabulary

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # The sixth type is a byte's.
# From GGUF's names of special tokens to those of transformers, which has none for the ends of turns.
_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_BOUNDARIES = ("bos", "eos", "eot", "eom")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file names none
# llama.cpp's converter takes DeepSeek's markers of tool calls for special tokens, which replies leave out.
_DEEPSEEK_CALLS = "<｜tool"
_LONGEST_PIECE = 512  # SentencePiece's own limit, in characters
_ADVICE = "give tokenizer= (--tokenizer) the folder or hub name of the original model"


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    model = metadata.get(_KEY + "model", str)
    if model in (None, "none", "no_vocab"):
        raise NoTokenizer(f"{metadata.path} has no vocabulary; for text, {_ADVICE}")
    if model not in ("gpt2", "llama"):
        _refuse_as_unknown(metadata, "model", model)
    splitting = _splitting(metadata) if model == "gpt2" else None
    tokens, kinds = _read_tokens(metadata)
    named = _named_ids(metadata, len(tokens), {} if splitting else _SENTENCEPIECE_IDS)
    if splitting:
        backend = _byte_level(metadata, tokens, splitting)
    else:
        backend = _sentencepiece(metadata, tokens, kinds, named.get("unknown"))
    backend.add_tokens(_added_tokens(tokens, kinds, named))

    adds_bos = metadata.get(_KEY + "add_bos_token", bool)
    if adds_bos is None:
        adds_bos = splitting is None or splitting.adds_bos
    first = named.get("bos") if adds_bos else None
    last = named.get("eos") if metadata.get(_KEY + "add_eos_token", bool) else None
    backend.post_processor = _framing(tokens, first, last)
    return Vocabulary(
        backend,
        {name: tokens[named[own]] for own, name in _NAMES.items() if own in named},
        unused_ids=frozenset(token_id for token_id, kind in enumerate(kinds) if kind == _UNUSED),
        chat_start_id=first,  # llama.cpp adds it, so some who convert a model take it out of the template.
    )


def _splitting(metadata: Metadata) -> Splitting:
    name = metadata.get(_KEY + "pre", str)
    if name is None:
        raise ValueError(f"{metadata.path} lacks {_KEY}pre, which says how to split text; {_ADVICE}")
    if name not in SPLITTINGS:
        _refuse_as_unknown(metadata, "pre", name)
    return SPLITTINGS[name]


def _refuse_as_unknown(metadata: Metadata, key: str, value: str) -> NoReturn:
    raise ValueError(f"{metadata.path}: {_KEY}{key} {value[:100]!r} is not supported; {_ADVICE}")


def _read_tokens(metadata: Metadata) -> tuple[list[str], list[int]]:
    """The tokens and their types, without the unused ones that pad the end.

    Other unused tokens stay, since the library would give the ids of a gap to tokens that are added later.
    """
    tokens = metadata.get_list(_KEY + "tokens", str)
    kinds = _for_each_token(metadata, "token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    kinds = [kind if token else _UNUSED for token, kind in zip(tokens, kinds, strict=True)]
    while kinds and kinds[-1] == _UNUSED:
        kinds.pop()
    if not kinds:
        metadata.refuse(_KEY + "tokens", "a list of tokens", tokens)
    return [f"[PAD{at}]" if kind == _UNUSED else tokens[at] for at, kind in enumerate(kinds)], kinds


def _for_each_token(metadata: Metadata, key: str, kind: type[Any], count: int) -> list[Any]:
    values = metadata.get_list(_KEY + key, kind)
    if values and len(values) < count:
        metadata.refuse(_KEY + key, f"as long as the {count} tokens", len(values))
    return values[:count]


def _named_ids(metadata: Metadata, count: int, defaults: dict[str, int]) -> dict[str, int]:
    """Some files say that there is no such token with an id that is out of range."""
    given = {name: metadata.get(f"{_KEY}{name}_token_id", int) for name in (*_NAMES, *_BOUNDARIES)}
    ids = defaults | {name: token_id for name, token_id in given.items() if token_id is not None}
    return {name: token_id for name, token_id in ids.items() if 0 <= token_id < count}


def _added_tokens(tokens: list[str], kinds: list[int], named: dict[str, int]) -> list[tokenizers.AddedToken]:
    """The tokens that are matched whole, before a text is split."""
    # Older files may have the start or the end of a turn as a token of another type.
    ends = {named[name] for name in _BOUNDARIES if name in named and tokens[named[name]].startswith("<")}
    special = ends | {token_id for token_id, kind in enumerate(kinds) if kind in (_UNKNOWN, _CONTROL)}
    return [
        tokenizers.AddedToken(
            tokens[token_id],
            special=token_id in special and not tokens[token_id].startswith(_DEEPSEEK_CALLS),
            normalized=False,
        )
        for token_id, kind in enumerate(kinds)
        if kind == _USER_DEFINED or token_id in special
    ]


def _framing(tokens: list[str], first: int | None, last: int | None) -> processors.TemplateProcessing:
    """Puts these tokens around a plain prompt. They go by other names, since theirs may hold any sign."""
    ids = {name: one for name, one in (("first", first), ("last", last)) if one is not None}
    return processors.TemplateProcessing(
        single=[name for name in ("first", "$A", "last") if name in ids or name == "$A"],
        special_tokens=[{"id": name, "ids": [one], "tokens": [tokens[one]]} for name, one in ids.items()],
    )


def _byte_level(metadata: Metadata, tokens: list[str], splitting: Splitting) -> tokenizers.Tokenizer:
    ids, merges = _ids_of(metadata, tokens), metadata.get_list(_KEY + "merges", str)
    if not merges:
        raise ValueError(f"{metadata.path} lacks {_KEY}merges; {_ADVICE}")
    try:
        if _most_bytes(merges) - 1 > _most_bytes(tokens):  # The library would panic.
            raise ValueError("one is longer than any token")
        pairs: list[Any] = [tuple(merge.split(" ")) for merge in merges]
        backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=splitting.ignores_merges))
    except Exception as error:  # the library raises nothing narrower
        cause = " ".join(str(error).split())[:200]
        raise OSError(f"{metadata.path}: {_KEY}merges must be pairs of tokens: {cause}") from None
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)))


def _sentencepiece(
    metadata: Metadata, tokens: list[str], kinds: list[int], unknown: int | None
) -> tokenizers.Tokenizer:
    ids = _ids_of(metadata, tokens)
    scores = _for_each_token(metadata, "scores", float, len(tokens)) or [0.0] * len(tokens)
    pieces = {token: scores[at] for at, token in enumerate(tokens) if kinds[at] == _NORMAL}
    unk_token = None if unknown is None else tokens[unknown]
    model = models.BPE(ids, _merges_by_score(pieces), unk_token=unk_token, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    before = [normalizers.Replace(" ", "▁")]
    after = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    adds_space = metadata.get(_KEY + "add_space_prefix", bool) is not False
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), *before] if adds_space else before)
    backend.decoder = decoders.Sequence([*after, decoders.Strip(" ", left=1)] if adds_space else after)
    return backend


def _merges_by_score(pieces: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece with the best score, leftmost first.

    Runs of spaces share a score. Putting longer left halves first makes such a run grow from the left.
    """
    if len(set(pieces.values())) == 1:  # A file made from tokenizer.json has no scores, but their order.
        pieces = {piece: -float(rank) for rank, piece in enumerate(pieces)}
    ranked = sorted(
        (-score, -cut, -len(piece), piece)
        for piece, score in pieces.items()
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(piece[:-minus_cut], piece[-minus_cut:]) for _, minus_cut, _, piece in ranked]


def _ids_of(metadata: Metadata, tokens: list[str]) -> dict[str, int]:
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):
        repeated = next(token for token_id, token in enumerate(tokens) if ids[token] != token_id)
        raise ValueError(f"{metadata.path} has the token {repeated[:100]!r} twice; {_ADVICE}")
    return ids
