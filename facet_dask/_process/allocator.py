"""When glibc keeps freed memory for reuse, and when it hands it back to the system."""

from __future__ import annotations

import ctypes
import platform
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

_IS_GLIBC = psutil.LINUX and platform.libc_ver()[0] == "glibc"
# The largest thresholds that glibc reaches by itself.
_MOST_TRIM, _MOST_MMAP = 2**26, 2**25
_MOST_ARENAS = 256


@contextmanager
def reusing_memory() -> Iterator[None]:
    """On a Dask worker, keep the memory of one block for the next.

    Dask starts its workers with a low `MALLOC_TRIM_THRESHOLD_`. glibc then hands every array back
    to the system, and faulting it in again takes as long as the work on it.
    """
    at_start = psutil.Process().environ() if _IS_GLIBC else {}
    trim = at_start.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdecimal() or "MALLOC_MMAP_THRESHOLD_" in at_start:
        yield
        return
    _set_thresholds(trim=_MOST_TRIM, mmap=_MOST_MMAP)
    try:
        yield
    finally:
        _set_thresholds(trim=int(trim), mmap=2**17)
        release_freed_pages()


def release_freed_pages() -> None:
    """Hand back the free pages that lie between those in use. It is quick."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def release_all_freed_memory() -> None:
    """glibc also keeps up to 64 MB at the top of each thread's arena, even after the thread.

    That goes only when something in the arena is freed under a low threshold. So threads that run
    at once, and thus take different arenas, each free a little.
    """
    if not _IS_GLIBC:
        return
    count = min(8 * (psutil.cpu_count() or 1), _MOST_ARENAS)
    together = threading.Barrier(count, timeout=1)

    def free_a_little() -> None:
        together.wait()
        bytearray(2**17)

    _set_thresholds(trim=0, mmap=_MOST_MMAP)
    try:
        with ThreadPoolExecutor(count) as pool:
            for _ in range(count):
                pool.submit(free_a_little)
    finally:
        _set_thresholds(trim=_MOST_TRIM, mmap=_MOST_MMAP)
    release_freed_pages()


def _set_thresholds(*, trim: int, mmap: int) -> None:
    ctypes.CDLL(None).mallopt(-1, trim)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-3, mmap)  # M_MMAP_THRESHOLD
