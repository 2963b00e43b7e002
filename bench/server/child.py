"""A server as a child process, on a port that it chooses."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench import process
from bench.server.client import FAULTS, HOST, AnswerError, Client

START_SECONDS = 120


@dataclass(frozen=True)
class Server:
    child: subprocess.Popen[bytes]
    client: Client
    log: Path

    def peak_bytes(self) -> int:
        """The peak resident memory so far. The child must still be running."""
        return process.proc_bytes(f"{self.child.pid}/status", "VmHWM")


@contextmanager
def serving(command: list[str], *, threads: int) -> Iterator[Server]:
    """A fault of a request within the block becomes a ChildError, with the end of the server's log."""
    environment = process.environment(threads)
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(command, cwd=process.ROOT, env=environment, stdout=output, stderr=output) as child,
    ):
        log = Path(output.name)
        try:
            yield Server(child, _wait_until_healthy(child, log), log)
        except (*FAULTS, subprocess.TimeoutExpired) as error:
            last_lines = log.read_text(errors="replace")[-2000:]
            raise process.ChildError(f"{error}\n{' '.join(command)} wrote:\n{last_lines}") from None
        finally:
            child.kill()


def _wait_until_healthy(child: subprocess.Popen[bytes], log: Path) -> Client:
    deadline = time.monotonic() + START_SECONDS
    while child.poll() is None:
        if url := re.search(rf"http://{re.escape(HOST)}:([1-9]\d*)\D", log.read_text(errors="replace")):
            client = Client(int(url[1]))
            with suppress(AnswerError):  # it may still be loading
                client.get("/health")
                return client
        if time.monotonic() > deadline:
            raise TimeoutError(f"the server was not ready after {START_SECONDS} s")
        time.sleep(0.1)
    raise ChildProcessError(f"the server ended with {child.returncode} before it was ready")


def farspan_server(
    folder: Path, threads: int, wrapper: Sequence[str] = (), /, **options: object
) -> AbstractContextManager[Server]:
    """`options` are the flags of `farspan serve`, spelled as keywords. `wrapper` must exec the command."""
    command = [*wrapper, sys.executable, "-m", "farspan", "serve", str(folder), "--port", "0", "--json"]
    for keyword, value in (options | {"threads": threads}).items():
        flag = keyword.replace("_", "-")
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        command += [f"--no-{flag}"] if value is False else [f"--{flag}", text]
    return serving(command, threads=threads)
