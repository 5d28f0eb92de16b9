"""How much memory this process holds, and how much the system lets it have."""

from __future__ import annotations

import ctypes
import platform
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

# Other programs, and the system's file cache, keep the rest.
_SHARE_OF_FREE = 0.8
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MOST_ARENAS = 256


def is_tight(limit: int) -> bool:
    """Whether what the process holds matters beside a limit."""
    return bool(4 * psutil.Process().memory_info().rss > limit)


def held_bytes(limit: int) -> int:
    """The resident size. If the limit is tight, freed memory is first handed back."""
    if is_tight(limit) and platform.libc_ver()[0] == "glibc":
        _release_freed_memory()
    return int(psutil.Process().memory_info().rss)


def _release_freed_memory() -> None:
    """glibc keeps up to 64 MB at the top of each thread's arena, even when the thread has ended.

    `malloc_trim` leaves that alone. It goes only when something in the arena is freed under a low
    threshold, so threads that run at once, and so take different arenas, each free a little.
    """
    libc, count = ctypes.CDLL(None), min(8 * (psutil.cpu_count() or 1), _MOST_ARENAS)
    together = threading.Barrier(count, timeout=1)

    def free_a_little() -> None:
        together.wait()
        bytearray(2**17)

    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 0)
    try:
        with ThreadPoolExecutor(count) as pool:
            for _ in range(count):
                pool.submit(free_a_little)
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)  # Both are then the most that glibc itself reaches.
    libc.malloc_trim(0)


def default_limit() -> int:
    """What the process holds, and most of what is still free for it."""
    held = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(limit - held for limit in cgroup_limits())])
    return int(held + _SHARE_OF_FREE * free)


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits of this process's control groups and their parents, as SLURM sets them."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers not in {"", "memory"}:
                continue
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents):
                with suppress(OSError, ValueError):  # No such file, or "max".
                    limits.append(
                        int((root / "sys/fs/cgroup" / controllers / group / file).read_text())
                    )
    return limits
