"""Matrices that the caller holds: SciPy sparse, anything that slices like NumPy, and Dask."""

from __future__ import annotations

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import pairwise
from typing import Any

import dask
import numpy as np
from scipy import sparse

from facet_dask._core.types import Indices
from facet_dask._kernels.block import Block, NonFiniteError, check_offsets, from_csr, from_matrix
from facet_dask._sources.source import MAX_BLOCK_ROWS, Read, Source, edges_by_offsets, edges_by_rows
from facet_dask.errors import FacetError

_NAME = "The sparse matrix"
# Dense input is mostly zeros, or else goes to BLAS, which wants many rows at once.
_DENSE_FACTOR = 4
_MAX_CHUNK_FACTOR = 16
_LARGEST_SAMPLED = 2**29


class ResidentCsr(Source):
    """A CSR matrix in memory."""

    resident = True

    def __init__(self, matrix: Any) -> None:
        self.shape, self.dtype, self._matrix = matrix.shape, matrix.dtype, matrix
        check_offsets(
            matrix.indptr, self.shape[0], min(len(matrix.data), len(matrix.indices)), _NAME
        )

    @property
    def n_values(self) -> int:
        return int(self._matrix.indptr[-1])

    def edges(self, values: int) -> Indices:
        return edges_by_offsets(self._matrix.indptr, values)

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _read(self, start: int, stop: int) -> Block:
        offsets = self._matrix.indptr[start : stop + 1]
        span = slice(offsets[0], offsets[-1])
        arrays = offsets, self._matrix.indices[span], self._matrix.data[span]
        return from_csr(*arrays, n_columns=self.shape[1], first_row=start, name=_NAME)


class DenseSource(Source):
    """A dense array, read in tiles that follow its chunks and made sparse one by one."""

    def __init__(
        self, shape: tuple[int, int], dtype: np.dtype[Any], chunks: tuple[int, int] | None
    ) -> None:
        self.shape, self.dtype = (int(shape[0]), int(shape[1])), dtype
        self._chunks = chunks or (1, max(shape[1], 1))

    @abstractmethod
    def tiles(self) -> AbstractContextManager[Callable[[slice, slice], Any]]:
        """A function from rows and columns to their values."""

    @property
    def n_values(self) -> int:
        return self.shape[0] * self.shape[1]

    def edges(self, values: int) -> Indices:
        rows = min(max(_DENSE_FACTOR * values // max(self.shape[1], 1), 1), MAX_BLOCK_ROWS)
        chunk = self._chunks[0]
        if chunk <= rows:
            return edges_by_rows(self.shape[0], rows - rows % chunk)
        # A chunk that is cut into n blocks is decoded n times.
        cuts = -(-chunk // (_MAX_CHUNK_FACTOR * rows))
        return edges_by_rows(self.shape[0], -(-chunk // cuts))

    def reading_bytes(self, values: int) -> int:
        chunk_bytes = self._chunks[0] * self._chunks[1] * self.dtype.itemsize
        return super().reading_bytes(values) // 2 + 3 * chunk_bytes

    @contextmanager
    def open(self) -> Iterator[Read]:
        with self.tiles() as tile:

            def read(start: int, stop: int) -> Block:
                width = self._chunks[1] * max(2**23 // ((stop - start) * self._chunks[1]), 1)
                columns = pairwise(edges_by_rows(self.shape[1], width).tolist())
                tiles = (tile(slice(start, stop), slice(*span)) for span in columns)
                return _side_by_side(tiles, start, stop, self.shape[1])

            yield read


class ResidentDense(DenseSource):
    """A NumPy array, or an open h5py or Zarr one."""

    def __init__(self, array: Any) -> None:
        super().__init__(array.shape, array.dtype, getattr(array, "chunks", None))
        self._array = array

    def tiles(self) -> AbstractContextManager[Callable[[slice, slice], Any]]:
        return nullcontext(lambda rows, columns: self._array[rows, columns])


class DaskRows(Source):
    """A Dask array. Each block is computed by the task that needs it, so few exist at once."""

    memory_advice = "Open the file with `fd.read`, or make the Dask array with smaller `chunks`."

    def __init__(self, array: Any, upstream_bytes: int, beneath: Sequence[Source]) -> None:
        self.shape, self.dtype, self._array = array.shape, array.dtype, array
        self._upstream_bytes, self.inputs = upstream_bytes, beneath
        self._chunk_edges = np.cumsum([0, *array.chunks[0]])
        # Persisted chunks are futures, which only their client can fetch.
        self._client = next((f.client for f in _futures(array)), None)
        self.portable = self._client is None

    @cached_property
    def n_values(self) -> int:
        """Estimated from the largest row of chunks, unless that may break the memory limit."""
        density = max((s.n_values / max(math.prod(s.shape), 1) for s in self.inputs), default=1)
        guess = int(density * math.prod(self.shape))
        # A guess that is too high does no harm while the chunks upstream need most of the memory.
        if self._upstream_bytes > max(_LARGEST_SAMPLED, 16 * guess // self._array.numblocks[0]):
            return guess
        largest = int(np.diff(self._chunk_edges).argmax())
        (chunks,) = self._compute(largest, largest + 1)
        stored = sum(c.nnz if sparse.issparse(c) else np.count_nonzero(c) for c in chunks)
        return int(stored * self.shape[0] // chunks[0].shape[0])

    def edges(self, values: int) -> Indices:
        rows = min(values * self.shape[0] // max(self.n_values, 1), MAX_BLOCK_ROWS)
        wanted = edges_by_rows(self.shape[0], rows)
        return np.unique(self._chunk_edges[np.searchsorted(self._chunk_edges, wanted)])

    def reading_bytes(self, values: int) -> int:
        return max(super().reading_bytes(values), self._upstream_bytes)

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _compute(self, first: int, last: int) -> list[list[Any]]:
        chunks = self._array.blocks[first:last].to_delayed().tolist()
        return dask.compute(chunks, scheduler=self._client or "synchronous")[0]

    def _read(self, start: int, stop: int) -> Block:
        first = int(np.searchsorted(self._chunk_edges, start, side="right")) - 1
        last = int(np.searchsorted(self._chunk_edges, stop))
        starts = self._chunk_edges[first : last + 1].tolist()
        grid = zip(self._compute(first, last), pairwise(starts), strict=True)
        blocks = [_side_by_side(row, top, bottom, self.shape[1]) for row, (top, bottom) in grid]
        if len(blocks) == 1 and (starts[0], starts[0] + blocks[0].n_rows) == (start, stop):
            return blocks[0]
        rows = sparse.vstack([block.to_scipy(self.shape[1]) for block in blocks], format="csr")
        return from_matrix(rows[start - starts[0] : stop - starts[0]], first_row=start, name=_NAME)


def _side_by_side(tiles: Iterable[Any], first_row: int, stop: int, n_columns: int) -> Block:
    blocks: list[Block] = []
    widths: list[int] = []
    for tile in tiles:
        try:
            blocks.append(from_matrix(tile, first_row=first_row, name=_NAME))
        except NonFiniteError as error:
            raise NonFiniteError(error.row, error.column + sum(widths)) from None
        widths.append(tile.shape[1])
    if sum(widths) != n_columns or any(block.n_rows != stop - first_row for block in blocks):
        raise FacetError(
            "Part of the matrix does not have the shape that it states. If its file has changed, "
            "open it again; if it is a Dask array, correct its `chunks`."
        )
    if len(blocks) == 1:
        return blocks[0]
    joined = sparse.hstack([b.to_scipy(w) for b, w in zip(blocks, widths, strict=True)], "csr")
    return from_matrix(joined, first_row=first_row, name=_NAME)


def _futures(array: Any) -> list[Any]:
    if "distributed" not in sys.modules:  # It is slow to import, and without it there are none.
        return []
    from distributed import futures_of

    return list(futures_of(array))
