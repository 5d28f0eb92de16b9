"""Reusing the memory of one block for the next, where the allocator was told not to.

Dask starts its workers with a low `MALLOC_TRIM_THRESHOLD_`. glibc then hands every array back to
the system, and faulting it in again takes as long as the work on it.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache

import psutil

_TRIM, _MMAP = -1, -3  # Parameters of `mallopt`.
# The largest thresholds that glibc reaches by itself, and the one at which it starts.
_REUSING = {_TRIM: 2**26, _MMAP: 2**25}
_FIRST_MMAP = 2**17


@cache
def _imposed() -> dict[int, int]:
    """The thresholds that this process started with. `os.environ` may have changed since."""
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return {}
    variables = psutil.Process().environ()
    trim = variables.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in variables:
        return {}
    return {_TRIM: int(trim), _MMAP: _FIRST_MMAP}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Lift such thresholds for a while, and then give back what has gathered."""
    if not _imposed():
        yield
        return
    _set(_REUSING)
    try:
        yield
    finally:
        _set(_imposed())
        ctypes.CDLL(None).malloc_trim(0)


def _set(thresholds: Mapping[int, int]) -> None:
    for parameter, value in thresholds.items():
        ctypes.CDLL(None).mallopt(parameter, value)
