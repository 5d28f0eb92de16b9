"""Threads and caching for a job, from its shape and the machine.

Cores and memory decide how fast a job runs, never what it finds. The limit bounds the peak of
the whole process: the cache gives way to it first, then the threads, and then the job is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes

from facet_dask._core.types import Indices
from facet_dask._engine import between_jobs
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.clients import active_client, check_workers, wait_for_workers
from facet_dask._engine.graph import run_length
from facet_dask._engine.machine import cgroup_limits, default_limit, held_bytes, is_tight
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.table import Resources
from facet_dask._sources.source import Source, block_values
from facet_dask._storage.scratch import scratch_room
from facet_dask.errors import FacetError, MemoryLimitError, warn

if TYPE_CHECKING:
    from distributed import Client

MAX_FEATURES = 10_000_000
#: Kept free for what no step counts: compiling the kernels, later imports, and writing the result.
RESERVE = 120_000_000
# Counts are read back only twice, and the system's file cache serves scratch space nearly as
# fast as memory. So memory stays flat at little cost.
_COUNTS_IN_MEMORY = 256e6
# Dask starts to spill at 60% of a worker's limit.
_WORKER_SHARE = 0.5
# A step that grows a little then leaves the cache as it is.
_CACHE_SHARE = 0.8
_FEWER = (
    "Or use fewer genes (`n_top_genes`), components, or levels of `batch_key` and `covariates`."
)

_own_threads: ContextVar[int | None] = ContextVar("own_threads", default=None)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job will run. On a cluster, threads and memory are those of one worker."""

    estimate: MemoryEstimate
    block_values: int
    edges: Indices = field(repr=False)
    threads: int
    working_memory: int
    budget: CacheBudget
    client: Client | None = field(repr=False)
    room: _Room = field(repr=False)
    reading: _Reading = field(repr=False)

    def require(self, estimate: MemoryEstimate) -> Plan:
        """The plan for a step whose size is known only now: this one, if it leaves enough room."""
        threads, working = _most_threads(estimate, self.reading, self.room, self.threads)
        free = self.room.free_beside(working)
        if self.budget.counts + self.budget.prepared <= free and threads == self.threads:
            return self
        budget = _cache_budget(estimate, self.reading, self.room, working)
        budget = budget if self.budget != CacheBudget() else self.budget
        return replace(self, threads=threads, working_memory=working, budget=budget)

    def describe(self) -> dict[str, str]:
        counts_bytes = self.reading.counts_bytes
        in_memory = min(counts_bytes, self.budget.counts)
        on_disk = min(counts_bytes - in_memory, self.budget.scratch)
        tiers = {
            "memory": in_memory,
            "scratch space": on_disk,
            "reading again": counts_bytes - in_memory - on_disk,
        }
        workers = f"{self.room.n_workers} workers x " if self.client else ""
        return {
            "route": self.estimate.route,
            "passes": self.estimate.passes,
            "blocks": f"{len(self.edges) - 1:,}",
            "threads": f"{workers}{self.threads}",
            "memory limit": format_size(self.room.each.limit),
            "held already": format_size(self.room.each.held),
            "working memory": format_size(self.working_memory + RESERVE),
            "caching": ", ".join(name for name, size in tiers.items() if size) or "none needed",
            "cache in memory": f"up to {format_size(in_memory + self.budget.prepared)}",
            "scratch space": f"up to {format_size(on_disk)}",
        }


class Allowance(NamedTuple):
    """One process's limit, and what it holds before the work starts."""

    limit: int
    held: int
    where: str = "of memory"

    @classmethod
    def here(cls, requested: str | float | None) -> Allowance:
        limit = memory_limit(requested)
        if requested is not None or is_tight(limit):
            between_jobs.release_memory()
        return cls(limit, held_bytes(limit))

    @property
    def free(self) -> int:
        return self.limit - self.held - RESERVE

    def require(self, needed: int, advice: str = _FEWER) -> None:
        if needed > self.free:
            raise MemoryLimitError(
                f"This job needs about {format_size(self.held + RESERVE + needed)} {self.where}, "
                f"with the {format_size(self.held)} that the process holds already, and the limit "
                f"is {format_size(self.limit)}. Raise `memory_limit`. {advice}".strip()
            )

    def threads(self, each: int, besides: int = 0) -> int:
        """How many local threads can take so many bytes each. There is always one."""
        return max(min((self.free - besides) // max(each, 1), local_threads()), 1)


class _Room(NamedTuple):
    """The processes that read the blocks: this one, or each of a client's workers."""

    n_workers: int
    threads: int
    each: Allowance
    driver: Allowance | None = None  # If it is another process.

    def free_beside(self, working: int) -> int:
        """The memory that is left for the cache."""
        unspilled = self.each.limit * _WORKER_SHARE if self.driver else math.inf
        return max(int(min(self.each.free, unspilled)) - working, 0)


class _Reading(NamedTuple):
    """What a plan needs to know of the source."""

    n_blocks: int
    n_values: int
    is_dense: bool
    per_thread: int
    counts_bytes: int  # For each process to cache.
    advice: str


def make_plan(source: Source, estimate: MemoryEstimate, resources: Resources) -> Plan:
    """Choose how to run, or refuse a job that cannot fit."""
    if source.shape[1] > MAX_FEATURES:
        raise FacetError(
            f"The matrix has {source.shape[1]:,} features, and the limit is {MAX_FEATURES:,}. "
            "Cells must be its rows."
        )
    between_jobs.forget_all_but(source)
    client = _usable_client(source, resources.client)
    room, values = _room(resources.memory_limit, client), block_values(source.shape[1])
    edges = source.edges(values)
    is_cached = not (source.resident or estimate.once)
    reading = _Reading(
        n_blocks=len(edges) - 1,
        n_values=source.n_values,
        is_dense=2 * source.n_values > math.prod(source.shape),
        per_thread=source.reading_bytes(values),
        counts_bytes=is_cached * source.n_values * 6 // room.n_workers,
        advice=source.memory_advice,
    )
    threads, working = _most_threads(estimate, reading, room, room.threads)
    return Plan(
        estimate=estimate,
        block_values=values,
        edges=edges,
        threads=threads,
        working_memory=working,
        budget=_cache_budget(estimate, reading, room, working),
        client=client,
        room=room,
        reading=reading,
    )


def _room(requested: str | float | None, client: Client | None) -> _Room:
    here = Allowance.here(requested)
    if client is None:
        return _Room(1, local_threads(), here)
    workers = wait_for_workers(client).values()
    check_workers(client)
    limit = min(worker_limit(worker, requested) for worker in workers)
    # What a worker holds for Dask, it can spill.
    held = max(w["metrics"]["memory"] - w["metrics"]["managed_bytes"] for w in workers)
    return _Room(
        len(workers),
        max(worker["nthreads"] for worker in workers),
        Allowance(limit, max(held, 0), "on each worker"),
        here._replace(where="on the driver"),
    )


def _most_threads(
    estimate: MemoryEstimate, reading: _Reading, room: _Room, most: int
) -> tuple[int, int]:
    """The most threads that fit, and the memory that they work in. A worker's are not ours."""
    if room.driver:
        room.driver.require(estimate.driver + 2 * estimate.partial)
    n_runs = _count_runs(reading, estimate.partial)
    for threads in [most] if room.driver else range(most, 0, -1):
        # A task holds one buffer for each level of its subtree that is still open, and BLAS
        # takes one more for a dense block.
        depth = 1 + math.ceil(math.log2(max(n_runs / (threads * room.n_workers), 1)))
        buffers = min(n_runs, threads * depth) + min(n_runs, threads) * reading.is_dense
        working = (
            (0 if room.driver else estimate.driver)
            + min(threads, reading.n_blocks) * reading.per_thread
            + threads * estimate.per_thread
            + buffers * estimate.partial
        )
        if working <= room.each.free:
            break
    is_reading = reading.advice and 2 * reading.per_thread > working
    room.each.require(working, reading.advice if is_reading else _FEWER)
    return threads, working


def _count_runs(reading: _Reading, partial: int) -> int:
    """The most buffers that a pass fills. Its tree halves the blocks down to runs."""
    length = run_length(reading.n_blocks, reading.n_values, partial)
    levels = math.ceil(math.log2(max(reading.n_blocks / length, 1)))
    return max(min(2**levels, reading.n_blocks), 1)


def _cache_budget(
    estimate: MemoryEstimate, reading: _Reading, room: _Room, working: int
) -> CacheBudget:
    free, counts_bytes = int(_CACHE_SHARE * room.free_beside(working)), reading.counts_bytes
    # Wide values, or an uneven share of the blocks, can take up to twice the estimate.
    scratch, in_memory = min(scratch_room(), 2 * counts_bytes), min(free, 4 * counts_bytes)
    if scratch >= counts_bytes:
        in_memory = min(in_memory, int(_COUNTS_IN_MEMORY))
    return CacheBudget(in_memory, (free - in_memory) * estimate.streams, scratch)


def local_threads() -> int:
    """This job's share of the cores: all that Dask's `num_workers` or the system allows."""
    return _own_threads.get() or int(dask.config.get("num_workers", None) or CPU_COUNT)


@contextmanager
def on_own_threads(count: int) -> Iterator[None]:
    """Keep jobs to so many local threads, and away from any client, as a worker's task must."""
    token = _own_threads.set(count)
    try:
        yield
    finally:
        _own_threads.reset(token)


def worker_limit(worker: Mapping[str, Any], requested: str | float | None) -> int:
    """The memory limit of a client's worker: its own, or the requested one if that is lower."""
    own = worker["memory_limit"] or memory_limit(requested)
    return int(own if requested is None else min(own, memory_limit(requested)))


def memory_limit(requested: str | float | None) -> int:
    """The limit in bytes: as requested, or else the default, within any cgroup's limit."""
    if requested is None:
        return default_limit()
    try:
        limit = int(parse_bytes(requested))
    except (ValueError, TypeError, AttributeError, OverflowError):
        limit = 0
    if limit <= 0:
        raise FacetError(f"`memory_limit` must be a size such as '4GB', not {requested!r}.")
    return min([limit, *cgroup_limits()])


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.{0 if size >= 1e7 else 2}f} MB"


def _usable_client(source: Source, client: Client | None) -> Client | None:
    client = None if _own_threads.get() else client or active_client()
    if client and not source.portable:
        warn(
            "Running on local threads: the matrix is in this process's memory, or stored by gene. "
            "To use the workers, write it with `facet-dask convert` and open it with `fd.read`.",
            routine=True,
        )
        return None
    return client
