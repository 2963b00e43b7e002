"""Python's side of hooks. NumPy is imported only with the first hook, so that the engine starts sooner."""

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from farspan import _checks, _core

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from farspan._inspect.hook_arrays import Positions

Hook: TypeAlias = Callable[[str, "NDArray[Any]", "Positions"], object]

_keys = itertools.count()


def tap_pattern(name: str, value: Any) -> str:
    globs = list(value) if _checks.is_list(value) else [value]
    return ",".join(_checks.text(name, glob) for glob in globs)


class HookHandle:
    """A hook stays until `remove()`, or the end of a `with` block on this."""

    def __init__(self, engine: _core.Engine, pattern: str, fn: Hook) -> None:
        from farspan._inspect.hook_arrays import for_the_engine

        if not callable(fn):
            _checks.refuse("fn", "a function of (name, array, positions)", fn)
        self._engine = engine
        self._key = next(_keys)
        self._id = engine.add_hook(pattern, self._key)
        engine.hooks[self._key] = for_the_engine(fn)

    def __enter__(self) -> "HookHandle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def remove(self) -> None:
        """This may be called twice, from any thread, and from the hook itself."""
        self._engine.hooks.pop(self._key, None)
        with contextlib.suppress(ValueError):  # the LLM has been closed
            self._engine.remove_hook(self._id)
