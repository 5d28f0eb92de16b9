"""Each cell's depth, gathered in passing, so that what depth explains can be set aside."""

from __future__ import annotations

import numpy as np

from facet_dask._core.types import Floats, Indices
from facet_dask._engine.design import InverseGram
from facet_dask._kernels.block import Block

N_DEPTH_TERMS = 2


def depth_terms(counts: Block, rows: Indices) -> Floats:
    """The logarithm of the number of genes that each cell has, and its square.

    Unlike a cell's total, that number is the same before and after normalising.
    """
    ends = counts.offsets
    if len(rows) and counts.values[ends[rows[0]] : ends[rows[-1] + 1]].min(initial=1) <= 0:
        ends = np.searchsorted(np.flatnonzero(counts.values > 0), ends)
    depth = np.log(np.maximum(np.diff(ends)[rows], 1) / 1_000)
    return np.column_stack([depth, depth**2])


def depth_factor(
    with_genes: Floats,
    with_terms: Floats,
    design_products: Floats,
    inverse: InverseGram,
    n_cells: int,
) -> Floats:
    """U, such that Σ - UUᵀ is the covariance of the genes at equal depth.

    For depth terms H and the design D, the arguments are HᵀM, [D H]ᵀH, DᵀM and (DᵀD)⁺.
    """
    with_design, own = np.split(with_terms, [len(inverse)])
    predicted = with_design.T @ inverse
    values, axes = np.linalg.eigh(own - predicted @ with_design)
    varies = values > 1e-10 * own.trace()
    whitening = axes[:, varies] / np.sqrt(values[varies] * (n_cells - 1))
    return (with_genes - predicted @ design_products).T @ whitening
