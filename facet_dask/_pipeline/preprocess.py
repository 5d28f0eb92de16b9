"""Normalisation and gene selection: the options, and the statistics pass that settles them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from facet_dask._core.method import check_choice, check_count, check_positive
from facet_dask._core.selection import Moments, dispersion_ranks, excess_variance, top
from facet_dask._core.types import Indices, Mask
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Curve, Expression, Transform
from facet_dask._pipeline.covariance import StreamedCovariance
from facet_dask._pipeline.sweeps import StatisticsSweep
from facet_dask._pipeline.value_kinds import Kind, ValueKinds
from facet_dask.errors import FacetError, logger, warn

Normalize: TypeAlias = Literal["auto", True, False]
Selection: TypeAlias = Literal["variance", "dispersion"]

DEFAULT_TOP_GENES = 1_000
_UNIT_VARIANCE = 1.05


def peek(engine: Engine, *, for_counts: bool) -> ValueKinds:
    """What the first block holds; or all do, if it could hide the counts that are expected."""
    job = engine.job
    with job.source.open() as read:
        first = ValueKinds.of(read(*job.edges[:2].tolist()))
    # Fractional counts of shallow cells look logged, but share no total.
    if for_counts and first.kind == "logged" and not first.depth:
        sweep = StatisticsSweep((), job.source.shape[1], job.cells.n_groups)
        return ValueKinds(*engine.run(sweep)["census"])
    return first


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """How stored values become the matrix that is decomposed. With `raw`, they are only centred.

    `revisits` is for counts that were fitted before, and that scanpy may have logged since.
    `log_base` is that of values that come logged.
    """

    normalize: Normalize = "auto"
    target_sum: float = 1e4
    n_top_genes: int | Literal["auto", "all"] = "auto"
    selection: Selection = "variance"
    scale: bool = True
    max_value: float = 10
    raw: bool = False
    revisits: bool = False
    log_base: float = np.e

    def __post_init__(self) -> None:
        check_choice("normalize", self.normalize, Normalize)
        check_choice("selection", self.selection, Selection)
        check_positive("target_sum", self.target_sum)
        if self.n_top_genes not in ("auto", "all"):
            check_count("n_top_genes", self.n_top_genes)
        if self.max_value != np.inf:
            check_positive("max_value", self.max_value)

    def n_genes(self, n_eligible: int, kind: Kind = "counts") -> int:
        """How many genes to take. Scaled data have nothing to rank."""
        if self.n_top_genes == "all" or (self.n_top_genes == "auto" and kind == "scaled"):
            return n_eligible
        return min(
            DEFAULT_TOP_GENES if self.n_top_genes == "auto" else self.n_top_genes, n_eligible
        )

    def expression(self, kind: Kind) -> Expression:
        """What to do with such values, or an error if the options contradict them."""
        if self.normalize is True and kind in {"logged", "scaled"}:
            if self.revisits:
                return Expression()
            raise FacetError(
                f"normalize=True needs counts, but these values are already {kind}. Choose the "
                "counts with `layer` or `use_raw`, or pass normalize=False."
            )
        if self.normalize == "auto" and kind == "unclear":
            raise FacetError(
                "The values are neither whole counts nor on a log scale; they may be TPM or "
                "corrected counts. Pass normalize=True to normalise and take logarithms, or "
                "normalize=False to use them as they are."
            )
        if self.normalize is True or (self.normalize == "auto" and kind == "counts"):
            return Expression(Curve.LOG1P, float(self.target_sum))
        return Expression()

    def _expressions(self, kind: Kind) -> tuple[Expression, ...]:
        expression = self.expression(kind)
        if self.selection == "variance" or self.n_top_genes == "all":
            return (expression,)
        if kind == "scaled":
            if self.n_top_genes == "auto":
                return (expression,)
            raise FacetError(
                "selection='dispersion' needs counts or logged values, and these are scaled. "
                "Choose the counts with `layer` or `use_raw`, or pass n_top_genes=None."
            )
        if kind == "logged":
            return expression, Expression(Curve.EXPM1, gain=float(np.log(self.log_base)))
        return expression, Expression(Curve.IDENTITY, expression.target_sum)

    def measure(self, engine: Engine) -> Statistics:
        """The statistics pass. It is repeated only if the first block was misleading."""
        n_columns, n_groups = engine.job.source.shape[1], engine.job.cells.n_groups
        kind = "unclear" if self.raw else peek(engine, for_counts=self.normalize is True).kind
        while True:
            expressions = self._expressions(kind)
            sums = engine.run(StatisticsSweep(expressions, n_columns, n_groups))
            census = ValueKinds(*sums["census"])
            if self.normalize == "auto":
                census.refuse_mixture()
            kind = census.kind
            if self._expressions(kind) == expressions:
                break
        if not self.raw:
            self._announce(kind, normalised=expressions[0].target_sum > 0)
        moments = StatisticsSweep.finish(sums)
        return Statistics(self, kind, expressions[0], moments[0], moments[-1])

    def _announce(self, kind: Kind, *, normalised: bool) -> None:
        if normalised:
            logger.info("Normalising counts to %g per cell, then log1p.", self.target_sum)
        elif kind == "counts":
            warn(
                "The values look like counts, but normalize=False uses them as they are. "
                "Pass normalize=True to normalise and take logarithms."
            )
        else:
            logger.info("Using the values as they are (%s), without normalising.", kind)


@dataclass(frozen=True)
class Statistics:
    """Moments of the expressed values by group, and those that rank the genes."""

    options: Preprocessing
    kind: Kind
    expression: Expression
    moments: Moments
    ranked: Moments

    def within(self, folds: Sequence[int], n_batches: int) -> Statistics:
        """The statistics of some folds alone."""
        moments = self.moments.by_batch(folds, n_batches)
        ranked = moments if self.ranked is self.moments else self.ranked.by_batch(folds, n_batches)
        return replace(self, moments=moments, ranked=ranked)

    def select(self, eligible: Mask, forced: Mask) -> Indices:
        """The genes to fit. Constant ones are never among them."""
        candidates = np.flatnonzero(eligible | forced)
        varies = self.moments[:, candidates].pooled().variance() > 0
        count = max(self.options.n_genes(len(candidates), self.kind), int(forced.sum()))
        if count >= varies.sum():
            return candidates[varies]
        ranked = self.ranked[:, candidates]
        if self.options.selection == "dispersion":
            scores = dispersion_ranks(ranked, count)
        else:
            scores = (excess_variance(ranked),)
        return candidates[top(count, varies, forced[candidates].astype(float), *scores)]

    def ranking_concerns(self, n_selected: int, n_candidates: int) -> list[str]:
        """Scaling leaves every gene with the same variance, or a little less if it clips."""
        ranked = self.options.n_genes(n_candidates, self.kind) <= n_selected < n_candidates
        if ranked and self.kind == "scaled" and self.moments.variance().max() < _UNIT_VARIANCE:
            return [
                "The values are scaled, so the choice of genes by variance is arbitrary. Choose "
                "the counts or logged values with `layer` or `use_raw`, or pass n_top_genes=None."
            ]
        return []

    def covariance(self, engine: Engine, genes: Indices) -> StreamedCovariance:
        """The covariance of the prepared genes. Making it costs no pass."""
        pooled, cells = self.moments[:, genes].pooled(), engine.job.cells
        n_rows, n_columns = engine.job.source.shape
        transform = Transform(
            self.expression,
            n_columns,
            genes,
            mean=pooled.mean[0] * cells.design.center,
            deviation=np.sqrt(pooled.variance()),
            scale=self.options.scale,
            max_value=float(self.options.max_value) if self.options.scale else np.inf,
        )
        inverse = cells.design.inverse_gram(cells.chosen(0, n_rows))
        return StreamedCovariance(
            engine, transform, pooled.detected[0], int(pooled.n_cells[0]), inverse
        )


CENTRE_ONLY = Preprocessing(normalize=False, n_top_genes="all", scale=False, raw=True)
