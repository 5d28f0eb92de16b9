"""Σ = (MᵀM - MᵀD(DᵀD)⁺DᵀM) / (N - 1), through passes over the blocks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from facet_dask._blocks.products import combine_rows, pad
from facet_dask._blocks.sweeps import GramSweep, ProductSweep
from facet_dask._core.covariance import DenseCovariance, rounding_noise

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import DTypeLike

    from facet_dask._blocks.engine import Engine
    from facet_dask._blocks.expression import Transform
    from facet_dask._core.types import Floats, Indices

_STRIP = 256


class _GramCovariance(DenseCovariance):
    """The solver's vectors are sparse, so a product reads only some rows of Σ."""

    def product(self, vectors: Floats) -> Floats:
        if 4 * np.count_nonzero(vectors != 0) <= vectors.size:
            return combine_rows(self.matrix, vectors)
        strips = np.array_split(self.matrix, -(-self.n_genes // _STRIP))  # Each is widened in turn.
        return np.vstack([strip @ vectors for strip in strips])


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
        grams = self.fold_grams(1)
        if self.design_products is None:
            self._learn(grams.design_products[0], grams.grams[0].diagonal())
        return _centred(
            grams.grams[0],
            grams.design_products[0],
            self.inverse_design,
            self.n_cells,
            self.transform.dtype,
        )

    def fold_grams(self, n_folds: int) -> FoldGrams:
        """MᵀM and DᵀM for each fold, in one pass."""
        densest_first = np.argsort(-self.detected, kind="stable")
        sweep = GramSweep(self.transform.restrict(densest_first), len(self.inverse_design), n_folds)
        sums = self.engine.run(sweep)
        back = np.argsort(densest_first)
        grams = [_mirrored(lower[:, : self.n_genes], back) for lower in sums["gram"]]
        return FoldGrams(self, grams, sums["design"][:, :, back])

    def _learn(self, design_products: Floats, squares: Floats) -> None:
        self.design_products = design_products
        predicted = (design_products * (self.inverse_design @ design_products)).sum(axis=0)
        self.variances = np.maximum(squares - predicted, 0) / (self.n_cells - 1)


@dataclass(frozen=True)
class FoldGrams:
    """Sums by fold, from which the covariance of any set of folds needs no pass."""

    whole: StreamedCovariance
    grams: list[Floats]
    design_products: Floats

    def covariance(self, folds: Sequence[int], genes: Indices) -> DenseCovariance:
        cells, n_rows = self.whole.engine.job.cells, self.whole.engine.job.source.shape[0]
        assert cells.folds is not None
        members = cells.chosen(0, n_rows)
        members = members[np.isin(cells.folds[members], folds)]
        gram = np.zeros((len(genes), len(genes)))
        for fold in folds:
            gram += self.grams[fold][genes].take(genes, axis=1)
        design = self.design_products[list(folds)].sum(axis=0)[:, genes]
        inverse = cells.design.inverse_gram(members)
        return _centred(gram, design, inverse, len(members), self.whole.transform.dtype)


def _mirrored(lower: Floats, order: Indices) -> Floats:
    """The symmetric matrix of a lower triangle, reordered. Strips avoid full-size temporaries."""
    full = np.empty(lower.shape)
    for start in range(0, len(lower), _STRIP):
        strip = slice(start, start + _STRIP)
        corner = np.tril(lower[strip, strip])
        lower[strip, strip] = corner + np.tril(corner, -1).T
        lower[:start, strip] = lower[strip, :start].T
    for start in range(0, len(lower), _STRIP):
        full[start : start + _STRIP] = lower[order[start : start + _STRIP]].take(order, axis=1)
    return full


def _centred(
    gram: Floats, design: Floats, inverse: Floats, n_cells: int, dtype: DTypeLike
) -> DenseCovariance:
    """Project the design out of MᵀM."""
    regression, matrix = inverse @ design, np.empty(gram.shape, dtype)
    for start in range(0, len(gram), _STRIP):
        strip = slice(start, start + _STRIP)
        matrix[strip] = (gram[strip] - design[:, strip].T @ regression) / (n_cells - 1)
    return _GramCovariance(matrix)
