"""Work on each group of cells alone, such as a fit of each sample, wherever its cells lie.

A task takes some groups that are close together in the matrix, and reads the blocks that hold
them once. So no cell moves between workers, and a task that is lost can simply run again.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from operator import or_
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from numpy.typing import NDArray

from facet_dask._core.types import Indices
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.engine import Engine
from facet_dask._engine.graph import Tree, share
from facet_dask._engine.job import BlockView, Cells, Job, Reader
from facet_dask._engine.plan import Plan
from facet_dask._engine.schedulers import Threads
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.compile import kernel_scope
from facet_dask._process.progress import Advance
from facet_dask._sources.gathered import GatheredRows
from facet_dask._sources.source import Source
from facet_dask._storage.scratch import Scratch

#: The rows that a task keeps in memory. Any more wait in scratch space.
GATHERED_BYTES = 2**25
# Where groups are mixed, every task reads every block. This bounds the reads, and so the tasks.
_MAX_READS = 8

#: From a group's counts, and its cells' rows in the whole matrix, to some named arrays.
Work = Callable[[Source, Indices], Partial]


def for_each_group(engine: Engine, name: str, groups: Indices, work: Work) -> list[Partial]:
    """Call `work` on the workers for each group. They are numbered from 0, and -1 is no group."""
    cells = np.flatnonzero(groups >= 0)
    sizes = np.bincount(groups[cells])
    order = np.argsort(np.bincount(groups[cells], cells) / sizes, kind="stable")
    places = np.argsort(order)
    sweep = _Gathering(np.append(places, -1).astype(np.int32)[groups], work)
    blocks = np.searchsorted(engine.job.edges, cells, side="right") - 1
    visits = np.unique(places[groups[cells]] * engine.job.n_blocks + blocks)
    tasks = _Tasks(len(sizes), 1, sizes=sizes[order], visits=divmod(visits, engine.job.n_blocks))
    engine.genes_per_pass.append(engine.job.source.shape[1])
    merged = engine.run_tree(tasks, sweep, name)
    results: list[Partial] = [{} for _ in sizes]
    for key, array in merged.items():
        place, entry = key.split(":")
        results[order[int(place)]][entry] = array
    return results


@dataclass(eq=False)
class _Gathering(Sweep):
    """Collects the rows of some groups, and works on each as soon as it is complete."""

    name = "groups"
    per_cell = True  # The results of tasks are not summed, so they go straight to the driver.
    groups: NDArray[np.int32]
    work: Work
    # Set for one task:
    waiting: dict[int, GatheredRows] = field(default_factory=dict)
    advance: Advance | None = None

    @property
    def n_genes(self) -> int:
        return 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def add(self, partial: Partial, view: BlockView) -> None:
        block, labels = view.counts(), self.groups[view.start : view.stop]
        for group in sorted(self.waiting.keys() & np.unique(labels).tolist()):
            rows = self.waiting[group]
            rows.append(block.take(np.flatnonzero(labels == group)))
            if rows.is_complete:
                found = self.work(self.waiting.pop(group), np.flatnonzero(self.groups == group))
                partial |= {f"{group}:{name}": array for name, array in found.items()}
            if self.advance:
                self.advance(int(rows.is_complete))
        if sum(rows.bytes_in_memory for rows in self.waiting.values()) > GATHERED_BYTES:
            for rows in self.waiting.values():
                rows.spill()


@dataclass(frozen=True, kw_only=True)
class _Tasks(Tree):
    """A tree over groups, which `size` counts. `visits` pairs groups with their blocks."""

    sizes: Indices
    visits: tuple[Indices, Indices]

    def build(
        self,
        job: Delayed,
        sweep: Sweep,
        *,
        threads: int,
        place: Callable[[range], dict[str, Any]],
        advance: Advance | None = None,
        in_place: bool,
    ) -> tuple[Delayed, list[tuple[range, Delayed]]]:
        token, leaves = uuid.uuid4().hex, []
        shared = share(sweep, f"{sweep.name}-inputs-{token}")
        for groups, blocks in self._shares(threads):
            with dask.annotate(**place(groups)):
                arguments = job, shared, groups.start, groups.stop, blocks, advance
                name = f"{sweep.name}-{token}-{groups.start}"
                leaves.append((groups, dask.delayed(_gather)(*arguments, dask_key_name=name)))
        return dask.delayed(reduce)(or_, [task for _, task in leaves]), leaves

    def _shares(self, count: int) -> list[tuple[range, Indices]]:
        """The groups of up to `count` tasks with equal work, and the blocks that each reads."""
        # Half of the work, roughly, is the same for a group of any size.
        load = 1 + self.sizes / self.sizes.mean()
        task_of = ((np.cumsum(load) - load / 2) * count / load.sum()).astype(int)
        edges = np.append(np.unique(task_of, return_index=True)[1], len(load)).tolist()
        groups, blocks = self.visits
        shares = [
            (range(*ends), np.unique(blocks[slice(*np.searchsorted(groups, ends))]))
            for ends in pairwise(edges)
        ]
        n_reads = sum(len(read) for _, read in shares)
        if n_reads > _MAX_READS * (blocks.max() + 1):
            return self._shares(max(count // 2, _MAX_READS))
        return shares


def _gather(
    job: Job, sweep: _Gathering, start: int, stop: int, blocks: Indices, advance: Advance | None
) -> Partial:
    with kernel_scope(), Reader(job, int(blocks[-1]) + 1) as reader, closing(Scratch()) as scratch:
        sizes, source = np.bincount(sweep.groups + 1)[1:].tolist(), job.source
        waiting = {
            group: GatheredRows((sizes[group], source.shape[1]), source.dtype, scratch)
            for group in range(start, stop)
        }
        own, partial = replace(sweep, waiting=waiting, advance=advance), sweep.start()
        for number in blocks.tolist():
            own.add(partial, BlockView(reader, number))
        return partial


@contextmanager
def engine_within(source: Source, cells: Cells, plan: Plan) -> Iterator[Engine]:
    """An engine for one group's rows, on one thread of the task that holds them."""
    job = Job(uuid.uuid4().hex, source, source.edges(plan.block_values), cells)
    engine = Engine(job, Threads(job, CacheBudget(), 1), None, plan)
    try:
        yield engine
    finally:
        engine.scheduler.close()
