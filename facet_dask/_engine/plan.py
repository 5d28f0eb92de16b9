"""Blocks, threads and caching for a job, from its shape and the machine.

Cores and memory decide how fast a job runs, never what it finds. The one exception is a limit
so low that blocks must shrink, which changes the last digits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import dask
import psutil
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from facet_dask._core.types import Indices
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.graph import run_length
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.schedulers import active_client, check_workers, wait_for_workers
from facet_dask._options.table import Resources
from facet_dask._sources.source import Source, block_values
from facet_dask._storage.scratch import scratch_room
from facet_dask.errors import FacetError, MemoryLimitError, warn

if TYPE_CHECKING:
    from distributed import Client

MAX_FEATURES = 10_000_000
_SMALLEST_BLOCK = 2**13
# Counts are read back only twice, and the system's file cache serves scratch space nearly as
# fast as memory. So memory stays flat at little cost.
_COUNTS_IN_MEMORY = 256e6
# Dask starts to spill at 60% of a worker's limit.
_WORKER_SHARE = 0.5

# Set by a batch, whose jobs run side by side. Dask's settings are shared by all threads.
thread_share: ContextVar[int | None] = ContextVar("thread_share", default=None)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job will run. On a cluster, threads and memory are those of one worker."""

    estimate: MemoryEstimate
    block_values: int
    edges: Indices = field(repr=False)
    threads: int
    n_workers: int
    limit: int
    working_memory: int
    counts_bytes: int
    budget: CacheBudget
    client: Client | None = field(repr=False)
    room: _Room = field(repr=False)

    def require(self, estimate: MemoryEstimate) -> None:
        """Refuse a step that has turned out larger than was planned, and cannot fit."""
        needed = estimate.driver + estimate.partial
        _require(needed, self.room.driver_limit, "on the driver" if self.client else "of memory")
        _require(estimate.partial, self.limit, "on each worker")

    def describe(self) -> dict[str, str]:
        in_memory = min(self.counts_bytes, self.budget.counts)
        on_disk = min(self.counts_bytes - in_memory, self.budget.scratch)
        tiers = {
            "memory": in_memory,
            "scratch space": on_disk,
            "reading again": self.counts_bytes - in_memory - on_disk,
        }
        workers = f"{self.n_workers} workers x " if self.client else ""
        return {
            "route": self.estimate.route,
            "passes": self.estimate.passes,
            "blocks": f"{len(self.edges) - 1:,}",
            "threads": f"{workers}{self.threads}",
            "memory limit": format_size(self.limit),
            "working memory": format_size(self.working_memory),
            "caching": ", ".join(name for name, size in tiers.items() if size) or "none needed",
            "cache in memory": f"up to {format_size(in_memory + self.budget.prepared)}",
            "scratch space": f"up to {format_size(on_disk)}",
        }


class _Room(NamedTuple):
    """The processes that read the blocks: this one, or each of a client's workers."""

    n_workers: int
    threads: Sequence[int]  # The counts to try, in order.
    limit: int
    driver_limit: int
    resident: int = 0
    solver: int = 0  # The driver's needs, if it is the same process.


def make_plan(source: Source, estimate: MemoryEstimate, resources: Resources) -> Plan:
    """Choose how to run, or refuse a job that cannot fit."""
    if source.shape[1] > MAX_FEATURES:
        raise FacetError(
            f"The matrix has {source.shape[1]:,} features, and the limit is {MAX_FEATURES:,}. "
            "Cells must be its rows."
        )
    client = _usable_client(source, resources.client)
    room = _room(estimate, resources.memory_limit, client)
    values = block_values(source.shape[1])
    while True:
        edges = source.edges(values)
        threads, working = _most_threads(source, values, len(edges) - 1, estimate, room)
        if working <= room.limit or values <= _SMALLEST_BLOCK:
            break
        values //= 2
    advice = source.memory_advice if 2 * source.reading_bytes(values) > working else ""
    _require(working, room.limit, "on each worker" if client else "of memory", advice)

    free = int(room.limit * (_WORKER_SHARE if client else 0.9)) - room.resident - working
    counts_bytes = 0 if source.resident or estimate.once else source.n_values * 6 // room.n_workers
    return Plan(
        estimate=estimate,
        block_values=values,
        edges=edges,
        threads=threads,
        n_workers=room.n_workers,
        limit=room.limit,
        working_memory=working,
        counts_bytes=counts_bytes,
        budget=_cache_budget(max(free, 0), counts_bytes, streams=estimate.streams),
        client=client,
        room=room,
    )


def _room(estimate: MemoryEstimate, requested: str | float | None, client: Client | None) -> _Room:
    limit = memory_limit(requested)
    if client is None:
        resident = psutil.Process().memory_info().rss
        return _Room(1, range(local_threads(), 0, -1), limit, limit, resident, estimate.driver)
    _require(estimate.driver + estimate.partial, limit, "on the driver")
    workers = wait_for_workers(client).values()
    check_workers(client)
    theirs = min(worker["memory_limit"] or limit for worker in workers)
    threads = max(worker["nthreads"] for worker in workers)
    return _Room(
        len(workers), [threads], theirs if requested is None else min(theirs, limit), limit
    )


def _most_threads(
    source: Source, values: int, n_blocks: int, estimate: MemoryEstimate, room: _Room
) -> tuple[int, int]:
    """The most threads that fit, or else the fewest, and the memory that they work in."""
    reading = source.reading_bytes(values)
    n_runs = -(-n_blocks // run_length(n_blocks, source.n_values, estimate.partial))
    for threads in room.threads:
        # A task holds one buffer for each level of its subtree that is still open.
        depth = 1 + math.log2(max(n_runs / (threads * room.n_workers), 1))
        buffers = min(n_runs, math.ceil(threads * depth))
        working = room.solver + min(threads, n_blocks) * reading + buffers * estimate.partial
        # Threads give way to what the process already holds, unless that is past the limit.
        if working + room.resident * (room.resident < room.limit) <= room.limit:
            break
    return threads, working


def _cache_budget(free: int, counts_bytes: int, *, streams: bool) -> CacheBudget:
    # Wide values, or an uneven share of the blocks, can take up to twice the estimate.
    scratch, in_memory = min(scratch_room(), 2 * counts_bytes), min(free, 4 * counts_bytes)
    if scratch >= counts_bytes:
        in_memory = min(in_memory, int(_COUNTS_IN_MEMORY))
    return CacheBudget(in_memory, (free - in_memory) * streams, scratch)


def local_threads() -> int:
    """This job's share of the cores: all that Dask's `num_workers` or the system allows."""
    return thread_share.get() or int(dask.config.get("num_workers", None) or CPU_COUNT)


def memory_limit(requested: str | float | None) -> int:
    """The limit in bytes: by default what is free, within any cgroup's limit."""
    if requested is None:
        free = psutil.Process().memory_info().rss + psutil.virtual_memory().available
        return int(0.8 * min([free, *cgroup_limits()]))
    try:
        limit = int(parse_bytes(requested))
    except (ValueError, TypeError, AttributeError, OverflowError):
        limit = 0
    if limit <= 0:
        raise FacetError(f"`memory_limit` must be a size such as '4GB', not {requested!r}.")
    return min([limit, *cgroup_limits()])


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


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 2}f} MB"


def _usable_client(source: Source, client: Client | None) -> Client | None:
    client = client or active_client()
    if client and not source.portable:
        warn(
            "Running on local threads: the matrix is in this process's memory, or stored by gene. "
            "To use the workers, write it with `facet-dask convert` and open it with `fd.read`.",
            routine=True,
        )
        return None
    return client


def _require(needed: int, limit: int, where: str, advice: str = "") -> None:
    if needed > limit:
        raise MemoryLimitError(
            f"This job needs about {format_size(needed)} {where}, and the limit is "
            f"{format_size(limit)}. Raise `memory_limit`, or use fewer genes (`n_top_genes`), "
            f"components, or levels of `batch_key` and `covariates`. {advice}".strip()
        )
