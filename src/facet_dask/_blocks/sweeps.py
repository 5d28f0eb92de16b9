"""The passes over the cells, each declared as start, add a block, and merge."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from facet_dask._blocks import products
from facet_dask._blocks.census import Census
from facet_dask._blocks.expression import add_moments
from facet_dask._core.selection import Moments

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from facet_dask._blocks.expression import Expression, Transform
    from facet_dask._blocks.job import Visit
    from facet_dask._core.types import Floats

Partial: TypeAlias = "dict[str, NDArray[Any]]"

_CENSUS = (len(Census._fields),)


class Sweep(ABC):
    """One pass. Its result is a few named arrays."""

    name: ClassVar[str]
    #: Whether the result grows with the cells, and so is too large to checkpoint or to pass on.
    per_cell: ClassVar[bool] = False

    @property
    @abstractmethod
    def n_genes(self) -> int:
        """The number of columns that it works on."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The float64 arrays that it adds into."""

    @abstractmethod
    def add(self, partial: Partial, visit: Visit) -> None:
        """Add one block."""

    @property
    def nbytes(self) -> int:
        return 8 * sum(int(np.prod(shape)) for shape in self.shapes().values())

    def start(self) -> Partial:
        return {name: products.aligned_zeros(shape) for name, shape in self.shapes().items()}

    @staticmethod
    def merge(left: Partial, right: Partial) -> Partial:
        """Combine neighbours. `left` may be overwritten."""
        for name, array in right.items():
            if name in left:
                left[name] += array
            else:
                left[name] = array
        return left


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
        return {"n_cells": (self.n_groups,), "moments": moments, "census": _CENSUS}

    def add(self, partial: Partial, visit: Visit) -> None:
        block = visit.counts()
        partial["census"] += Census.of(block)
        for group, rows in visit.groups():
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
        left["census"] += right["census"]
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

    def add(self, partial: Partial, visit: Visit) -> None:
        counts = visit.counts()
        for fold, rows in visit.folds() if self.n_folds > 1 else [(0, visit.rows)]:
            block, _ = self.transform.apply(counts, rows)
            products.add_gram(block, partial["gram"][fold])
            products.add_design_products(block, visit.design(rows), partial["design"][fold])


@dataclass(frozen=True, eq=False)
class ProductSweep(_PreparedSweep):
    """Mᵀ(MU). With `n_terms`, also DᵀM and the diagonal of MᵀM."""

    name = "product"
    vectors: Floats  # Padded.
    n_terms: int = 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        margins = {"design": (self.n_terms, self.n_genes), "squares": (self.n_genes,)}
        return {"product": self.vectors.shape, **(margins if self.n_terms else {})}

    def add(self, partial: Partial, visit: Visit) -> None:
        block = visit.prepared(self.transform)
        products.add_transposed(block, products.multiply(block, self.vectors), partial["product"])
        if self.n_terms:
            products.add_design_products(block, visit.design(visit.rows), partial["design"])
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

    def add(self, partial: Partial, visit: Visit) -> None:
        counts = visit.counts()
        block, _ = self.transform.apply(counts, visit.rows)
        design = products.pad(visit.design(visit.rows).toarray())
        products.add_transposed(block, design, partial["design"])
        products.add_squares(block.indices, block.values, partial["squares"])
        products.add_squares(counts.indices, counts.values != 0, partial["detected"])


class Scored(NamedTuple):
    """Every cell's scores, the number of cells without any of the genes, and what was read."""

    scores: NDArray[Any]
    n_empty: int
    census: Census


@dataclass(frozen=True, eq=False)
class ScoreSweep(_PreparedSweep):
    """MZ - DB for every cell. Each block's scores are filed under its first row."""

    name = "scores"
    per_cell = True
    loadings: Floats
    baseline: Floats
    dtype: type[np.floating[Any]]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"n_empty": (1,), "census": _CENSUS}

    @cached_property
    def _padded(self) -> Floats:
        return products.pad(self.loadings, self.transform.dtype)

    def add(self, partial: Partial, visit: Visit) -> None:
        counts, rows = visit.counts(), np.arange(visit.stop - visit.start)
        block, n_empty = self.transform.apply(counts, rows)
        scores = products.multiply(block, self._padded)[:, : self.loadings.shape[1]]
        partial[str(visit.start)] = (scores - visit.design(rows) @ self.baseline).astype(self.dtype)
        partial["n_empty"] += n_empty
        partial["census"] += Census.of(counts)

    def finish(self, partial: Partial, n_cells: int) -> Scored:
        n_empty, census = int(partial.pop("n_empty")[0]), Census(*partial.pop("census"))
        scores = np.empty((n_cells, self.loadings.shape[1]), self.dtype)
        while partial:
            start, part = partial.popitem()
            scores[int(start) : int(start) + len(part)] = part
        return Scored(scores, n_empty, census)
