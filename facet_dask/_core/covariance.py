"""What the solver needs to know of Σ."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from facet_dask._core.types import Floats, Indices


class Covariance(Protocol):
    """A positive semi-definite genes x genes operator."""

    @property
    def n_genes(self) -> int:
        """The number of rows, and of columns."""

    @property
    def noise(self) -> float:
        """Variances below this share of the largest are rounding errors."""

    def diagonal(self) -> Floats:
        """Each gene's variance."""

    def workload(self) -> Floats:
        """How many values of each gene a product visits."""

    def depth_factor(self) -> Floats:
        """U, such that Σ - UUᵀ is the covariance at equal depth. It may have no columns."""

    def product(self, vectors: Floats) -> Floats:
        """Σ times the columns of `vectors`."""

    def restrict(self, genes: Indices) -> Covariance:
        """The covariance of some genes."""

    def materialise(self) -> DenseCovariance:
        """Σ as an array."""


@dataclass(frozen=True)
class DenseCovariance:
    """Σ held in memory, in single precision if it is known no better. Products are double."""

    matrix: NDArray[Any]
    depth: Floats | None = field(default=None, kw_only=True)

    @property
    def n_genes(self) -> int:
        return len(self.matrix)

    @property
    def noise(self) -> float:
        return rounding_noise(self.matrix.dtype)

    def diagonal(self) -> Floats:
        return np.maximum(self.matrix.diagonal(), 0, dtype=np.float64)

    def workload(self) -> Floats:
        return np.full(self.n_genes, float(self.n_genes))

    def depth_factor(self) -> Floats:
        return np.zeros((self.n_genes, 0)) if self.depth is None else self.depth

    def product(self, vectors: Floats) -> Floats:
        return self.matrix @ vectors

    def restrict(self, genes: Indices) -> DenseCovariance:
        return replace(
            self, matrix=self.matrix[np.ix_(genes, genes)], depth=self.depth_factor()[genes]
        )

    def materialise(self) -> DenseCovariance:
        return self


def rounding_noise(dtype: DTypeLike) -> float:
    return 1e-6 if dtype == np.float32 else 1e-13
