"""Johnstone and Lu's adaptive sparse PCA, given the variances and the reduced covariance."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np
from scipy.special import chdtri

from facet_dask._core.components import Components
from facet_dask._core.covariance import DenseCovariance
from facet_dask._core.geometry import Vectors
from facet_dask._core.start import leading_eigenpairs
from facet_dask._core.types import Floats, Indices
from facet_dask.errors import FacetError, warn

Rule: TypeAlias = Literal["excess", "threshold"]


def above_threshold(variances: Floats, noise: float, n_rows: int, gamma: float) -> Indices:
    """Coordinates with a variance of at least σ²(1 + γ√(log n / n))."""
    threshold = noise * (1 + gamma * np.sqrt(np.log(n_rows) / n_rows))
    return np.flatnonzero((variances >= threshold) & (variances > 0))


def by_excess(variances: Floats, noise: float, n_rows: int, share: float) -> Indices:
    """The fewest top coordinates that hold `share` of the variance beyond what noise explains."""
    order = np.argsort(-variances, kind="stable")
    upper_tails = np.arange(1, len(order) + 1) / (len(order) + 1)
    expected = noise * chdtri(n_rows - 1, upper_tails) / (n_rows - 1)
    excess = np.cumsum(np.maximum(variances[order] - expected, 0))
    count = np.searchsorted(excess, share * excess[-1]) + 1 if excess[-1] > 0 else 0
    return np.sort(order[:count])


def sparse_axes(covariance: DenseCovariance, count: int, noise: float, n_rows: int) -> Components:
    """PCA without the entries that noise of this variance could explain."""
    values, principal = leading_eigenpairs(covariance, count)
    axes = principal.coef
    if len(values) == 0:
        raise FacetError("The data have no variance left. Check the matrix and any covariates.")
    if len(values) < count:
        warn(
            f"The selected coordinates have rank {len(values)}, so there are {len(values)} "
            f"components and not {count}. Ask for fewer."
        )
    # |entry| > τ√(2 log k), with τ = σ√(λ/n) / (λ - σ²), and no division by zero.
    cut = np.sqrt(noise * values / n_rows * 2 * np.log(len(axes)))
    keep = np.abs(axes) * np.maximum(values - noise, 0) > cut
    lost = ~keep.any(axis=0)
    if lost.any():
        warn(
            f"{lost.sum()} components are no stronger than noise, and were not thresholded. "
            "Ask for fewer."
        )
    found = Vectors.from_coef(covariance, np.where(keep | lost, axes, 0))
    return Components.arrange(found, float(covariance.diagonal().sum()))
