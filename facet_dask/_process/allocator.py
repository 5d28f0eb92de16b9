"""Reusing the memory of one block for the next, on a Dask worker.

Dask starts its workers with a low `MALLOC_TRIM_THRESHOLD_`. glibc then hands every array back to
the system, and faulting it in again takes as long as the work on it. A worker's environment cannot
be changed once it runs, so this calls `mallopt`.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Raise the thresholds to the largest that glibc reaches by itself, and then restore them."""
    at_start = psutil.Process().environ() if psutil.LINUX and platform.libc_ver()[0] else {}
    trim = at_start.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in at_start:
        yield
        return
    _set_thresholds(trim=2**26, mmap=2**25)
    try:
        yield
    finally:
        _set_thresholds(trim=int(trim), mmap=2**17)
        ctypes.CDLL(None).malloc_trim(0)


def _set_thresholds(*, trim: int, mmap: int) -> None:
    ctypes.CDLL(None).mallopt(-1, trim)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-3, mmap)  # M_MMAP_THRESHOLD
