"""Matrix products on a prepared block M. Sums over blocks are in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import uint64
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Floats, Indices
from facet_dask._kernels import simd
from facet_dask._kernels.block import Block
from facet_dask._kernels.compile import kernel

_CACHE_LINE = 64
_GRAM_TILE_BYTES = 256
_VALUES_PER_PANEL_COLUMN = 32
_BLAS_DENSITY = 0.8
_MAX_LINES = 5


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
    """Zeros that start on a cache line: a vector that straddles two costs twice as much."""
    size, itemsize = int(np.prod(shape)), np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE // itemsize
    return buffer[start : start + size].reshape(shape)


def _lanes(n_vectors: int, dtype: Any) -> int:
    """The vector length, in whole cache lines, that covers the columns in the fewest rounds."""
    line = _CACHE_LINE // np.dtype(dtype).itemsize
    rounds = -(-n_vectors // (_MAX_LINES * line))
    return -(-n_vectors // (rounds * line)) * line


def _lanes_of(padded: NDArray[Any]) -> tuple[int, ...]:
    return simd.lanes(_lanes(padded.shape[1], padded.dtype))


def padded_width(n_vectors: int, dtype: Any = np.float64) -> int:
    """The number of columns that `multiply` and `add_transposed` work on."""
    lanes = _lanes(n_vectors, dtype)
    return -(-n_vectors // lanes) * lanes


def pad(vectors: Floats, dtype: Any = np.float64) -> NDArray[Any]:
    padded = aligned_zeros((len(vectors), padded_width(vectors.shape[1], dtype)), dtype)
    padded[:, : vectors.shape[1]] = vectors
    return padded


def multiply(block: Block, vectors: Floats) -> Floats:
    """M times padded vectors."""
    width = vectors.shape[1]
    out = aligned_zeros((block.n_rows, width))
    _gather(*block, vectors.reshape(-1), width, _lanes_of(vectors), out.reshape(-1))
    return out


def add_transposed(block: Block, vectors: Floats, out: Floats) -> None:
    """Add Mᵀ times padded vectors to `out`."""
    width = vectors.shape[1]
    _scatter(*block, vectors.reshape(-1), width, _lanes_of(vectors), out.reshape(-1))


def transposed_product(block: Block, vectors: Floats, n_columns: int) -> NDArray[Any]:
    """Mᵀ times vectors, in the block's precision. Single precision halves the memory visited."""
    padded = pad(vectors, block.values.dtype)
    out = aligned_zeros((n_columns, padded.shape[1]), padded.dtype)
    add_transposed(block, padded, out)
    return out[:, : vectors.shape[1]]


def add_design_products(block: Block, design: sparse.csr_array, out: Floats) -> None:
    """Add DᵀM to `out`."""
    _design_products(
        *block, design.indptr.astype(np.intp), design.indices.astype(np.intp), design.data, out
    )


def gram_shape(n_columns: int) -> tuple[int, int]:
    """The shape of `add_gram`'s buffer, whose rows are padded to whole tiles."""
    tile = _GRAM_TILE_BYTES // 4
    return n_columns, -(-n_columns // tile) * tile


def add_gram(block: Block, out: Floats) -> None:
    """Add the lower triangle of MᵀM to `out`. It is fastest with the densest columns first."""
    n_columns = len(out)
    density = max(len(block.values), 1) / max(block.n_rows * n_columns, 1)
    if density > _BLAS_DENSITY:
        dense = block.to_scipy(n_columns).toarray()
        out[:, :n_columns] += dense.T @ dense
        return
    width = _GRAM_TILE_BYTES // block.values.itemsize
    # A short panel keeps the tile in cache, and a long one visits `out` less often.
    panel = int(np.clip(_VALUES_PER_PANEL_COLUMN / density, 120, 2048))
    tile = aligned_zeros((min(panel, block.n_rows) * width,), block.values.dtype)
    _gram(*block, panel, tile, simd.lanes(width), n_columns, out.shape[1], out.reshape(-1))


@kernel
def _gather(
    offsets: NDArray[np.int64],
    columns: NDArray[Any],
    values: NDArray[Any],
    vectors: Floats,
    width: int,
    lanes: tuple[int, ...],
    out: Floats,
) -> None:
    for first in range(0, width, len(lanes)):
        for row in range(len(offsets) - 1):
            # Two sums take turns, so that neither waits for its last addition.
            total = other = simd.zeros(vectors, lanes)
            for k in range(uint64(offsets[row]), uint64(offsets[row + 1])):
                vector = simd.load(vectors, columns[k] * width + first, lanes)
                total, other = other, simd.add_scaled(total, values[k], vector)
            simd.accumulate(out, row * width + first, total)
            simd.accumulate(out, row * width + first, other)


@kernel
def _scatter(
    offsets: NDArray[np.int64],
    columns: NDArray[Any],
    values: NDArray[Any],
    vectors: Floats,
    width: int,
    lanes: tuple[int, ...],
    out: Floats,
) -> None:
    zero = simd.zeros(vectors, lanes)
    for first in range(0, width, len(lanes)):
        for row in range(len(offsets) - 1):
            vector = simd.load(vectors, row * width + first, lanes)
            for k in range(uint64(offsets[row]), uint64(offsets[row + 1])):
                scaled = simd.add_scaled(zero, values[k], vector)
                simd.accumulate(out, columns[k] * width + first, scaled)


@kernel
def _design_products(
    offsets: NDArray[np.int64],
    columns: NDArray[Any],
    values: NDArray[Any],
    design_offsets: NDArray[np.intp],
    terms: NDArray[np.intp],
    weights: Floats,
    out: Floats,
) -> None:
    for row in range(len(offsets) - 1):
        for entry in range(design_offsets[row], design_offsets[row + 1]):
            sums, weight = out[terms[entry]], weights[entry]
            for k in range(uint64(offsets[row]), uint64(offsets[row + 1])):
                sums[columns[k]] += weight * values[k]


@kernel
def add_squares(columns: NDArray[Any], values: NDArray[Any], out: Floats) -> None:
    """Add the diagonal of MᵀM to `out`."""
    for k in range(len(values)):
        out[columns[k]] += np.float64(values[k]) ** 2


@kernel
def add_powers(columns: NDArray[Any], values: NDArray[Any], out: Floats) -> None:
    """Add each column's number of non-zeros, and its values to the powers 1 to 3, to `out`."""
    sums, four = out.reshape(-1), (0, 0, 0, 0)
    ones, first = simd.load(simd.UNITS, 0, four), simd.load(simd.UNITS, 4, four)
    second, third = simd.load(simd.UNITS, 8, four), simd.load(simd.UNITS, 12, four)
    for k in range(len(values)):
        value = np.float64(values[k])
        if value != 0:
            powers = simd.add_scaled(first, value, simd.add_scaled(second, value, third))
            simd.accumulate(sums, 4 * columns[k], simd.add_scaled(ones, value, powers))


@kernel
def add_paired_products(left: Block, places: Indices, right: Block, out: Floats) -> None:
    """Add the product of each column of `right` with the column of `left` at its place.

    Wherever that column of `left` has an entry, `right` must have one too.
    """
    row_of_left = np.zeros(max(left.indices.max() if len(left.indices) else 0, places.max()) + 1)
    for row in range(len(left.offsets) - 1):
        for k in range(uint64(left.offsets[row]), uint64(left.offsets[row + 1])):
            row_of_left[left.indices[k]] = left.values[k]
        for k in range(uint64(right.offsets[row]), uint64(right.offsets[row + 1])):
            place = uint64(places[right.indices[k]])
            out[right.indices[k]] += right.values[k] * row_of_left[place]
            row_of_left[place] = 0


@kernel
def _gram(
    offsets: NDArray[np.int64],
    columns: NDArray[Any],
    values: NDArray[Any],
    panel: int,
    tile: NDArray[Any],
    lanes: tuple[int, ...],
    n_columns: int,
    stride: int,
    out: Floats,
) -> None:
    """Sparse columns times a dense tile of columns, for one panel of rows at a time.

    Each stored value costs one vector operation per tile at or before its own, where BLAS
    would spend one on every zero too.
    """
    width, n_rows = len(lanes), len(offsets) - 1
    starts = np.empty(n_columns + 2, np.uint32)
    room = min(len(values), panel * n_columns)
    places, by_column = np.empty(room, np.uint32), np.empty(room, values.dtype)
    for top in range(0, n_rows, panel):
        bottom = min(top + panel, n_rows)
        starts[:] = 0
        for k in range(uint64(offsets[top]), uint64(offsets[bottom])):
            starts[columns[k] + uint64(2)] += 1
        for column in range(n_columns):
            starts[column + 2] += starts[column + 1]
        for row in range(top, bottom):
            for k in range(uint64(offsets[row]), uint64(offsets[row + 1])):
                at = starts[columns[k] + uint64(1)]
                starts[columns[k] + uint64(1)] = at + 1
                places[at], by_column[at] = (row - top) * width, values[k]

        for left in range(0, n_columns, width):
            tile[:] = 0
            for column in range(left, min(left + width, n_columns)):
                for k in range(uint64(starts[column]), uint64(starts[column + 1])):
                    tile[places[k] + uint64(column - left)] = by_column[k]
            for column in range(left, n_columns):
                begin, end = uint64(starts[column]), uint64(starts[column + 1])
                if begin < end:
                    total = simd.zeros(tile, lanes)
                    for k in range(begin, end):
                        vector = simd.load(tile, places[k], lanes)
                        total = simd.add_scaled(total, by_column[k], vector)
                    simd.accumulate(out, column * stride + left, total)
