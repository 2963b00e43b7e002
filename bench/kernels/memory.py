"""This process's resident memory, and its allocator."""

import ctypes
import re
from pathlib import Path

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def peak_bytes() -> int:
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def reset_peak() -> int:
    """Gives back the free heap, in which an allocation could hide, and returns what is still resident."""
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def keep_freed_memory() -> None:
    """Otherwise PyTorch would pay page faults for its large intermediates in every call."""
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
