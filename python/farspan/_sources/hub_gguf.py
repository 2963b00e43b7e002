"""Finds a GGUF file by a hub name, `owner/repo` or `owner/repo:TAG`, and downloads only that."""

import contextlib
import glob
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath

from farspan._sources import gguf_names, hub, hub_folders

_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's choice too
# A header does not say how long it is. The first part's holds the vocabulary, and the others' only tensors.
_FIRST_HEADER_BYTES, _LATER_HEADER_BYTES = 32 * 2**20, 2**20


def names_gguf(model: str, revision: str | None) -> bool:
    """Whether a hub name has a tag, or its repository has GGUF files and no safetensors."""
    if ":" in model:
        return True
    _, files = _in_cache(model, revision)
    if not (_has_safetensors(files) or any(map(gguf_names.is_model, files))):
        with contextlib.suppress(OSError):  # The search for a folder reports it, unless the cache serves.
            _, files = _list(model, revision)
    return any(map(gguf_names.is_model, files)) and not _has_safetensors(files)


def find_model(model: str, revision: str | None, check_config: Callable[[Path], object]) -> Path:
    def download() -> Path:
        remote = _Remote(model, revision)
        if not remote.is_downloaded():
            # If the header cannot be had or read alone, the engine judges the whole file.
            with contextlib.suppress(OSError), _scratch(model) as scratch:
                check_config(remote.write_headers(scratch))
        return remote.download()

    return hub.newest(revision, _cached(model, revision), download)


@contextlib.contextmanager
def find_headers(model: str, revision: str | None) -> Iterator[Path]:
    """The file if it has been downloaded, and otherwise a stand-in with its header."""
    cached = _cached(model, revision)
    with _scratch(model) as scratch:
        yield hub.newest(revision, cached, lambda: _Remote(model, revision).write_headers(scratch))


@contextlib.contextmanager
def _scratch(model: str) -> Iterator[Path]:
    """A temporary folder, which the engine's refusals call by the repository's name."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        except (ValueError, OSError) as error:
            if folder not in str(error):
                raise
            kind = ValueError if isinstance(error, ValueError) else OSError
            raise kind(str(error).replace(folder, model.partition(":")[0])) from None


class _Remote:
    """The parts of a file on the hub."""

    def __init__(self, model: str, revision: str | None) -> None:
        self._name, _, tag = model.partition(":")
        self._revision = revision
        self._commit, self._sizes = _list(self._name, revision)
        self._parts = gguf_names.parts_of(_choose(self._name, self._sizes, tag))
        if missing := [part for part in self._parts if part not in self._sizes]:
            raise FileNotFoundError(f"{self._name} lacks {missing[0]}, a part of the model")

    def is_downloaded(self) -> bool:
        folder, _ = _in_cache(self._name, self._commit)
        return _has_all(folder, self._parts)

    def download(self) -> Path:
        with hub.fetching(self._name):  # Given the commit, the cache would not note where the branch points.
            folder = hub.snapshot(self._name, self._revision, list(map(glob.escape, self._parts)))
        return folder / self._parts[0]

    def write_headers(self, folder: Path) -> Path:
        """Writes sparse files that begin as the parts do and have their sizes, and returns the first."""
        from huggingface_hub import HfFileSystem

        paths = [folder / PurePosixPath(part).name for part in self._parts]
        for part, path in zip(self._parts, paths, strict=True):
            with (
                hub.fetching(self._name),
                HfFileSystem().open(f"{self._name}/{part}", revision=self._commit, block_size=0) as stream,
            ):
                start = stream.read(_FIRST_HEADER_BYTES if path == paths[0] else _LATER_HEADER_BYTES)
            with path.open("wb") as file:
                file.write(start)
                file.truncate(self._sizes[part])
        return paths[0]


def _list(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit that a revision is now, and the size of each of its files."""
    from huggingface_hub import HfApi

    with hub.fetching(name):
        info = HfApi().model_info(name, revision=revision, files_metadata=True)
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or []}


def _in_cache(name: str, revision: str | None) -> tuple[Path | None, Collection[str]]:
    """The revision's folder, and the repository's files as far as the local cache knows them."""
    try:
        folder = hub.snapshot(name, revision, [], offline=True)
    except FileNotFoundError:
        return None, ()
    listed = hub.cached_listing(name, revision)
    return folder, listed or [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _cached(model: str, revision: str | None) -> Path | None:
    name, _, tag = model.partition(":")
    folder, files = _in_cache(name, revision)
    try:
        parts = gguf_names.parts_of(_choose(name, files, tag))
    except (FileNotFoundError, ValueError):  # The hub may have more by now.
        return None
    return folder / parts[0] if folder and _has_all(folder, parts) else None


def _choose(name: str, files: Collection[str], tag: str) -> str:
    return gguf_names.choose(name, files, tag or None, _USUAL_TAGS)


def _has_all(folder: Path | None, parts: list[str]) -> bool:
    return folder is not None and all((folder / part).exists() for part in parts)


def _has_safetensors(files: Collection[str]) -> bool:
    return any(file in files for file in hub_folders.WEIGHTS)
