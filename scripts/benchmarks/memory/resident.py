"""This process's memory, as Linux counts it."""

import ctypes
import re
from pathlib import Path

import pyarrow as pa


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_bytes() -> int:
    return resident_bytes("VmHWM")


def start_measuring() -> int:
    """Forget the peak so far, and return what is held. Freed memory, which would hide a rise, goes first."""
    ctypes.CDLL(None).malloc_trim(0)
    pa.default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()
