"""How much memory this process holds, and how much the system lets it have."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import psutil

from facet_dask._process.allocator import release_all_freed_memory

# Other programs, and the system's file cache, keep the rest.
_SHARE_OF_FREE = 0.8


def is_tight(limit: int) -> bool:
    """Whether what the process holds matters beside a limit."""
    return bool(4 * psutil.Process().memory_info().rss > limit)


def held_bytes(limit: int) -> int:
    """The resident size. If the limit is tight, freed memory is first handed back."""
    if is_tight(limit):
        release_all_freed_memory()
    return int(psutil.Process().memory_info().rss)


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
