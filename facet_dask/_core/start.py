"""Principal components, and the frames that the ascent starts from."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.linalg import eigh, get_blas_funcs
from scipy.sparse.linalg import LinearOperator, eigsh

from facet_dask._core.covariance import Covariance, DenseCovariance
from facet_dask._core.geometry import Vectors, orthonormal_basis, symmetric
from facet_dask._core.types import Floats

KRYLOV_PASSES = 4


def leading_eigenpairs(covariance: DenseCovariance, count: int) -> tuple[Floats, Vectors]:
    """The largest eigenvalues, falling, with their eigenvectors. Rounding errors are left out."""
    matrix, size = covariance.matrix, covariance.n_genes
    count = min(count, size)
    if size > max(400, 10 * count) and matrix.diagonal().any():
        # Lanczos is bound by memory, and `symv` reads half of the matrix, in its own precision.
        symv = get_blas_funcs("symv", (matrix,))
        operator = LinearOperator(matrix.shape, lambda v: symv(1, matrix.T, v), dtype=np.float64)
        start, tol = np.cos(np.arange(size)), max(covariance.noise, 1e-10)
        found = eigsh(operator, count, which="LA", v0=start, tol=tol)[1]
        span = Vectors.from_coef(covariance, np.linalg.qr(found)[0])
        values, turn = np.linalg.eigh(symmetric(span.cross(span)))
        axes = span @ turn
    else:
        values, found = eigh(matrix.astype(np.float64), subset_by_index=(size - count, size - 1))
        axes = Vectors.from_coef(covariance, found)
    real = np.flatnonzero(values > max(covariance.noise * values[-1], 0))[::-1]
    return values[real], axes[real]


def principal_frame(
    covariance: Covariance, count: int, *, spare: bool, rng: np.random.Generator
) -> Vectors:
    """Unit-variance principal components: `count`, twice that with `spare`, or as many as exist."""
    wanted = 2 * count if spare else count
    if not isinstance(covariance, DenseCovariance):
        return _krylov_frame(covariance, 2 * count, rng)[:wanted]
    values, axes = leading_eigenpairs(covariance, wanted)
    return axes * (1 / np.sqrt(values))


def _krylov_frame(covariance: Covariance, width: int, rng: np.random.Generator) -> Vectors:
    """Approximate principal components from a few products, by Rayleigh-Ritz."""
    blocks: list[Vectors] = []
    coef = rng.standard_normal((covariance.n_genes, min(width, covariance.n_genes)))
    for _ in range(KRYLOV_PASSES):
        block = Vectors.from_coef(covariance, coef)
        for earlier in blocks:
            block = orthonormal_basis(block, outside=earlier)
        block = orthonormal_basis(block)
        if len(block) == 0:
            break
        blocks.append(block)
        # Only the part that is new in gene space is worth a product.
        coef = block.image
        for earlier in blocks:
            coef = coef - earlier.coef @ (earlier.image.T @ coef)
        new = np.linalg.norm(coef, axis=0) > 1e-8 * np.linalg.norm(block.image, axis=0)
        coef = coef[:, new]
        if not new.any():
            break
    if not blocks:
        return block
    overlap = np.block([[a.image.T @ b.image for b in blocks] for a in blocks])
    values, axes = np.linalg.eigh(symmetric(overlap))
    axes = axes[:, values > covariance.noise * values[-1]][:, ::-1][:, :width]
    mixings = np.split(axes, np.cumsum([len(block) for block in blocks])[:-1])
    frame = blocks.pop() @ mixings.pop()
    while blocks:
        frame = frame + blocks.pop() @ mixings.pop()
    return frame


def varimax(loadings: Floats, *, tol: float = 1e-7, max_iter: int = 500) -> Floats:
    """The rotation that concentrates each column on few rows, without Kaiser normalisation."""
    rotation, criterion = np.eye(loadings.shape[1]), 0.0
    overlap = loadings.T @ loadings
    for _ in range(max_iter):
        rotated = loadings @ rotation
        cubes = rotated * rotated
        mean_squares = cubes.mean(axis=0)
        cubes *= rotated
        left, values, right = np.linalg.svd(loadings.T @ cubes - overlap @ rotation * mean_squares)
        if values.sum() <= criterion * (1 + tol):
            break
        rotation, criterion = left @ right, values.sum()
    return rotation


def starts(
    principal: Vectors, count: int, n_init: int, rng: np.random.Generator
) -> Iterator[Vectors]:
    """The rotated principal components, then random frames that favour the leading ones."""
    leading = principal[:count]
    frame = _skewed_right(leading @ varimax(leading.image))
    yield frame[np.argsort(-np.linalg.norm(frame.image, axis=0), kind="stable")]
    deviations = np.linalg.norm(principal.image, axis=0)[:, None]
    for _ in range(n_init - 1):
        mixing = deviations * rng.standard_normal((len(principal), count))
        span = np.linalg.qr(mixing)[0]
        turn = np.linalg.qr(rng.standard_normal((count, count)))[0]
        yield _skewed_right(principal @ (span @ turn))


def _skewed_right(frame: Vectors) -> Vectors:
    """Turn each column so that its heavy tail, which is the programme, is positive."""
    return frame * np.where((frame.image**2 * frame.image).sum(axis=0) < 0, -1.0, 1.0)
