"""The design matrix D whose span is projected out: the mean, batches and covariates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Floats, Indices
from facet_dask._sources.source import edges_by_rows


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

    def regress(self, values: NDArray[Any], cells: Indices) -> Floats:
        """The coefficients of the columns of `values`, over some cells."""
        products = sum(self.rows(part).T @ values[part] for part in _parts(cells))
        return self.inverse_gram(cells) @ products

    def transform(
        self, values: NDArray[Any], mixing: Floats | None, shift: Floats | None
    ) -> NDArray[Any]:
        """Overwrite `values` with `values @ mixing + D @ shift`. Either step may be left out."""
        for part in (
            _parts(np.arange(len(values))) if mixing is not None or shift is not None else ()
        ):
            rows = values[part[0] : part[-1] + 1]
            mixed = rows if mixing is None else rows @ mixing
            rows[:] = mixed if shift is None else mixed + self.rows(part) @ shift
        return values

    def inverse_gram(self, cells: Indices) -> Floats:
        """(DᵀD)⁺ over some cells."""
        gram = np.zeros((self.width, self.width))
        for part in _parts(cells):
            rows = self.rows(part)
            gram += (rows.T @ rows).toarray()
        # Scaled first, so that a small batch is not mistaken for a dependent column.
        scale = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
        both = np.outer(scale, scale)
        return np.linalg.pinv(gram * both, rcond=1e-10, hermitian=True) * both


def _parts(cells: Indices) -> list[Indices]:
    return np.split(cells, edges_by_rows(len(cells), 2**15)[1:-1])
