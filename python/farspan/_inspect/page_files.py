"""Where a page may be written. It holds prompts and answers, so only its owner may read it."""

import contextlib
import os
import re
import stat
import sys
from pathlib import Path

_OWNER_ONLY = 0o600
_HEAD_BYTES = 1 << 16
# Every page begins with templates/page.html, which has our policy and then our style sheet.
_OWN_HEAD = re.compile(
    rb"""<!DOCTYPE html>\n.*content="default-src 'none'; style-src 'unsafe-inline'">\n.*--bad-panel:""",
    re.DOTALL,
)


def check_page_path(path: Path) -> None:
    """Raises OSError unless a page may be written there, and leaves the path as it was."""
    if _standard_stream(path) is not None or path.is_fifo():  # Closing a pipe would end its reader.
        return
    is_new = not path.exists()
    path.open("ab").close()
    if is_new:
        path.resolve().unlink()
    elif path.is_block_device() or (path.is_file() and path.stat().st_size):
        with path.open("rb") as file:
            if not _OWN_HEAD.match(file.read(_HEAD_BYTES)):
                raise FileExistsError(
                    None, "it is not a page that Farspan wrote; choose another path, or remove it", str(path)
                )


def save_page(path: Path, page: bytes) -> None:
    if (stream := _standard_stream(path)) is not None:
        sys.stdout.flush()
        with open(stream, "wb", closefd=False) as file:
            file.write(page)
        return
    check_page_path(path)  # Another file may have come there since the command began
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY)) as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            with contextlib.suppress(PermissionError):  # some file systems have no permissions to set
                os.fchmod(file.fileno(), _OWNER_ONLY)
        file.write(page)


def _standard_stream(path: Path) -> int | None:
    """The descriptor that /dev/stdout or its like stands for. Opening it again would empty its file."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None
