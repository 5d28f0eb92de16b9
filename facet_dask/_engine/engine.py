"""Runs sweeps over one source, and keeps the record of them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from facet_dask._core.types import Indices
from facet_dask._engine.cache import CacheBudget
from facet_dask._engine.checkpoint import Checkpoint
from facet_dask._engine.graph import Tree, run_length
from facet_dask._engine.job import Cells, Job
from facet_dask._engine.schedulers import Scheduler, Threads, Workers
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.compile import kernel_scope
from facet_dask._process.progress import track
from facet_dask._sources.source import Source
from facet_dask.errors import logger

if TYPE_CHECKING:
    from distributed import Client

# Each task opens the source, which costs as much as reading a block.
_BLOCKS_PER_OPENING = 32


@dataclass
class Engine:
    job: Job
    scheduler: Scheduler
    checkpoint: Checkpoint | None
    driver_threads: int
    genes_per_pass: list[int] = field(default_factory=list)

    def run(self, sweep: Sweep) -> Partial:
        """One pass over the cells."""
        self.genes_per_pass.append(sweep.n_genes)
        if self.checkpoint and not sweep.per_cell:
            return self.checkpoint.replay_or_run(sweep, lambda: self._compute(sweep))
        return self._compute(sweep)

    def _compute(self, sweep: Sweep) -> Partial:
        n_blocks, source = self.job.n_blocks, self.job.source
        run = run_length(n_blocks, source.n_values, sweep.nbytes)
        tree = Tree(n_blocks, run, 1 if source.resident else _BLOCKS_PER_OPENING)
        with track(sweep.name, n_blocks) as advance:
            return self.scheduler.compute(tree, sweep, advance)


@contextmanager
def start_engine(
    source: Source,
    cells: Cells,
    *,
    edges: Indices,
    block_values: int,
    threads: int,
    budget: CacheBudget,
    client: Client | None,
    checkpoint: str | os.PathLike[str] | None,
) -> Iterator[Engine]:
    """An engine whose caches and scratch files are gone on exit, however that comes."""
    with ExitStack() as stack:
        stack.enter_context(kernel_scope())
        fingerprint = source.fingerprint() if checkpoint else None
        if checkpoint and not fingerprint:
            logger.warning("Not using `checkpoint`: the matrix is not read straight from a file.")
        rows = stack.enter_context(source.by_rows(block_values, threads))
        job = Job(uuid.uuid4().hex, rows, edges, cells)
        scheduler = Workers(job, budget, client) if client else Threads(job, budget, threads)
        stack.enter_context(closing(scheduler))
        saved = Checkpoint(checkpoint, job, fingerprint) if checkpoint and fingerprint else None
        yield Engine(job, scheduler, saved, 1 if client else threads)
