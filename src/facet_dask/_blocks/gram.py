"""From the summed triangle of MᵀM to Σ in memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from facet_dask._blocks.compile import kernel
from facet_dask._core.covariance import DenseCovariance

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from facet_dask._core.types import Floats, Indices

_STRIP = 64


def _strips(size: int) -> list[slice]:
    """Work on a few rows at a time needs no full-size temporary."""
    return [slice(start, start + _STRIP) for start in range(0, size, _STRIP)]


def centre(lower: Floats, design: Floats, inverse: Floats, n_cells: int) -> None:
    """Turn the lower triangle of MᵀM into that of Σ, in place."""
    regression = inverse @ design
    for strip in _strips(len(lower)):
        rows = lower[strip, : strip.stop]
        rows -= np.dot(design[:, strip].T, regression[:, : strip.stop])
        rows *= 1 / (n_cells - 1)


def from_triangle(lower: NDArray[Any], genes: Indices) -> DenseCovariance:
    """The covariance of some genes, from a lower triangle. The upper one is overwritten."""
    for strip in _strips(len(lower)):
        corner = np.tril(lower[strip, strip])
        lower[strip, strip] = corner + np.tril(corner, -1).T
        lower[: strip.start, strip] = lower[strip, : strip.start].T
    matrix = np.empty((len(genes), len(genes)), lower.dtype)
    for strip in _strips(len(genes)):
        matrix[strip] = lower[genes[strip]].take(genes, axis=1)
    return _GramCovariance(matrix)


class _GramCovariance(DenseCovariance):
    """The solver's vectors are sparse, so a product reads only some rows of Σ."""

    def product(self, vectors: Floats) -> Floats:
        if 4 * np.count_nonzero(vectors != 0) <= vectors.size:
            out = np.zeros(vectors.shape[::-1])
            _combine_rows(self.matrix, np.ascontiguousarray(vectors.T), out)
            return out.T
        return np.vstack([self.matrix[strip] @ vectors for strip in _strips(self.n_genes)])


@kernel
def _combine_rows(matrix: NDArray[Any], weights: Floats, out: Floats) -> None:
    """Add `weights @ matrix`, four rows at a time. Zero weights fill the last four."""
    rows, factors = np.zeros(len(matrix) + 4, np.intp), np.empty(len(matrix) + 4)
    for vector in range(len(out)):
        total, count = out[vector], 0
        for row in range(len(matrix)):
            rows[count], factors[count] = row, weights[vector, row]
            count += weights[vector, row] != 0
        factors[count : count + 4] = 0
        for k in range(0, count, 4):
            a, b, c, d = (
                matrix[rows[k]],
                matrix[rows[k + 1]],
                matrix[rows[k + 2]],
                matrix[rows[k + 3]],
            )
            p, q, r, s = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
            for column in range(len(total)):
                total[column] += p * a[column] + q * b[column] + r * c[column] + s * d[column]
