"""Letting the data choose how many programmes there are, and how many genes each has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import get_lapack_funcs

from facet_dask._core.covariance import Covariance, DenseCovariance
from facet_dask._core.decompose import Decomposition, decompose
from facet_dask._core.method import Method
from facet_dask._core.noise import eigenvalue_of_noise
from facet_dask._core.types import Indices

MAX_CANDIDATES = 50
#: The number of programmes is judged on at most so many genes.
MAX_COUNTED_GENES = 2_000
# On very many cells, any slight departure from independence would count.
_SMALLEST_EIGENVALUE = 1.5
# k cell types have rank k - 1, and a small programme can hide among the eigenvalues of noise.
_SPARE = 3
_FEWEST_GENES, _MOST_GENES = 5, 300
_LEADERS, _SHARE_OF_LEADERS = 5, 0.2
# The first solution only sets the sizes.
_ROUGH_TOLERANCE = 1e-4


def count_candidates(covariance: DenseCovariance, n_cells: int) -> int:
    """How many programmes to try: the correlation matrix's eigenvalues above noise, and spares."""
    level = max(eigenvalue_of_noise(n_cells, covariance.n_genes), _SMALLEST_EIGENVALUE)
    shifted = covariance.matrix.copy()
    np.fill_diagonal(shifted, (1 - level) * covariance.diagonal())
    # LDLᵀ keeps the signs of the eigenvalues, and takes a tenth of the time that finding them does.
    factorise, workspace = get_lapack_funcs(("sytrf", "sytrf_lwork"), (shifted,))
    factors, pivots, _ = factorise(shifted.T, lwork=int(workspace(len(shifted))[0]), overwrite_a=1)
    is_single = pivots > 0  # The other pivots are pairs, with one eigenvalue of each sign.
    count = np.count_nonzero(factors.diagonal()[is_single] > 0) + np.count_nonzero(~is_single) // 2
    return min(int(count) + _SPARE, MAX_CANDIDATES, max(n_cells - 1, 1), covariance.n_genes)


def find_programmes(covariance: Covariance, method: Method, n_cells: int) -> Decomposition:
    """Solve, and if the data choose the sizes, solve again from there with those sizes."""
    if not method.chooses_sizes:
        return decompose(covariance, method)
    rough = replace(method, tol=max(method.tol, _ROUGH_TOLERANCE), refit=False)
    first = decompose(covariance, rough)
    frame, sizes = first.ascent.point.frame, _sizes(first, n_cells)
    # Data of low rank give fewer components than were asked for.
    sizes = np.pad(sizes, (0, method.n_comps - len(sizes)), "edge")
    return decompose(first.covariance, replace(method, genes_per_comp=sizes), frame.coef)


def _sizes(solution: Decomposition, n_cells: int) -> Indices:
    """The genes that correlate with each programme beyond chance, and not faintly.

    Two things would otherwise make any gene correlate a little: the depth of the cells, and the
    gene's own noise, which is a part of the programme once the gene is in it.
    """
    covariance, frame = solution.covariance, solution.ascent.point.frame
    depth = covariance.depth_factor()
    image = frame.image - depth @ (depth.T @ frame.coef)
    lengths = np.sqrt(np.maximum((image * frame.coef).sum(axis=0), covariance.noise))
    image, coef = image / lengths, frame.coef / lengths
    variances = covariance.diagonal() - (depth**2).sum(axis=1)
    unexplained = np.maximum(variances - (image**2).sum(axis=1), 0)
    deviations = np.sqrt(np.where(variances > 0, variances, np.inf))
    correlations = (image - unexplained[:, None] * coef) / deviations[:, None]
    if not solution.method.penalty.positive:
        correlations = np.abs(correlations)
    leaders = np.sort(correlations, axis=0)[-_LEADERS:].mean(axis=0)
    by_chance = np.sqrt(2 * np.log(covariance.n_genes) / n_cells)
    sizes = (correlations > np.maximum(by_chance, _SHARE_OF_LEADERS * leaders)).sum(axis=0)
    return np.clip(sizes, _FEWEST_GENES, _MOST_GENES)
