"""Every gene's mean and variance, under two expressions of the same values at once."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import uint64
from numpy.typing import NDArray

from facet_dask._core.types import Floats, Indices
from facet_dask._kernels import simd
from facet_dask._kernels.block import Block
from facet_dask._kernels.compile import kernel
from facet_dask._kernels.expression import Expression, Settings, express, total_of
from facet_dask._kernels.products import aligned_zeros

# If a gene's squared deviations are below this share of its squares, too many digits are lost.
_CANCELS = 1e-4
_FOUR = simd.lanes(4)


def add_moments(
    block: Block, rows: Indices, expressions: tuple[Expression, ...], n_before: float, out: Floats
) -> None:
    """Merge some rows into `out`: for one or two expressions, three numbers for each gene.

    They are the cells that have the gene, its mean, and its sum of squared deviations.
    """
    n_genes, n_cells = out.shape[2], len(rows)
    sums, detected = aligned_zeros((n_genes, 2, 2)), np.zeros(n_genes, np.int32)
    pair = expressions[0].settings, expressions[-1].settings
    is_whole = block.values.dtype.kind != "f"
    _add_powers(*block, rows, *pair, is_whole, sums.reshape(-1), detected)
    for number, moments in enumerate(out):
        (mean, squares), is_rough = np.empty((2, n_genes)), np.empty(n_genes, bool)
        if _centre(sums[:, number], n_cells, mean, squares, is_rough):
            _centre_again(*block, rows, pair[number], is_rough, mean, squares)
        _merge(detected, mean, squares, n_cells, n_before, moments)


@kernel
def _add_powers(
    offsets: NDArray[np.int64],
    indices: NDArray[Any],
    values: NDArray[Any],
    rows: Indices,
    first: Settings,
    second: Settings,
    is_whole: bool,
    sums: Floats,
    detected: NDArray[np.int32],
) -> None:
    """Add both values of each entry, and their squares, to its gene's four sums."""
    room = np.diff(offsets).max()
    x, y, ramp = np.empty(room), np.empty(room), np.arange(room)
    for row in rows:
        span = slice(offsets[row], offsets[row + 1])
        genes, counts = indices[span], values[span]
        largest, total = _largest(counts) if is_whole else len(counts), total_of(counts)
        if largest < len(counts):  # Counts repeat, so each is expressed once and then looked up.
            express(ramp[: largest + 1], total, first, x)
            express(ramp[: largest + 1], total, second, y)
            _add_cell(genes, counts, counts, x, y, sums, detected)
        else:
            express(counts, total, first, x)
            express(counts, total, second, y)
            _add_cell(genes, counts, ramp, x, y, sums, detected)


@numba.njit
def _largest(counts: NDArray[Any]) -> int:
    largest = np.int32(0)
    for k in range(len(counts)):
        largest = max(largest, np.int32(counts[k]))
    return int(largest)


@kernel
def _add_cell(
    genes: NDArray[Any],
    counts: NDArray[Any],
    places: NDArray[Any],
    x: Floats,
    y: Floats,
    sums: Floats,
    detected: NDArray[np.int32],
) -> None:
    a, b = simd.load(simd.UNITS, 0, _FOUR), simd.load(simd.UNITS, 4, _FOUR)
    c, d = simd.load(simd.UNITS, 8, _FOUR), simd.load(simd.UNITS, 12, _FOUR)
    for k in range(len(genes)):
        gene, count, u, v = genes[k], counts[k], x[uint64(places[k])], y[uint64(places[k])]
        powers = simd.add_scaled(simd.zeros(x, _FOUR), u, simd.add_scaled(a, u, b))
        powers = simd.add_scaled(powers, v, simd.add_scaled(c, v, d))  # u, u², v, v².
        simd.accumulate(sums, 4 * gene, powers)
        detected[gene] += count != 0


@kernel
def _centre(
    sums: Floats, n_cells: int, mean: Floats, squares: Floats, is_rough: NDArray[np.bool_]
) -> bool:
    """From sums and sums of squares. It marks the genes for which that is not exact enough."""
    for gene in range(len(sums)):
        mean[gene] = sums[gene, 0] / n_cells
        squares[gene] = sums[gene, 1] - sums[gene, 0] * mean[gene] if n_cells > 1 else 0
        is_rough[gene] = squares[gene] < _CANCELS * sums[gene, 1]
    return n_cells > 1 and bool(is_rough.any())


@kernel
def _centre_again(
    offsets: NDArray[np.int64],
    indices: NDArray[Any],
    values: NDArray[Any],
    rows: Indices,
    how: Settings,
    is_rough: NDArray[np.bool_],
    mean: Floats,
    squares: Floats,
) -> None:
    """Sum the marked genes about their means, which loses nothing however far from zero."""
    expressed, genes = np.zeros(len(mean)), np.flatnonzero(is_rough)
    dense, drift = np.zeros(len(mean)), np.zeros(len(mean))
    squares[genes] = 0
    for row in rows:
        span = slice(offsets[row], offsets[row + 1])
        express(values[span], total_of(values[span]), how, expressed)
        for k, gene in enumerate(indices[span]):
            dense[gene] = expressed[k]
        for gene in genes:
            change, dense[gene] = dense[gene] - mean[gene], 0
            drift[gene] += change
            squares[gene] += change * change
    for gene in genes:
        mean[gene] += drift[gene] / len(rows)
        squares[gene] = max(squares[gene] - drift[gene] ** 2 / len(rows), 0)


@kernel
def _merge(
    detected: NDArray[np.int32],
    mean: Floats,
    squares: Floats,
    n_cells: int,
    n_before: float,
    moments: Floats,
) -> None:
    share = n_cells / (n_before + n_cells)
    for gene in range(len(mean)):
        gap = mean[gene] - moments[1, gene]
        moments[0, gene] += detected[gene]
        moments[1, gene] += gap * share
        moments[2, gene] += squares[gene] + gap * gap * (n_before * share)
