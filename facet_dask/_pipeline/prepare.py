"""The start of every fit: plan the job, gather statistics, and offer the genes' covariance."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from facet_dask._core.types import Indices
from facet_dask._engine.engine import Engine
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.expression import Transform
from facet_dask._options.table import Resources
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.levels import within_batches
from facet_dask._pipeline.model import MAX_LINEAR_VALUE
from facet_dask._pipeline.statistics import Preprocessing, Statistics
from facet_dask.errors import FacetError, format_list, logger, warn

#: The memory that the step after the statistics needs, for so many genes.
Needs = Callable[[int], MemoryEstimate]

# Scaling leaves every gene with a variance of one, or a little less if it clips.
_UNIT_VARIANCE = 1.05


@dataclass(frozen=True)
class Prepared:
    """A data set after its statistics pass, while its engine is running."""

    data: Dataset
    engine: Engine
    statistics: Statistics
    needs: Needs

    def select_genes(self) -> Indices:
        data, statistics = self.data, self.statistics
        genes = statistics.select(data.eligible, data.forced)
        if len(genes) == 0:
            raise FacetError(
                "No gene varies among the chosen cells. Check the input and any masks."
            )
        logger.info("Fitting %d genes in %d cells.", len(genes), data.n_cells)
        everything = len(genes) < statistics.n_genes(data.n_candidates)
        ranked = not everything and len(genes) < data.n_candidates
        is_scaled = statistics.normaliser.kind == "scaled"
        if ranked and is_scaled and statistics.moments.variance().max() < _UNIT_VARIANCE:
            warn(
                "The values are scaled, so the choice of genes by variance is arbitrary. Choose "
                "the counts or logged values with `layer` or `use_raw`, or pass n_top_genes=None."
            )
        constant = np.setdiff1d(np.flatnonzero(data.forced | (data.eligible & everything)), genes)
        if constant.size:
            names = constant if data.gene_names is None else data.gene_names[constant]
            warn(
                f"{len(constant):,} genes are constant in the chosen cells, so their loadings are "
                f"zero: {format_list(names)}."
            )
        return genes

    def covariance(self, genes: Indices, *, tracks_depth: bool = False) -> StreamedCovariance:
        """The covariance of some genes, if there is room to work on it. It costs no pass."""
        self.engine.require(self.data.whole_job(self.needs(len(genes))))
        options, cells = self.statistics.options, self.data.cells
        pooled, (n_rows, n_columns) = self.statistics.moments[:, genes].pooled(), self.data.shape
        transform = Transform(
            self.statistics.normaliser.expression,
            n_columns,
            genes,
            mean=pooled.mean[0] * cells.design.center,
            deviation=np.sqrt(pooled.variance()),
            scale=options.scale,
            max_value=float(options.max_value) if options.scale else np.inf,
        )
        inverse = cells.design.inverse_gram(cells.chosen(0, n_rows))
        arguments = transform, pooled.detected[0], int(pooled.n_cells[0]), inverse
        return StreamedCovariance(self.engine, *arguments, tracks_depth=tracks_depth)

    def linear_transform(self, genes: Indices) -> Transform:
        """Some genes on the linear scale, standardised. Thinning leaves its expectation alone."""
        pooled, normaliser = self.statistics.linear[:, genes].pooled(), self.statistics.normaliser
        arrays = genes, pooled.mean[0], np.sqrt(pooled.variance())
        return Transform(normaliser.linear, self.data.shape[1], *arrays, True, MAX_LINEAR_VALUE)


def expected_genes(data: Dataset, preprocessing: Preprocessing) -> int:
    """How many genes will be selected, as far as is known before any pass."""
    return max(preprocessing.n_genes(data.n_candidates), int(data.forced.sum()))


@contextmanager
def prepare(
    data: Dataset,
    preprocessing: Preprocessing,
    needs: Needs,
    resources: Resources,
    *,
    n_genes: int | None = None,
) -> Iterator[Prepared]:
    """Plan for `n_genes`, or for as many as will be selected, and run the statistics pass."""
    planned = needs(expected_genes(data, preprocessing) if n_genes is None else n_genes)
    with data.engine(data.whole_job(planned), resources) as engine:
        statistics = preprocessing.measure(engine)
        if data.pools_batches and data.cells.folds is None:  # Halves do this for themselves.
            (statistics,) = within_batches(statistics, data, engine)
        if statistics.normaliser.kind == "scaled" and data.marked is not None:
            logger.info("Using the genes marked in var['highly_variable'].")
            data = replace(data, eligible=data.eligible & data.marked)
        yield Prepared(data, engine, statistics, needs)
