"""llguidance compiles by recursion, so a long chain of references would overflow an ordinary stack."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# A level takes up to 4 KiB. A schema has at most 50,000, and the rules around it as many.
_STACK_BYTES = 512 * 2**20

_lock = threading.Lock()  # The size of new threads' stacks is a setting of the process.


def on_deep_stack(work: Callable[[], T]) -> T:
    """Runs it on a thread of its own. Only the part of the stack that is used takes memory."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # A panic in Rust is no Exception.
            result.set_exception(error)

    with _lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()
