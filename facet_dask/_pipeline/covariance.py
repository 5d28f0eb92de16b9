"""Σ = (MᵀM - MᵀD(DᵀD)⁺DᵀM) / (N - 1), through passes over the blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from facet_dask._core.covariance import DenseCovariance, rounding_noise
from facet_dask._core.types import Floats, Indices
from facet_dask._engine.design import InverseGram
from facet_dask._engine.engine import Engine
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels.expression import Transform
from facet_dask._kernels.gram import centred, from_triangle, packed_triangle, sum_of_triangles
from facet_dask._kernels.products import pad
from facet_dask._pipeline.depth import N_DEPTH_TERMS, depth_factor
from facet_dask._pipeline.sweeps import GramSweep, ProductSweep


@dataclass
class StreamedCovariance:
    """The covariance of the prepared genes. Each product, and materialising, is one pass.

    The first pass also gathers DᵀM, the diagonal and what depth explains, which later ones reuse.
    """

    engine: Engine
    transform: Transform
    detected: Floats
    n_cells: int
    inverse_design: InverseGram
    design_products: Floats | None = None
    variances: Floats | None = None
    tracks_depth: bool = False
    depth: Floats | None = None

    @property
    def n_genes(self) -> int:
        return len(self.transform.genes)

    @property
    def noise(self) -> float:
        return rounding_noise(self.transform.dtype)

    def workload(self) -> Floats:
        return self.detected

    def diagonal(self) -> Floats:
        if self.variances is None:
            self.product(np.zeros((self.n_genes, 1)))
        assert self.variances is not None
        return self.variances

    def depth_factor(self) -> Floats:
        self.diagonal()
        assert self.depth is not None
        return self.depth

    def regression(self) -> Floats:
        """(DᵀD)⁺DᵀM: what the design predicts of each gene."""
        self.diagonal()
        assert self.design_products is not None
        return self.inverse_design @ self.design_products

    def product(self, vectors: Floats) -> Floats:
        n_terms = len(self.inverse_design) if self.design_products is None else 0
        sweep = ProductSweep(self.transform, pad(vectors), n_terms, tracks_depth=self.tracks_depth)
        sums = self.engine.run(sweep)
        if self.design_products is None:
            self._learn(
                sums["design"], sums["squares"], _depth(sums, self.inverse_design, self.n_cells)
            )
        design = self.design_products
        assert design is not None
        image = design.T @ (self.inverse_design @ (design @ vectors))
        np.subtract(sums["product"][:, : vectors.shape[1]], image, out=image)
        image /= self.n_cells - 1
        return image

    def restrict(self, genes: Indices) -> StreamedCovariance:
        return StreamedCovariance(
            self.engine,
            self.transform.restrict(genes),
            self.detected[genes],
            self.n_cells,
            self.inverse_design,
            None if self.design_products is None else self.design_products[:, genes],
            None if self.variances is None else self.variances[genes],
            self.tracks_depth,
            None if self.depth is None else self.depth[genes],
        )

    def materialise(self) -> DenseCovariance:
        sums, places = self._gram_sums()
        depth = _depth(sums, self.inverse_design, self.n_cells)[places]
        if self.design_products is None:
            self._learn(sums["design"][:, places], sums["gram"].diagonal()[places], depth)
        arrays = sums["gram"], sums["design"], self.inverse_design @ sums["design"]
        lower = centred(*arrays, self.n_cells, self.transform.dtype)
        return replace(from_triangle(lower, places, self.engine.driver_threads), depth=depth)

    def fold_grams(self, n_folds: int) -> FoldGrams:
        """MᵀM and DᵀM for each fold. Each has a pass over its own cells, so buffers stay small."""
        triangles, margins = [], []
        for fold in range(n_folds):
            sums, places = self._gram_sums((fold,))
            triangles.append(packed_triangle(sums.pop("gram")))
            margins.append(sums)
        return FoldGrams(self, triangles, margins, places)

    def among(self, folds: tuple[int, ...]) -> DenseCovariance:
        """Σ in the cells of some folds, from a pass of its own."""
        sums, places = self._gram_sums(folds)
        return self.from_sums(sums, self.cells_of(folds), places)

    def _gram_sums(self, folds: tuple[int, ...] | None = None) -> tuple[Partial, Indices]:
        """One pass over all cells, or those of some folds; and where each gene is in its sums."""
        densest_first = np.argsort(-self.detected, kind="stable")
        transform, n_terms = self.transform.restrict(densest_first), len(self.inverse_design)
        sweep = GramSweep(transform, n_terms, tracks_depth=self.tracks_depth)
        n_folds = self.engine.job.cells.n_folds
        sums = self.engine.run(sweep if folds is None else _AmongFolds(sweep, folds, n_folds))
        return sums | {"gram": sums["gram"][:, : self.n_genes]}, np.argsort(densest_first)

    def cells_of(self, folds: Sequence[int]) -> Indices:
        return self.engine.job.cells.chosen(0, self.engine.job.source.shape[0], folds)

    def from_sums(self, sums: Partial, cells: Indices, places: Indices) -> DenseCovariance:
        """Σ of the genes at some places in the sums over some cells. It overwrites MᵀM."""
        inverse, design = self.engine.job.cells.design.inverse_gram(cells), sums["design"]
        lower = centred(sums["gram"], design, inverse @ design, len(cells), self.transform.dtype)
        return replace(
            from_triangle(lower, places), depth=_depth(sums, inverse, len(cells))[places]
        )

    def _learn(self, design_products: Floats, squares: Floats, depth: Floats) -> None:
        self.design_products, self.depth = design_products, depth
        predicted = (design_products * (self.inverse_design @ design_products)).sum(axis=0)
        self.variances = np.maximum(squares - predicted, 0) / (self.n_cells - 1)


@dataclass(frozen=True)
class FoldGrams:
    """Sums by fold, from which the covariance of any set of folds needs no pass."""

    whole: StreamedCovariance
    triangles: list[list[Floats]]
    margins: list[Partial]  # The other sums of `GramSweep`.
    places: Indices  # Where each gene is in these sums.

    def covariance(self, folds: Sequence[int], genes: Indices) -> DenseCovariance:
        kept, places = np.unique(self.places[genes], return_inverse=True)
        chosen = [self.margins[fold] for fold in folds]
        sums = {
            "gram": sum_of_triangles([self.triangles[fold] for fold in folds], kept),
            "design": reduce(np.add, (one["design"][:, kept] for one in chosen)),
            "depth": reduce(np.add, (one["depth"][kept] for one in chosen)),
            "depth_terms": reduce(np.add, (one["depth_terms"] for one in chosen)),
        }
        return self.whole.from_sums(sums, self.whole.cells_of(folds), places)


@dataclass(frozen=True, eq=False)
class _AmongFolds(Sweep):
    """Another sweep, over the cells of some folds."""

    name = GramSweep.name
    inner: Sweep
    folds: tuple[int, ...]
    n_folds: int

    @property
    def share(self) -> float:
        return len(self.folds) / self.n_folds

    @property
    def n_genes(self) -> int:
        return self.inner.n_genes

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self.inner.shapes()

    def add(self, partial: Partial, view: BlockView) -> None:
        if len((narrowed := view.among(self.folds)).rows):
            self.inner.add(partial, narrowed)


def _depth(sums: Partial, inverse: InverseGram, n_cells: int) -> Floats:
    with_genes = sums["depth"][:, :N_DEPTH_TERMS].T
    return depth_factor(with_genes, sums["depth_terms"], sums["design"], inverse, n_cells)
