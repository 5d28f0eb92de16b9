"""The Stiefel manifold in cell space, handled without ever forming a cell-sized array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from facet_dask._core.covariance import Covariance
from facet_dask._core.types import Floats, Indices
from facet_dask.errors import FacetError

# Unit vectors whose Gram matrix has a smaller eigenvalue count as dependent.
_DEPENDENT = 1e-10


@dataclass(frozen=True, eq=False)
class Vectors:
    """The columns of X = AW, carried as W (`coef`) and ΣW = AᵀX (`image`).

    Both are stored by column: most work runs down a column, and rows are too short to vectorise.
    """

    coef: Floats
    image: Floats

    def __post_init__(self) -> None:
        object.__setattr__(self, "coef", np.asfortranarray(self.coef))
        object.__setattr__(self, "image", np.asfortranarray(self.image))

    @classmethod
    def from_coef(cls, covariance: Covariance, coef: Floats) -> Vectors:
        return cls(coef, covariance.product(coef))

    @classmethod
    def join(cls, parts: Sequence[Vectors]) -> Vectors:
        return cls(np.hstack([p.coef for p in parts]), np.hstack([p.image for p in parts]))

    def __len__(self) -> int:
        return self.coef.shape[1]

    def __getitem__(self, columns: Indices | slice) -> Vectors:
        return Vectors(self.coef[:, columns].copy("F"), self.image[:, columns].copy("F"))

    def __add__(self, other: Vectors) -> Vectors:
        return Vectors(self.coef + other.coef, self.image + other.image)

    def __sub__(self, other: Vectors) -> Vectors:
        return Vectors(self.coef - other.coef, self.image - other.image)

    def __mul__(self, factor: float | Floats) -> Vectors:
        return Vectors(self.coef * factor, self.image * factor)

    def __matmul__(self, mixing: Floats) -> Vectors:
        return Vectors((mixing.T @ self.coef.T).T, (mixing.T @ self.image.T).T)

    def combine(self, mixing: Floats, *, plus: Vectors) -> Vectors:
        """`self @ mixing + plus`, without a temporary."""
        total = self @ mixing
        np.add(total.coef, plus.coef, out=total.coef)
        np.add(total.image, plus.image, out=total.image)
        return total

    def column(self, number: int) -> Vectors:
        """A view, where indexing copies."""
        return Vectors(self.coef[:, number, None], self.image[:, number, None])

    def reshape(self, n_columns: int) -> Vectors:
        """A view with the columns laid end to end, and cut anew."""
        return Vectors(*(part.T.reshape(n_columns, -1).T for part in (self.coef, self.image)))

    def cross(self, other: Vectors) -> Floats:
        """XᵀY."""
        return self.coef.T @ other.image

    def inner(self, other: Vectors) -> float:
        """tr(XᵀY)."""
        return float(np.vdot(self.coef.T, other.image.T))

    def norm(self) -> float:
        return float(np.sqrt(max(self.inner(self), 0)))

    def column_norms(self) -> Floats:
        return np.sqrt(np.maximum(np.einsum("gj,gj->j", self.coef, self.image), 0))


def symmetric(matrix: Floats) -> Floats:
    return (matrix + matrix.T) / 2


def unit_columns(matrix: Floats) -> Floats:
    """Scale columns to unit norm. Zero columns stay zero."""
    norms = np.linalg.norm(matrix, axis=0)
    return matrix / np.where(norms > 0, norms, 1)


def tangent(frame: Vectors, vectors: Vectors) -> Vectors:
    """Project onto the tangent space at an orthonormal frame."""
    return frame.combine(-symmetric(frame.cross(vectors)), plus=vectors)


def retract(vectors: Vectors) -> Vectors:
    """The nearest orthonormal frame to a frame plus a tangent step, which has full rank."""
    values, axes = np.linalg.eigh(symmetric(vectors.cross(vectors)))
    return vectors @ ((axes / np.sqrt(values)) @ axes.T)


def orthonormal_basis(
    vectors: Vectors, *, outside: Vectors | None = None, dependent: float = _DEPENDENT
) -> Vectors:
    """A basis of the span, less that of the orthonormal `outside`, without dependent directions."""
    norms = vectors.column_norms()
    basis = vectors * (1 / np.where(norms > 0, norms, np.inf))
    for _ in range(2):  # The second round removes the rounding errors of the first.
        if outside is not None:
            basis = basis - outside @ outside.cross(basis)
        values, axes = np.linalg.eigh(symmetric(basis.cross(basis)))
        keep = values > dependent
        basis = basis @ (axes[:, keep] / np.sqrt(values[keep]))
    return basis


def polar(direction: Vectors, previous: Vectors, *, complete: bool = True) -> Vectors:
    """The orthonormal frame most aligned with `direction`.

    Where `direction` is singular, as with an empty component, the frame stays as near to
    `previous` as orthogonality allows. With `complete=False` that is an error.
    """
    basis = orthonormal_basis(direction)
    rank = len(basis)
    if rank == 0:
        raise FacetError("The ascent direction is zero: no gene is active. Lower `gamma`.")
    left, _, right = np.linalg.svd(basis.cross(direction))
    frame = basis @ (left @ right[:rank])
    if rank == len(direction):
        return frame
    if not complete:
        raise FacetError(
            f"The ascent direction has rank {rank} for {len(direction)} components. Lower `gamma` "
            "or the number of components, or allow completion with `singular='complete'`."
        )
    free = right[rank:].T
    spare = orthonormal_basis(previous, outside=basis)
    left, _, right = np.linalg.svd(spare.cross(previous @ free), full_matrices=False)
    return frame + spare @ (left @ right @ free.T)
