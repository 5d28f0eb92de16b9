"""The first pass: what kind of values the matrix holds, and which genes to fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from facet_dask._core.selection import Moments, dispersion_ranks, excess_variance, top
from facet_dask._core.types import Indices, Mask
from facet_dask._engine.engine import Engine
from facet_dask._engine.job import Reader
from facet_dask._kernels.expression import Expression
from facet_dask._kernels.scales import tally_cells
from facet_dask._options.table import DEFAULT_TOP_GENES, DataOptions
from facet_dask._pipeline.droplets import describe_empty_droplets
from facet_dask._pipeline.normalisers import AsGiven, Normaliser
from facet_dask._pipeline.sweeps import StatisticsSweep
from facet_dask._pipeline.value_kinds import LINEAR_KINDS, Kind, ValueKinds
from facet_dask.errors import FacetError, logger, warn

_T = TypeVar("_T")


def judge_first_block(engine: Engine) -> ValueKinds:
    job, found = engine.job, ValueKinds()
    with Reader(job, 1) as reader:
        block = reader.counts(0)
    tally_cells(block, np.arange(block.n_rows), job.source.shape[1], found.tally)
    return found


def judge_all(engine: Engine) -> ValueKinds:
    job = engine.job
    sweep = StatisticsSweep((), job.source.shape[1], job.cells.n_groups)
    return ValueKinds(engine.run(sweep)["kinds"])


def foresee(engine: Engine, decide: Callable[[ValueKinds], _T]) -> _T:
    """A decision from the first block, to be confirmed. Only all cells together are refused."""
    first = judge_first_block(engine)
    with suppress(FacetError):
        return decide(first)
    return decide(first if engine.job.n_blocks == 1 else judge_all(engine))


@dataclass(frozen=True, kw_only=True)
class Preprocessing(DataOptions):
    """How stored values become the matrix that is decomposed."""

    is_expression: bool = True  # Other matrices are only centred, whatever they look like.
    was_fitted: bool = False  # If so, scanpy may have logged the counts since.
    for_activity: bool = False  # It needs each gene's moments on the linear scale too.
    log_base: float | None = None  # The stated one, for logged values that show none.
    is_spatial: bool = False  # Spots beside the tissue are not empty droplets.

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
        decide = partial(self._normaliser, n_columns=n_columns)
        normaliser = foresee(engine, decide) if self.is_expression else decide(ValueKinds())
        while True:
            expressions = self.expressions(normaliser)
            sums = engine.run(StatisticsSweep(expressions, n_columns, n_groups))
            found = ValueKinds(sums["kinds"])
            normaliser = decide(found)
            if self.expressions(normaliser) == expressions:
                break
        if self.is_expression and not self.was_fitted:
            self._check_droplets(found)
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
        if not self.is_expression:
            return AsGiven(kind=found.kind, n_columns=n_columns, target_sum=self.target_sum)
        found = found.given(self.log_base)
        if self.normalize == "auto":
            found.refuse_mixture()
        normalize = False if self.was_fitted and found.kind not in LINEAR_KINDS else self.normalize
        return Normaliser.choose(found, normalize, n_columns=n_columns, target_sum=self.target_sum)

    def _check_droplets(self, found: ValueKinds) -> None:
        if self.min_counts and found.kind not in LINEAR_KINDS:
            raise FacetError(
                f"`min_counts` needs counts, but these values are {found.kind}. Choose the counts "
                "with `layer` or `use_raw`, or choose the cells with `mask_obs`."
            )
        if self.is_spatial or not (message := describe_empty_droplets(found.sizes)):
            return
        if not self.min_counts:
            raise FacetError(f"{message} If every row is a cell or a spot, set it to 1.")
        warn(message)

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
