"""The first pass: what kind of values the matrix holds, and which genes to fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from facet_dask._core.selection import Moments, dispersion_ranks, excess_variance, top
from facet_dask._core.types import Indices, Mask
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Expression
from facet_dask._options.table import DEFAULT_TOP_GENES, DataOptions
from facet_dask._pipeline.normalisers import Normaliser
from facet_dask._pipeline.sweeps import StatisticsSweep
from facet_dask._pipeline.value_kinds import LINEAR_KINDS, Kind, ValueKinds
from facet_dask.errors import FacetError, logger, warn


def peek(engine: Engine, *, for_counts: bool) -> ValueKinds:
    """What the first block holds; or all do, if it could hide the counts that are expected."""
    job = engine.job
    with job.source.open() as read:
        first = ValueKinds.of(read(*job.edges[:2].tolist()))
    # Fractional counts of shallow cells look logged, but share no total.
    if for_counts and first.kind == "logged" and not first.depth:
        sweep = StatisticsSweep((), job.source.shape[1], job.cells.n_groups)
        return ValueKinds(*engine.run(sweep)["kinds"])
    return first


@dataclass(frozen=True, kw_only=True)
class Preprocessing(DataOptions):
    """How stored values become the matrix that is decomposed."""

    is_expression: bool = True  # Other matrices are only centred, whatever they look like.
    was_fitted: bool = False  # If so, scanpy may have logged the counts since.
    for_activity: bool = False  # It needs each gene's moments on the linear scale too.
    log_base: float = np.e  # That of values that come logged.

    def n_genes(self, n_eligible: int, kind: Kind = "counts") -> int:
        """How many genes to take. Scaled data have nothing to rank."""
        if self.n_top_genes == "all" or (self.n_top_genes == "auto" and kind == "scaled"):
            return n_eligible
        return min(
            DEFAULT_TOP_GENES if self.n_top_genes == "auto" else self.n_top_genes, n_eligible
        )

    def measure(self, engine: Engine) -> Statistics:
        """The statistics pass. It is repeated only if the first block was misleading."""
        n_columns, n_groups = engine.job.source.shape[1], engine.job.cells.n_groups
        for_counts = self.normalize not in ("auto", False)
        found = peek(engine, for_counts=for_counts) if self.is_expression else ValueKinds()
        normaliser = self._normaliser(found, n_columns)
        while True:
            expressions = self.expressions(normaliser)
            sums = engine.run(StatisticsSweep(expressions, n_columns, n_groups))
            found = ValueKinds(*sums["kinds"])
            if self.normalize == "auto":
                found.refuse_mixture()
            normaliser = self._normaliser(found, n_columns)
            if self.expressions(normaliser) == expressions:
                break
        if self.is_expression and normaliser.kind == "counts" and not normaliser.takes_counts:
            warn(
                "The values look like counts, but normalize=False uses them as they are. "
                "Pass normalize=True to normalise and take logarithms."
            )
        elif self.is_expression:
            logger.info(normaliser.describe())
        moments = StatisticsSweep.finish(sums)
        return Statistics(self, normaliser, moments[0], moments[-1])

    def _normaliser(self, found: ValueKinds, n_columns: int) -> Normaliser:
        normalize = False if self.was_fitted and found.kind not in LINEAR_KINDS else self.normalize
        settings = {
            "n_columns": n_columns,
            "target_sum": self.target_sum,
            "log_base": self.log_base,
        }
        return Normaliser.choose(found, normalize, **settings)

    def expressions(self, normaliser: Normaliser) -> tuple[Expression, ...]:
        """That of the fit, and then the linear one, if it is another and is needed."""
        by_dispersion = self.selection == "dispersion" and self.n_top_genes != "all"
        if by_dispersion and normaliser.kind == "scaled" and self.n_top_genes != "auto":
            raise FacetError(
                "selection='dispersion' needs counts or logged values, and these are scaled. "
                "Choose the counts with `layer` or `use_raw`, or pass n_top_genes=None."
            )
        both = normaliser.expression, normaliser.linear
        return both[: 1 + ((by_dispersion or self.for_activity) and both[0] != both[1])]


@dataclass(frozen=True)
class Statistics:
    """Moments of the expressed values by group, and of those on the linear scale, if needed."""

    options: Preprocessing
    normaliser: Normaliser
    moments: Moments
    linear: Moments

    def n_genes(self, n_candidates: int) -> int:
        return self.options.n_genes(n_candidates, self.normaliser.kind)

    def within(self, folds: Sequence[int], n_batches: int) -> Statistics:
        """The statistics of some folds alone."""
        moments = self.moments.by_batch(folds, n_batches)
        linear = moments if self.linear is self.moments else self.linear.by_batch(folds, n_batches)
        return replace(self, moments=moments, linear=linear)

    def of_other_cells(self, engine: Engine) -> Statistics:
        """The statistics of another engine's cells, which are normalised as these were."""
        job, expressions = engine.job, self.options.expressions(self.normaliser)
        sweep = StatisticsSweep(expressions, job.source.shape[1], job.cells.n_groups)
        moments = StatisticsSweep.finish(engine.run(sweep))
        return replace(self, moments=moments[0], linear=moments[-1])

    def select(self, eligible: Mask, forced: Mask) -> Indices:
        """The genes to fit. Constant ones are never among them."""
        candidates = np.flatnonzero(eligible | forced)
        varies = self.moments[:, candidates].pooled().variance() > 0
        count = max(self.n_genes(len(candidates)), int(forced.sum()))
        if count >= varies.sum():
            return candidates[varies]
        if self.options.selection == "dispersion":
            scores = dispersion_ranks(self.linear[:, candidates], count)
        else:
            scores = (excess_variance(self.moments[:, candidates]),)
        return candidates[top(count, varies, forced[candidates].astype(float), *scores)]


CENTRE_ONLY = Preprocessing(normalize=False, n_top_genes="all", scale=False, is_expression=False)
