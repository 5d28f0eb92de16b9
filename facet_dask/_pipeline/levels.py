"""Sums of every gene in every level of the design, without holding levels × genes at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from facet_dask._core.selection import PooledBatches
from facet_dask._engine.engine import Engine
from facet_dask._engine.job import BlockView
from facet_dask._engine.memory import SLAB_VALUES
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.expression import Transform
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.statistics import Statistics

# What the batches leave of a gene's sum of squares is rounding error below this share.
_ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class _LevelSweep(Sweep):
    """DᵀM and the diagonal of MᵀM, for each fold."""

    name = "levels"
    transform: Transform
    n_terms: int
    n_folds: int

    @property
    def n_genes(self) -> int:
        return len(self.transform.genes)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "design": (self.n_folds, self.n_terms, self.n_genes),
            "squares": (self.n_folds, self.n_genes),
        }

    def add(self, partial: Partial, view: BlockView) -> None:
        counts = view.counts()
        for fold, rows in view.folds():
            block = self.transform.apply(counts, rows)
            products.add_design_products(block, view.design(rows), partial["design"][fold])
            products.add_squares(block.indices, block.values, partial["squares"][fold])


def sums_by_slab(engine: Engine, transform: Transform) -> Iterator[tuple[slice, Partial]]:
    """Some of the transform's genes at a time, with their sums. Each slab is one pass."""
    cells, genes = engine.job.cells, np.arange(len(transform.genes))
    width = max(SLAB_VALUES // (cells.n_folds * cells.design.width), 1)
    for slab in (slice(start, start + width) for start in genes[::width].tolist()):
        sweep = _LevelSweep(transform.restrict(genes[slab]), cells.design.width, cells.n_folds)
        yield slab, engine.run(sweep, keep=False)


def within_batches(
    statistics: Statistics, data: Dataset, engine: Engine, sides: Sequence[Sequence[int]] = ((0,),)
) -> Iterator[Statistics]:
    """The statistics of each set of folds, where the first pass has pooled the batches."""
    cells, anchor = data.cells, statistics.moments.pooled()
    assert cells.batches is not None
    chosen, expression = cells.chosen(0, data.shape[0]), statistics.normaliser.expression
    groups = cells.batches[chosen].astype(np.intp)
    if cells.folds is not None:
        groups += cells.folds[chosen].astype(np.intp) * cells.n_batches
    sizes = np.bincount(groups, minlength=cells.n_groups).reshape(cells.n_folds, -1)
    n_genes = anchor.mean.shape[1]
    # The transform centres a gene whose mean would swamp the digits of its variance.
    centring = anchor.mean[0], np.sqrt(anchor.variance())
    transform = Transform(expression, n_genes, np.arange(n_genes), *centring)
    variances = np.zeros((len(sides), n_genes))
    for slab, sums in sums_by_slab(engine, transform):
        by_batch = sums["design"][:, 1 : 1 + cells.n_batches]  # They follow the intercept.
        for variance, folds in zip(variances, sides, strict=True):
            n_cells, squares = (a[list(folds)].sum(axis=0) for a in (sizes, sums["squares"]))
            totals = sum(by_batch[fold] for fold in folds)
            left = squares - np.einsum("b,bg,bg->g", 1 / np.maximum(n_cells, 1), totals, totals)
            freedom = max(n_cells.sum() - np.count_nonzero(n_cells), 1)
            variance[slab] = np.where(left > _ROUNDING * squares, left, 0) / freedom
    for variance, folds in zip(variances, sides, strict=True):
        part = statistics.within(folds, 1)
        within = variance * (part.moments.variance() > 0)
        yield replace(part, moments=PooledBatches(**vars(part.moments), within=within))
