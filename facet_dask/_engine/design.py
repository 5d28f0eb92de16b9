"""The design matrix D whose span is projected out: the mean, batches and covariates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._sources.source import edges_by_rows

_MOST_ROWS, _MOST_ENTRIES = 2**15, 2**20
# A column counts as dependent if the others leave less than this share of its sum of squares.
_DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class Term:
    """Columns of D: one indicator per level of `values`, or, without levels, the numbers.

    Level -1 is a label that the fit never saw. It takes `shares`, the training mean.
    """

    values: NDArray[Any]
    shares: Floats | None = None

    @property
    def width(self) -> int:
        return 1 if self.shares is None else len(self.shares)

    def is_partition(self, cells: Indices | Mask | slice) -> bool:
        """Whether each of these cells has exactly one of its levels."""
        return self.shares is not None and self.values[cells].min(initial=0) >= 0

    def times(self, cells: Indices, coefficients: Floats) -> Floats:
        if self.shares is None:
            return self.values[cells, None] * coefficients
        return np.vstack([coefficients, self.shares @ coefficients])[self.values[cells]]

    def rows(self, cells: Indices) -> sparse.csr_array:
        values = self.values[cells]
        if self.shares is None:
            return sparse.csr_array(values[:, None])
        seen = np.flatnonzero(values >= 0)
        shape = len(cells), self.width
        indicators = sparse.csr_array((np.ones(len(seen)), (seen, values[seen])), shape=shape)
        if len(seen) == len(cells):
            return indicators
        return indicators + sparse.csr_array((values < 0)[:, None]) @ sparse.csr_array(
            self.shares[None]
        )


@dataclass(frozen=True, eq=False)
class Design:
    """A column of ones, unless `center` is off, and then the terms."""

    terms: tuple[Term, ...] = ()
    center: bool = True

    @property
    def width(self) -> int:
        return 1 + sum(term.width for term in self.terms)

    def rows(self, cells: Indices) -> sparse.csr_array:
        count = len(cells)
        ones = np.full(count, float(self.center)), np.zeros(count, int), np.arange(count + 1)
        intercept = sparse.csr_array(ones, shape=(count, 1))
        if not self.terms:
            return intercept
        return sparse.hstack([intercept, *(term.rows(cells) for term in self.terms)], "csr")

    def times(self, cells: Indices, coefficients: Floats) -> Floats:
        """`rows(cells) @ coefficients`, without the long rows of labels that are unseen."""
        total = np.tile(coefficients[0] * self.center, (len(cells), 1))
        for term, start in zip(self.terms, self._starts, strict=False):
            total += term.times(cells, coefficients[start : start + term.width])
        return total

    def regress(self, values: NDArray[Any], cells: Indices) -> Floats:
        """The coefficients of the columns of `values`, over some cells."""
        products = sum(self.rows(part).T @ values[part] for part in self._parts(cells))
        return self.inverse_gram(cells) @ np.asarray(products)

    def transform(
        self, values: NDArray[Any], mixing: Floats | None, shift: Floats | None
    ) -> NDArray[Any]:
        """Overwrite `values` with `values @ mixing + D @ shift`. Either step may be left out."""
        if mixing is None and shift is None:
            return values
        for part in _cut(np.arange(len(values)), _MOST_ROWS):
            rows = values[part[0] : part[-1] + 1]
            mixed = rows if mixing is None else rows @ mixing
            rows[:] = mixed if shift is None else mixed + self.times(part, shift)
        return values

    def inverse_gram(self, cells: Indices) -> InverseGram:
        """(DᵀD)⁺ over some cells."""
        gram = sparse.csr_array((self.width, self.width))
        for rows in map(self.rows, self._parts(cells)):
            gram += rows.T @ rows
        return InverseGram.of(gram, self._widest_factor(cells))

    def inverting_bytes(self, mask: Mask | None) -> int:
        n_others = self.width - len(self._widest_factor(slice(None) if mask is None else mask))
        return 8 * n_others * (4 * self.width + 4 * n_others)

    @property
    def _starts(self) -> Indices:
        return np.cumsum([1, *(term.width for term in self.terms)])

    def _widest_factor(self, cells: Indices | Mask | slice) -> Indices:
        """The columns of the term with most levels. Their block of DᵀD is diagonal."""
        factors = [
            np.arange(start, start + term.width)
            for start, term in zip(self._starts, self.terms, strict=False)
            if term.is_partition(cells)
        ]
        return max(factors, key=len, default=np.arange(0))

    def _parts(self, cells: Indices) -> list[Indices]:
        # The row of a label that the fit never saw has an entry for every level.
        entries = 1 + sum(1 if term.is_partition(cells) else term.width for term in self.terms)
        return _cut(cells, min(_MOST_ROWS, _MOST_ENTRIES // entries))


def _cut(cells: Indices, length: int) -> list[Indices]:
    return np.split(cells, edges_by_rows(len(cells), length)[1:-1])


@dataclass(frozen=True, eq=False)
class InverseGram:
    """(DᵀD)⁺ as something to multiply by, in memory and time that are linear in one factor.

    With the columns of D scaled to length one, that factor's block is the identity, and only its
    Schur complement is decomposed. That gives a generalised inverse, E + UUᵀ, where E picks the
    factor's columns. Projecting out the null space on both sides makes it the pseudo-inverse.
    """

    scale: Floats
    in_factor: Mask
    others: Floats  # U.
    null_space: Floats

    __array_ufunc__ = None  # So that NumPy leaves `array @ self` to this class.

    @classmethod
    def of(cls, gram: sparse.csr_array, factor: Indices) -> InverseGram:
        # Scaled first, so that a small batch is not mistaken for a dependent column.
        scale = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
        in_factor = np.isin(np.arange(len(scale)), factor)
        rest = np.flatnonzero(~in_factor)
        scaled = sparse.diags_array(scale) @ gram[:, rest] @ sparse.diags_array(scale[rest])
        between = scaled[factor]
        values, axes = np.linalg.eigh((scaled[rest] - between.T @ between).toarray())
        vectors = np.empty((len(scale), len(rest)))
        vectors[rest], vectors[factor] = axes, -(between @ axes)
        n_null = np.count_nonzero(values <= _DEPENDENT * max(values[-1], 1))
        others = vectors[:, n_null:] / np.sqrt(values[n_null:])
        return cls(scale, in_factor, others, np.linalg.qr(vectors[:, :n_null])[0])

    def __len__(self) -> int:
        return len(self.scale)

    def __matmul__(self, matrix: NDArray[Any]) -> Floats:
        result = self.scale[:, None] * matrix
        result -= self.null_space @ (self.null_space.T @ result)
        of_others = self.others.T @ result
        result *= self.in_factor[:, None]
        result += self.others @ of_others
        result -= self.null_space @ (self.null_space.T @ result)
        result *= self.scale[:, None]
        return result

    def __rmatmul__(self, matrix: NDArray[Any]) -> Floats:
        return (self @ matrix.T).T
