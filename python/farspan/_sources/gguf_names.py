"""Chooses among the GGUF files of a folder or a repository, by their names alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# A tag names a quantisation, such as Q4_K_M, IQ4_XS, UD-Q4_K_XL, BF16 or MXFP4_MOE.
_TAG = re.compile(
    r"(?<![A-Z0-9])(UD-)?([IT]?Q\d|MXFP4|NVFP4|BF16|FP?16|FP?32)(_[A-Z0-9]{1,3})*(?![A-Z0-9])", re.IGNORECASE
)
_DRAFTS = ("mtp-", "eagle3-", "dflash-", "dspark-")  # llama.cpp names heads for drafts so.


def is_gguf_name(file: str) -> bool:
    return file.lower().endswith(".gguf")


def is_model(file: str) -> bool:
    """Projectors for images, importance matrices and heads for drafts are GGUF files too."""
    name = file.rpartition("/")[2].lower()
    is_matrix = "imatrix" in name and not _TAG.search(name)  # A model may say that it was made with one.
    return is_gguf_name(name) and not (is_matrix or "mmproj" in name or name.startswith((*_DRAFTS, ".")))


def files_in(folder: Path) -> list[str]:
    """The files of models in a folder, and in those of its folders that are named after a quantisation."""
    inner = [path for child in folder.glob("*") if _TAG.search(child.name) for path in child.glob("*")]
    names = (path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *inner])
    return list(filter(is_model, names))


def parts_of(file: str) -> list[str]:
    """The names of all the parts of a split file, in order, or else its own."""
    if not (split := _SPLIT.search(file)):
        return [file]
    return [_SPLIT.sub(f"-{part:05}-of-{split[1]}", file) for part in range(1, max(int(split[1]), 1) + 1)]


def choose(source: str, files: Iterable[str], tag: str | None, usual_tags: Sequence[str] = ()) -> str:
    """The file that `tag` names, or its first part. With no tag it is the only one, or has a usual tag."""
    # A model may be there both whole and in parts. The whole file has the shorter name, and comes last.
    in_order = sorted(filter(is_model, files), key=lambda file: (-len(file), file))
    models = sorted({_stem(file): parts_of(file)[0] for file in in_order}.values())
    if not models:
        raise FileNotFoundError(f"{source} has no GGUF file of a model")
    if tag is not None:
        matches = _matches(models, tag)
    else:
        matches = next(filter(None, (_matches(models, usual) for usual in usual_tags)), models)
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(sorted(_shortest_name(file, models) for file in matches or models))
    problem = "several GGUF models" if matches else "no GGUF file"
    problem += "" if tag is None else f" with the tag {tag!r}"
    raise ValueError(f"{source} has {problem}; name one as {source}:TAG, where TAG is one of {choices}")


def _matches(models: list[str], tag: str) -> list[str]:
    """The files that fit a tag best. A tag may also be a file's name, or the end of it."""
    stem, asked = _stem(tag), _spelt(tag)
    for fits in (
        lambda file: _stem(file) == stem,
        lambda file: _tag_of(file) == asked,
        lambda file: _tag_of(file) == f"UD-{asked}",
        lambda file: _stem(file).endswith((f"-{stem}", f".{stem}", f"/{stem}")),
    ):
        if found := list(filter(fits, models)):
            return found
    return []


def _shortest_name(file: str, models: list[str]) -> str:
    tag = _tag_of(file)
    return tag if tag and _matches(models, tag) == [file] else file


def _stem(file: str) -> str:
    return _SPLIT.sub("", file).lower().removesuffix(".gguf")


def _tag_of(file: str) -> str | None:
    """The last tag counts, since a name may also say what the file was made from."""
    tags = [found[0] for found in _TAG.finditer(_stem(file))]
    return _spelt(tags[-1]) if tags else None


def _spelt(tag: str) -> str:
    return tag.upper().replace("FP16", "F16").replace("FP32", "F32")
