"""From the summed triangle of MᵀM to Σ in memory."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from facet_dask._core.covariance import DenseCovariance
from facet_dask._core.types import Floats, Indices
from facet_dask._kernels.compile import kernel

_STRIP = 64
_WORTH_A_THREAD = 1_500_000  # Multiplications.


def _strips(size: int) -> list[slice]:
    """Work on a few rows at a time needs no full-size temporary."""
    return [slice(start, start + _STRIP) for start in range(0, size, _STRIP)]


def packed_triangle(lower: Floats) -> list[Floats]:
    """A copy of a lower triangle in about half the memory, as strips of rows."""
    return [lower[strip, : strip.stop].copy() for strip in _strips(len(lower))]


def sum_of_triangles(triangles: Sequence[list[Floats]], genes: Indices) -> Floats:
    """The lower triangle of the sum of packed ones, for some genes in rising order."""
    total = np.zeros((len(genes), len(genes)))
    for strip, *parts in zip(_strips(genes[-1] + 1), *triangles, strict=False):
        start, stop = np.searchsorted(genes, [strip.start, strip.stop])
        rows = genes[start:stop] - strip.start
        for part in parts:
            total[start:stop, :stop] += part[rows].take(genes[:stop], axis=1)
    return total


def centred(
    lower: Floats, design: Floats, regression: Floats, n_cells: int, dtype: DTypeLike
) -> NDArray[Any]:
    """The lower triangle of Σ, from that of MᵀM, which is overwritten, DᵀM and (DᵀD)⁺DᵀM."""
    out = lower if lower.dtype == dtype else np.empty(lower.shape, dtype)
    for strip in _strips(len(lower)):
        rows = lower[strip, : strip.stop]
        rows -= np.dot(design[:, strip].T, regression[:, : strip.stop])
        np.multiply(rows, 1 / (n_cells - 1), out=out[strip, : strip.stop])
    return out


def from_triangle(lower: NDArray[Any], genes: Indices, threads: int = 1) -> DenseCovariance:
    """The covariance of some genes, from a lower triangle. The upper one is overwritten."""
    for strip in _strips(len(lower)):
        corner = np.tril(lower[strip, strip])
        lower[strip, strip] = corner + np.tril(corner, -1).T
        lower[: strip.start, strip] = lower[strip, : strip.start].T
    matrix = np.empty((len(genes), len(genes)), lower.dtype)
    for strip in _strips(len(genes)):
        matrix[strip] = lower[genes[strip]].take(genes, axis=1)
    return _GramCovariance(matrix, threads)


@dataclass(frozen=True)
class _GramCovariance(DenseCovariance):
    """The solver's vectors are sparse, so a product reads only some rows of Σ."""

    threads: int = 1

    def product(self, vectors: Floats) -> Floats:
        n_nonzero = int(np.count_nonzero(vectors != 0))
        if 4 * n_nonzero > vectors.size:
            return np.vstack([self.matrix[strip] @ vectors for strip in _strips(self.n_genes)])
        weights, out = np.ascontiguousarray(vectors.T), np.zeros(vectors.shape[::-1])
        # Threads take whole vectors, so their number changes no bit.
        n_shares = max(min(n_nonzero * self.n_genes // _WORTH_A_THREAD, self.threads), 1)
        own, *others = zip(*(np.array_split(a, n_shares) for a in (weights, out)), strict=True)
        pending = [self._pool.submit(_combine_rows, self.matrix, *share) for share in others]
        _combine_rows(self.matrix, *own)
        for future in pending:
            future.result()
        return out.T

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """Its threads start on first use, and end when this object goes."""
        return ThreadPoolExecutor(self.threads)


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
