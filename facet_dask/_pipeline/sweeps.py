"""The passes over the cells, each declared as start, add a block, and merge."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.selection import Moments
from facet_dask._core.types import Floats
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.expression import Expression, Transform, add_moments
from facet_dask._pipeline.value_kinds import ValueKinds
from facet_dask.errors import warn

_KINDS = (len(ValueKinds._fields),)


@dataclass(frozen=True, eq=False)
class StatisticsSweep(Sweep):
    """Every gene's moments in each group of cells, under one or more expressions."""

    name = "statistics"
    expressions: tuple[Expression, ...]
    n_columns: int
    n_groups: int

    @property
    def n_genes(self) -> int:
        return self.n_columns

    def shapes(self) -> dict[str, tuple[int, ...]]:
        moments = len(self.expressions), self.n_groups, 3, self.n_columns
        return {"n_cells": (self.n_groups,), "moments": moments, "kinds": _KINDS}

    def add(self, partial: Partial, view: BlockView) -> None:
        block = view.counts()
        partial["kinds"] += ValueKinds.of(block)
        for group, rows in view.groups():
            before = partial["n_cells"][group]
            for moments, how in zip(partial["moments"], self.expressions, strict=True):
                settings = int(how.curve), how.target_sum, how.gain
                add_moments(*block, rows, *settings, before, moments[group])
            partial["n_cells"][group] += len(rows)

    @staticmethod
    def merge(left: Partial, right: Partial) -> Partial:
        n_left, n_right = left["n_cells"][:, None], right["n_cells"][:, None]
        share = n_right / np.maximum(n_left + n_right, 1)
        ours, theirs = (np.moveaxis(side["moments"], 2, 0) for side in (left, right))
        gap = theirs[1] - ours[1]
        ours[0] += theirs[0]
        ours[1] += gap * share
        ours[2] += theirs[2] + gap * gap * (n_left * share)
        left["n_cells"] += right["n_cells"]
        left["kinds"] += right["kinds"]
        return left

    @staticmethod
    def finish(partial: Partial) -> list[Moments]:
        return [Moments(partial["n_cells"], *np.moveaxis(m, 1, 0)) for m in partial["moments"]]


@dataclass(frozen=True, eq=False)
class _PreparedSweep(Sweep):
    transform: Transform

    @property
    def n_genes(self) -> int:
        return len(self.transform.genes)


@dataclass(frozen=True, eq=False)
class GramSweep(_PreparedSweep):
    """The lower triangle of MᵀM, and DᵀM: for all cells, or for each of `n_folds` folds."""

    name = "gram"
    n_terms: int
    n_folds: int = 1

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "gram": (self.n_folds, *products.gram_shape(self.n_genes)),
            "design": (self.n_folds, self.n_terms, self.n_genes),
        }

    def add(self, partial: Partial, view: BlockView) -> None:
        counts = view.counts()
        for fold, rows in view.folds() if self.n_folds > 1 else [(0, view.rows)]:
            block, _ = self.transform.apply(counts, rows)
            products.add_gram(block, partial["gram"][fold])
            products.add_design_products(block, view.design(rows), partial["design"][fold])


@dataclass(frozen=True, eq=False)
class ProductSweep(_PreparedSweep):
    """Mᵀ(MU). With `n_terms`, also DᵀM and the diagonal of MᵀM."""

    name = "product"
    vectors: Floats  # Padded.
    n_terms: int = 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        margins = {"design": (self.n_terms, self.n_genes), "squares": (self.n_genes,)}
        return {"product": self.vectors.shape, **(margins if self.n_terms else {})}

    def add(self, partial: Partial, view: BlockView) -> None:
        block = view.prepared(self.transform)
        products.add_transposed(block, products.multiply(block, self.vectors), partial["product"])
        if self.n_terms:
            products.add_design_products(block, view.design(view.rows), partial["design"])
            products.add_squares(block.indices, block.values, partial["squares"])


@dataclass(frozen=True, eq=False)
class CorrelationSweep(_PreparedSweep):
    """DᵀM, the diagonal of MᵀM, and the number of cells in which each gene is detected."""

    name = "correlations"
    n_terms: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "design": (self.n_genes, products.padded_width(self.n_terms)),
            "squares": (self.n_genes,),
            "detected": (self.transform.n_columns,),
        }

    def add(self, partial: Partial, view: BlockView) -> None:
        counts = view.counts()
        block, _ = self.transform.apply(counts, view.rows)
        design = products.pad(view.design(view.rows).toarray())
        products.add_transposed(block, design, partial["design"])
        products.add_squares(block.indices, block.values, partial["squares"])
        products.add_squares(counts.indices, counts.values != 0, partial["detected"])


class Scored(NamedTuple):
    """Every cell's scores, the number of cells without any of the genes, and what was read."""

    scores: NDArray[Any]
    n_empty: int
    kinds: ValueKinds

    def warn_about_empty_cells(self) -> None:
        if self.n_empty:
            warn(
                f"{self.n_empty:,} cells have no counts in any programme's genes. They are kept, "
                "and all get the scores of an empty cell; consider filtering them."
            )


@dataclass(frozen=True, eq=False)
class ScoreSweep(_PreparedSweep):
    """MZ - DB for every cell. Each block's scores are filed under its first row."""

    name = "scores"
    per_cell = True
    loadings: Floats
    baseline: Floats
    dtype: type[np.floating[Any]]
    judges_values: bool  # A fit knows their kinds from its statistics.

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"n_empty": (1,), "kinds": _KINDS}

    @cached_property
    def _padded(self) -> Floats:
        return products.pad(self.loadings, self.transform.dtype)

    def add(self, partial: Partial, view: BlockView) -> None:
        counts, rows = view.counts(), np.arange(view.stop - view.start)
        block, n_empty = self.transform.apply(counts, rows)
        scores = products.multiply(block, self._padded)[:, : self.loadings.shape[1]]
        partial[str(view.start)] = (scores - view.design(rows) @ self.baseline).astype(self.dtype)
        partial["n_empty"] += n_empty
        if self.judges_values:
            partial["kinds"] += ValueKinds.of(counts)

    def finish(self, partial: Partial, n_cells: int) -> Scored:
        n_empty, kinds = int(partial.pop("n_empty")[0]), ValueKinds(*partial.pop("kinds"))
        scores = np.empty((n_cells, self.loadings.shape[1]), self.dtype)
        while partial:
            start, part = partial.popitem()
            scores[int(start) : int(start) + len(part)] = part
        return Scored(scores, n_empty, kinds)
