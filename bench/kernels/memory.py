"""This process's resident memory, and its allocator."""

import ctypes
from pathlib import Path

from bench.process import proc_bytes

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def peak_bytes() -> int:
    return proc_bytes("self/status", "VmHWM")


def reset_peak() -> int:
    """Gives back the free heap, in which an allocation could hide, and returns what is still resident."""
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def keep_freed_memory() -> None:
    """Otherwise PyTorch would pay page faults for its large intermediates in every call."""
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
