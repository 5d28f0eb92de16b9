"""Σ = (MᵀM - MᵀD(DᵀD)⁺DᵀM) / (N - 1), through passes over the blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from facet_dask._core.covariance import DenseCovariance, rounding_noise
from facet_dask._core.types import Floats, Indices
from facet_dask._engine.engine import Engine
from facet_dask._kernels.expression import Transform
from facet_dask._kernels.gram import centred, from_triangle
from facet_dask._kernels.products import pad
from facet_dask._pipeline.sweeps import GramSweep, ProductSweep


@dataclass
class StreamedCovariance:
    """The covariance of the prepared genes. Each product, and materialising, is one pass.

    The first pass also gathers DᵀM and the diagonal, which later ones reuse.
    """

    engine: Engine
    transform: Transform
    detected: Floats
    n_cells: int
    inverse_design: Floats
    design_products: Floats | None = None
    variances: Floats | None = None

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

    def regression(self) -> Floats:
        """(DᵀD)⁺DᵀM: what the design predicts of each gene."""
        self.diagonal()
        assert self.design_products is not None
        return self.inverse_design @ self.design_products

    def product(self, vectors: Floats) -> Floats:
        n_terms = len(self.inverse_design) if self.design_products is None else 0
        sums = self.engine.run(ProductSweep(self.transform, pad(vectors), n_terms))
        if self.design_products is None:
            self._learn(sums["design"], sums["squares"])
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
        )

    def materialise(self) -> DenseCovariance:
        sums = self.fold_grams(1)
        (lower,), (design,) = sums.lower, sums.design_products
        if self.design_products is None:
            self._learn(design[:, sums.places], lower.diagonal()[sums.places])
        lower = centred(lower, design, self.inverse_design, self.n_cells, self.transform.dtype)
        return from_triangle(lower, sums.places, self.engine.driver_threads)

    def fold_grams(self, n_folds: int) -> FoldGrams:
        """MᵀM and DᵀM for each fold, in one pass."""
        densest_first = np.argsort(-self.detected, kind="stable")
        sweep = GramSweep(self.transform.restrict(densest_first), len(self.inverse_design), n_folds)
        sums = self.engine.run(sweep)
        lower = sums["gram"][:, :, : self.n_genes]
        return FoldGrams(self, lower, sums["design"], np.argsort(densest_first))

    def _learn(self, design_products: Floats, squares: Floats) -> None:
        self.design_products = design_products
        predicted = (design_products * (self.inverse_design @ design_products)).sum(axis=0)
        self.variances = np.maximum(squares - predicted, 0) / (self.n_cells - 1)


@dataclass(frozen=True)
class FoldGrams:
    """Sums by fold, from which the covariance of any set of folds needs no pass."""

    whole: StreamedCovariance
    lower: Floats  # The lower triangles of MᵀM.
    design_products: Floats
    places: Indices  # Where each gene is in these sums.

    def covariance(self, folds: Sequence[int], genes: Indices) -> DenseCovariance:
        cells, n_rows = self.whole.engine.job.cells, self.whole.engine.job.source.shape[0]
        assert cells.folds is not None
        members = cells.chosen(0, n_rows)
        members = members[np.isin(cells.folds[members], folds)]
        lower = np.zeros(self.lower.shape[1:])
        for fold in folds:
            lower += self.lower[fold]
        design = self.design_products[list(folds)].sum(axis=0)
        inverse = cells.design.inverse_gram(members)
        lower = centred(lower, design, inverse, len(members), self.whole.transform.dtype)
        return from_triangle(lower, self.places[genes])
