"""The one Dask graph: a fixed binary tree over the blocks, cut into a few tasks per thread.

The tree depends on the blocks and the sweep alone. A task evaluates a whole subtree, so the
number of tasks never changes the order of the sums, and with it the bits.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from facet_dask._engine.job import BlockView, Job, Reader
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.compile import kernel_scope
from facet_dask._process.progress import Advance

_TASKS_PER_THREAD = 4
_ENOUGH_RUNS, _MAX_RUNS = 16, 4096


def run_length(n_blocks: int, n_values: int, partial_bytes: int) -> int:
    """How many blocks add into one buffer, so that zeroing and merging it cost little."""
    worthwhile = max(partial_bytes * n_blocks // max(n_values, 1), 1)
    # Longer runs waste still less, while there are enough of them to share out.
    length = np.clip(n_blocks // _ENOUGH_RUNS, worthwhile, 4 * worthwhile)
    # Two runs, even of little work, keep two cores busy.
    return max(min(int(length), -(-n_blocks // 2)), -(-n_blocks // _MAX_RUNS), 1)


def _halves(blocks: range) -> tuple[range, range]:
    return blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]


@dataclass(frozen=True)
class Tree:
    """The sum of one sweep over all blocks."""

    size: int  # The number of blocks.
    run: int
    #: A thread gets further tasks, to even out the load, only if each has so many blocks.
    task_blocks: int = 1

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
        """The root, and the tasks that read blocks. `place` gives each of those its annotations.

        Merging `in_place` is safe only where no task is ever run twice.
        """
        token = uuid.uuid4().hex
        shared = share(sweep, f"{sweep.name}-inputs-{token}")
        leaves: list[tuple[range, Delayed]] = []

        def node(blocks: range, n_tasks: int) -> Delayed:
            where = f"{token}-{blocks.start}-{blocks.stop}"
            if n_tasks <= 1 or len(blocks) <= self.run:
                with dask.annotate(**place(blocks)):
                    arguments = job, shared, blocks.start, blocks.stop, self.run, advance
                    task = dask.delayed(_sweep_blocks)(
                        *arguments, dask_key_name=f"{sweep.name}-{where}"
                    )
                leaves.append((blocks, task))
                return task
            left, right = (node(half, -(-n_tasks // 2)) for half in _halves(blocks))
            name = f"{sweep.name}-sum-{where}"
            return dask.delayed(_merge)(type(sweep), left, right, in_place, dask_key_name=name)

        per_thread = np.clip(self.size // (self.task_blocks * threads), 1, _TASKS_PER_THREAD)
        return node(range(self.size), int(per_thread) * threads), leaves


def share(value: object, key: str) -> Delayed:
    """One graph key for an object that many tasks need."""
    return dask.delayed(value, name=key, traverse=False)


def _sweep_blocks(
    job: Job, sweep: Sweep, start: int, stop: int, run: int, advance: Advance | None
) -> Partial:
    with kernel_scope(), Reader(job, stop) as reader:
        return _total(reader, sweep, range(start, stop), run, advance)


def _total(
    reader: Reader, sweep: Sweep, blocks: range, run: int, advance: Advance | None
) -> Partial:
    if len(blocks) > run:
        return sweep.merge(*(_total(reader, sweep, half, run, advance) for half in _halves(blocks)))
    partial = sweep.start()
    for number in blocks:
        sweep.add(partial, BlockView(reader, number))
        if advance:
            advance(1)
    return partial


def _merge(kind: type[Sweep], left: Partial, right: Partial, in_place: bool) -> Partial:
    return kind.merge(left if in_place else {k: array.copy() for k, array in left.items()}, right)
