"""Letting the data choose how many programmes there are, and how many genes each has."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import get_lapack_funcs

from facet_dask._core.covariance import Covariance, DenseCovariance
from facet_dask._core.decompose import Decomposition, decompose
from facet_dask._core.geometry import Vectors
from facet_dask._core.method import Method
from facet_dask._core.noise import eigenvalue_of_noise
from facet_dask._core.types import Floats, Indices

MAX_CANDIDATES = 50
#: The number of programmes is judged on at most so many genes.
MAX_COUNTED_GENES = 2_000
# On very many cells, any slight departure from independence would count.
_SMALLEST_EIGENVALUE = 1.5
# k cell types have rank k - 1, and a small programme can hide among the eigenvalues of noise.
_SPARE = 3
_FEWEST_GENES, _MOST_GENES = 5, 300
# Shares of the correlation of a programme's five leading genes.
_LEADERS, _CORE, _FAINT, _NONE_OF_ITS_OWN = 5, 0.5, 0.2, 0.05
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
    """How many genes correlate with each programme beyond chance, and not faintly."""
    covariance, frame = solution.covariance, solution.ascent.point.frame
    depth, signed = covariance.depth_factor(), not solution.method.penalty.positive
    variances = covariance.diagonal() - (depth**2).sum(axis=1)
    deviations = np.sqrt(np.where(variances > 0, variances, np.inf))[:, None]

    def at_equal_depth(vectors: Vectors) -> Vectors:
        return Vectors(vectors.coef, vectors.image - depth @ (depth.T @ vectors.coef))

    # A gene's own noise is a part of the programme once the gene is in it, and must not count.
    unit = at_equal_depth(frame)
    unit = unit * (1 / np.maximum(unit.column_norms(), np.sqrt(covariance.noise)))
    unexplained = np.maximum(variances - (unit.image**2).sum(axis=1), 0)[:, None]
    correlations = (unit.image - unexplained * unit.coef) / deviations
    signs = np.sign(frame.image) if signed else 1
    leaders = _leading(signs * correlations)
    by_chance = np.sqrt(2 * np.log(covariance.n_genes) / n_cells)
    counts = (signs * correlations > np.maximum(by_chance, _FAINT * leaders)).sum(axis=0)

    # A programme that runs in some cell types correlates with their markers too. Regressed on the
    # core genes of all programmes together, such a marker has nothing left for it.
    is_core = signs * correlations > _CORE * leaders
    cores = at_equal_depth(Vectors.from_coef(covariance, np.where(is_core, correlations, 0)))
    inverse = np.linalg.pinv(cores.cross(cores), covariance.noise, hermitian=True)
    lengths = np.sqrt(np.where(inverse.diagonal() > 0, inverse.diagonal(), np.inf))
    own = signs * (cores.image @ inverse) / lengths / deviations
    belongs = is_core | (own > _NONE_OF_ITS_OWN * _leading(own))

    # The solver takes genes in this order. Stop where those that belong lead the others by most.
    ranking = np.argsort(-signs * frame.image, axis=0, kind="stable")[:_MOST_GENES]
    lead = np.cumsum(np.where(np.take_along_axis(belongs, ranking, axis=0), 1, -1), axis=0)
    lead[np.arange(len(lead))[:, None] >= counts] = -len(lead)
    return np.maximum(lead.argmax(axis=0) + 1, _FEWEST_GENES)


def _leading(correlations: Floats) -> Floats:
    return np.sort(correlations, axis=0)[-_LEADERS:].mean(axis=0)
