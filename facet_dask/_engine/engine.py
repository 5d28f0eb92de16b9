"""Runs sweeps over one source, and keeps the record of them."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from facet_dask._engine import between_jobs
from facet_dask._engine.cache import CountsCache
from facet_dask._engine.checkpoint import Checkpoint, digest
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
    counts: CountsCache | None = None  # Workers have their own.
    genes_per_pass: list[int] = field(default_factory=list)

    @property
    def driver_threads(self) -> int:
        return 1 if self.plan.client else self.plan.threads

    def require(self, estimate: MemoryEstimate) -> None:
        """Make room for a step whose size is known only now, at the cost of cache and threads."""
        if (plan := self.plan.require(estimate)) is not self.plan:
            self.scheduler.close()
            if self.counts is not None:
                self.counts.spill()
            self.job, self.plan = replace(self.job, token=uuid.uuid4().hex), plan  # A new cache.
            self.scheduler = _scheduler(self.job, plan, self.counts)

    def run(self, sweep: Sweep, *, keep: bool = True) -> Partial:
        """One pass over the cells. A checkpoint holds it, if it is small enough to `keep`."""
        self.genes_per_pass.append(sweep.n_genes)
        if self.checkpoint and keep and not sweep.per_cell:
            return self.checkpoint.replay_or_run(sweep, lambda: self._compute(sweep))
        return self._compute(sweep)

    def _compute(self, sweep: Sweep) -> Partial:
        n_blocks, source = self.job.n_blocks, self.job.source
        run = run_length(n_blocks, int(source.n_values * sweep.share), sweep.nbytes)
        tree = Tree(n_blocks, run, 1 if source.resident else _BLOCKS_PER_OPENING)
        return self.run_tree(tree, sweep, f"pass {len(self.genes_per_pass)}: {sweep.name}")

    def run_tree(self, tree: Tree, sweep: Sweep, name: str) -> Partial:
        """Run a tree's tasks under a progress bar with this name."""
        with track(name, tree.size) as advance:
            partial = self.scheduler.compute(tree, sweep, advance)
        # A file that was replaced meanwhile gave some blocks of each version.
        self.job.source.verify()
        return partial


@contextmanager
def start_engine(
    source: Source, cells: Cells, plan: Plan, checkpoint: str | os.PathLike[str] | None
) -> Iterator[Engine]:
    """An engine that leaves nothing behind, except local counts for the next job if all is well."""
    with ExitStack() as stack:
        stack.enter_context(track("computing"))
        stack.enter_context(kernel_scope())
        fingerprint = source.fingerprint() if checkpoint or not plan.client else None
        if checkpoint and not fingerprint:
            logger.info("No checkpoint is kept: the matrix is not read straight from a file.")
        counts = None if plan.client else stack.enter_context(_counts(source, fingerprint, plan))
        rows = stack.enter_context(_by_rows(source, plan, counts))
        source.verify()
        job = Job(uuid.uuid4().hex, rows, plan.edges, cells)
        saved = Checkpoint(checkpoint, job, fingerprint) if checkpoint and fingerprint else None
        engine = Engine(job, _scheduler(job, plan, counts), saved, plan, counts)
        try:
            yield engine
        finally:
            engine.scheduler.close()
            engine.counts = None


@contextmanager
def _counts(source: Source, fingerprint: str | None, plan: Plan) -> Iterator[CountsCache]:
    """The cache that the last job left for this matrix, or else a new one."""
    signature = digest((fingerprint, plan.edges))
    counts = between_jobs.claim(source, signature) or CountsCache(plan.budget)
    try:
        yield counts
    except BaseException:
        counts.close()
        raise
    if fingerprint and counts:
        between_jobs.set_aside(source, signature, counts)
    else:
        counts.close()


def _by_rows(
    source: Source, plan: Plan, counts: CountsCache | None
) -> AbstractContextManager[Source]:
    """A matrix that is stored by gene is not turned again if scratch space holds all its blocks."""
    if counts and not source.has_rows:
        counts.spill()  # Or a later step might, and lose some.
        if len(counts) == len(plan.edges) - 1:
            return nullcontext(source)
    return source.by_rows(plan.block_values, plan.threads)


def _scheduler(job: Job, plan: Plan, counts: CountsCache | None) -> Scheduler:
    if plan.client:
        return Workers(job, plan.budget, plan.client)
    return Threads(job, plan.budget, plan.threads, counts)
