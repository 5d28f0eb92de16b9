"""The passes over the cells, each declared as start, add a block, and merge."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from facet_dask._core.selection import Moments
from facet_dask._core.types import Floats
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.block import Block
from facet_dask._kernels.expression import Expression, Transform
from facet_dask._kernels.moments import add_moments
from facet_dask._kernels.scales import TALLY_SHAPE, tally_cells
from facet_dask._pipeline.depth import N_DEPTH_TERMS, depth_terms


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
        return {"n_cells": (self.n_groups,), "moments": moments, "kinds": TALLY_SHAPE}

    def add(self, partial: Partial, view: BlockView) -> None:
        block = view.counts()
        tally_cells(block, view.rows, self.n_columns, partial["kinds"])
        # Two expressions share one visit to the values, unless they start from different ones.
        is_shared = len({how.relog for how in self.expressions}) == 1
        parts = (
            [slice(None)] if is_shared else [slice(n, n + 1) for n in range(len(self.expressions))]
        )
        blocks = [self.expressions[part][0].converted(block) for part in parts]
        for group, rows in view.groups():
            before = partial["n_cells"][group]
            for part, own in zip(parts, blocks, strict=True):
                out = partial["moments"][part, group]
                add_moments(own, rows, self.expressions[part], before, out)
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
    tracks_depth: bool = field(default=False, kw_only=True)

    @property
    def n_genes(self) -> int:
        return len(self.transform.genes)

    def _margins(self, n_terms: int) -> dict[str, tuple[int, ...]]:
        """DᵀM and, for the depth terms H, MᵀH with padded columns and [D H]ᵀH."""
        width = N_DEPTH_TERMS * self.tracks_depth
        return {
            "design": (n_terms, self.n_genes),
            "depth": (self.n_genes, width and products.padded_width(width)),
            "depth_terms": (n_terms + width, width),
        }

    def _add_margins(self, sums: Partial, view: BlockView, block: Block) -> None:
        design = view.design(view.rows)
        products.add_design_products(block, design, sums["design"])
        if self.tracks_depth:
            depth = depth_terms(view.counts(), view.rows)
            products.add_transposed(block, products.pad(depth), sums["depth"])
            sums["depth_terms"] += np.vstack([design.T @ depth, depth.T @ depth])


@dataclass(frozen=True, eq=False)
class GramSweep(_PreparedSweep):
    """The lower triangle of MᵀM, and DᵀM."""

    name = "gram"
    n_terms: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"gram": products.gram_shape(self.n_genes), **self._margins(self.n_terms)}

    def add(self, partial: Partial, view: BlockView) -> None:
        block = self.transform.apply(view.counts(), view.rows)
        products.add_gram(block, partial["gram"])
        self._add_margins(partial, view, block)


@dataclass(frozen=True, eq=False)
class ProductSweep(_PreparedSweep):
    """Mᵀ(MU). With `n_terms`, also DᵀM and the diagonal of MᵀM."""

    name = "product"
    vectors: Floats  # Padded.
    n_terms: int = 0

    def shapes(self) -> dict[str, tuple[int, ...]]:
        margins = {**self._margins(self.n_terms), "squares": (self.n_genes,)}
        return {"product": self.vectors.shape, **(margins if self.n_terms else {})}

    def add(self, partial: Partial, view: BlockView) -> None:
        block = view.prepared(self.transform)
        products.add_transposed(block, products.multiply(block, self.vectors), partial["product"])
        if self.n_terms:
            self._add_margins(partial, view, block)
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
        block = self.transform.apply(counts, view.rows)
        design = products.pad(view.design(view.rows).toarray())
        products.add_transposed(block, design, partial["design"])
        products.add_squares(block.indices, block.values, partial["squares"])
        products.add_squares(counts.indices, counts.values != 0, partial["detected"])
