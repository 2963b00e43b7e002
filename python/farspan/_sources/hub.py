"""What all downloads from the Hugging Face hub share. Its library is slow to import, so that is left late."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

_COMMIT = re.compile(r"[0-9a-f]{40}")


def snapshot(name: str, revision: str | None, patterns: list[str], *, offline: bool = False) -> Path:
    """The folder of a commit in the hub's local cache. It is named after the commit."""
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=offline))


def cached_listing(name: str, revision: str | None) -> set[str] | None:
    """All the files of a repository, if the hub's local cache has a list of them."""
    try:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:  # older versions keep no listing
        return None
    try:
        return {file.path for file in get_cached_repo_tree(name, revision=revision)}
    except CachedRepoTreeNotFoundError:
        return None


def newest(revision: str | None, cached: Path | None, fetch: Callable[[], Path]) -> Path:
    """Returns `cached`, unless `revision` is a branch or a tag and the hub can say where it points now."""
    if cached is not None and (revision is None or _COMMIT.fullmatch(revision)):
        return cached
    try:
        return fetch()
    except OSError as error:
        if cached is None:
            raise
        logging.getLogger("farspan").warning("farspan: using the downloaded %s; %s", cached, error)
        return cached


@contextlib.contextmanager
def fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP client has classes of its own, which change with its version
        from huggingface_hub.errors import HfHubHTTPError

        # The hub's errors explain a bare status. The library's others hide their cause behind general advice.
        explained = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        reason = " ".join(str(explained).split())
        raise OSError(f"{name} is not a folder, and could not be fetched from the hub: {reason}") from error
