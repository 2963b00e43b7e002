"""Runs the libraries that extract text in a child process.

A damaged file can crash them, or take any amount of time and memory, and PDFium is not thread-safe.
"""

import contextlib
import dataclasses
import importlib
import importlib.util
import json
import os
import resource
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farspan._documents.document import Document
from farspan._documents.formats import Extracted, FileFormat
from farspan._documents.text import NotText, Unreadable, printable
from farspan._sizes import format_size

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

MAX_TEXT_BYTES = 64 * 2**20  # of all that is read together
MAX_MEMORY_BYTES = 2 * 2**30
MAX_SECONDS = 600  # for one file

_MAX_DEPTH = 20_000  # of Python's calls, since a page's unclosed tags nest
# The child looks for modules where its parent does, and never in the folder that it starts in.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a file holds."""

    document: Document  # without a name
    notes: tuple[str, ...] = ()  # Each continues a sentence that begins with the name.


class Extractor:
    """Its process starts with the first file. Only `abort` may be called from another thread."""

    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> "Extractor":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def abort(self) -> None:
        if child := self._child:
            child[0].kill()

    def read(
        self,
        format: FileFormat,
        content: bytes,
        encoding: str | None,
        *,
        max_bytes: int = MAX_TEXT_BYTES,
        seconds: float = MAX_SECONDS,
    ) -> Reading:
        if not all(map(importlib.util.find_spec, format.libraries)):
            raise Unreadable("needs the libraries for documents: pip install 'farspan[documents]'")
        connection = self._start()
        job = {"module": format.module, "encoding": encoding, "max_bytes": max_bytes, "seconds": seconds}
        try:
            connection.send((job, content))
            reply = json.loads(connection.recv_bytes())  # A pickle would trust the child.
        except (EOFError, OSError):
            if self._stop() == -signal.SIGALRM:
                raise Unreadable("takes longer to read than the time limit allows") from None
            limit = format_size(MAX_MEMORY_BYTES)
            raise Unreadable(
                f"is damaged, or needs more than the limit of {limit} of memory to read"
            ) from None
        if "refusal" in reply:
            raise (NotText if reply["is_not_text"] else Unreadable)(reply["refusal"])
        if "failure" in reply:
            raise Unreadable(f"is damaged, or is not a file of the format {format.title}: {reply['failure']}")
        return Reading(
            Document("", reply["text"], tuple(reply["pages"]), has_lines=False), tuple(reply["notes"])
        )

    def _start(self) -> "Connection":
        from multiprocessing.connection import Pipe

        if self._child is None:
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the parent to act on.
                )
            self._child = process, ours
            try:
                ours.recv_bytes()
            except EOFError:
                self._stop()
                raise Unreadable("was not read, since the process that extracts text did not start") from None
        return self._child[1]

    def _stop(self) -> int | None:
        """Returns the child's exit status."""
        if self._child is None:
            return None
        (process, connection), self._child = self._child, None
        connection.close()
        process.kill()
        return process.wait()


def serve() -> None:
    """The child's loop. It ends when its parent does, or at a limit."""
    from multiprocessing.connection import Connection

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(ValueError):  # A lower limit is already set.
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_MEMORY_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    sys.setrecursionlimit(_MAX_DEPTH)
    warnings.simplefilter("ignore")
    connection = Connection(0)
    connection.send_bytes(b"")  # From here on, a file is to blame if the process ends.
    while True:
        job, content = connection.recv()
        signal.setitimer(signal.ITIMER_REAL, max(job.pop("seconds"), 0.001))
        reply = json.dumps(_reply(content, **job), ensure_ascii=False).encode(errors="replace")
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(reply)


def _reply(content: bytes, module: str, encoding: str | None, max_bytes: int) -> dict[str, Any]:
    try:
        extract = importlib.import_module(f"farspan._documents.formats.{module}").extract
        extracted: Extracted = extract(content, encoding)
        if len(extracted.text.encode(errors="replace")) > max_bytes:
            raise Unreadable(f"has more text than the limit of {format_size(max_bytes)}")
    except Unreadable as error:
        return {"refusal": str(error), "is_not_text": isinstance(error, NotText)}
    except MemoryError:  # The process ends, and the next file gets a sound one.
        raise
    except Exception as error:  # The libraries raise all kinds for a damaged file.
        return {"failure": printable(str(error)[:200]) or type(error).__name__}
    return dataclasses.asdict(extracted)
