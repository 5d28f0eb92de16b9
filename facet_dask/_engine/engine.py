"""Runs sweeps over one source, and keeps the record of them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from facet_dask._engine.checkpoint import Checkpoint
from facet_dask._engine.graph import Tree, run_length
from facet_dask._engine.job import Cells, Job
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import Plan
from facet_dask._engine.schedulers import Scheduler, Threads, Workers
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.compile import kernel_scope
from facet_dask._process.progress import track
from facet_dask._sources.source import Source
from facet_dask.errors import logger

# Each task opens the source, which costs as much as reading a block.
_BLOCKS_PER_OPENING = 32


@dataclass
class Engine:
    job: Job
    scheduler: Scheduler
    checkpoint: Checkpoint | None
    plan: Plan
    genes_per_pass: list[int] = field(default_factory=list)

    @property
    def driver_threads(self) -> int:
        return 1 if self.plan.client else self.plan.threads

    def require(self, estimate: MemoryEstimate) -> None:
        """Make room for a step whose size is known only now, at the cost of cache and threads."""
        if (plan := self.plan.require(estimate)) is not self.plan:
            self.scheduler.close()
            self.job, self.plan = replace(self.job, token=uuid.uuid4().hex), plan  # A new cache.
            self.scheduler = _scheduler(self.job, plan)

    def run(self, sweep: Sweep, *, keep: bool = True) -> Partial:
        """One pass over the cells. A checkpoint holds it, if it is small enough to `keep`."""
        self.genes_per_pass.append(sweep.n_genes)
        if self.checkpoint and keep and not sweep.per_cell:
            return self.checkpoint.replay_or_run(sweep, lambda: self._compute(sweep))
        return self._compute(sweep)

    def _compute(self, sweep: Sweep) -> Partial:
        n_blocks, source = self.job.n_blocks, self.job.source
        run = run_length(n_blocks, source.n_values, sweep.nbytes)
        tree = Tree(n_blocks, run, 1 if source.resident else _BLOCKS_PER_OPENING)
        return self.run_tree(tree, sweep, f"pass {len(self.genes_per_pass)}: {sweep.name}")

    def run_tree(self, tree: Tree, sweep: Sweep, name: str) -> Partial:
        """Run a tree's tasks under a progress bar with this name."""
        with track(name, tree.n_blocks) as advance:
            partial = self.scheduler.compute(tree, sweep, advance)
        # A file that was replaced meanwhile gave some blocks of each version.
        self.job.source.verify()
        return partial


@contextmanager
def start_engine(
    source: Source, cells: Cells, plan: Plan, checkpoint: str | os.PathLike[str] | None
) -> Iterator[Engine]:
    """An engine whose caches and scratch files are gone on exit, however that comes."""
    with ExitStack() as stack:
        stack.enter_context(track("computing"))
        stack.enter_context(kernel_scope())
        fingerprint = source.fingerprint() if checkpoint else None
        if checkpoint and not fingerprint:
            logger.info("No checkpoint is kept: the matrix is not read straight from a file.")
        rows = stack.enter_context(source.by_rows(plan.block_values, plan.threads))
        source.verify()
        job = Job(uuid.uuid4().hex, rows, plan.edges, cells)
        saved = Checkpoint(checkpoint, job, fingerprint) if checkpoint and fingerprint else None
        engine = Engine(job, _scheduler(job, plan), saved, plan)
        try:
            yield engine
        finally:
            engine.scheduler.close()


def _scheduler(job: Job, plan: Plan) -> Scheduler:
    if plan.client:
        return Workers(job, plan.budget, plan.client)
    return Threads(job, plan.budget, plan.threads)
