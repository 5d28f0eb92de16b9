"""Matrices stored by column. They are turned once, through scratch space."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import pairwise

import numpy as np
from scipy import sparse

from facet_dask._core.types import Indices
from facet_dask._kernels.block import Block, NonFiniteError, from_matrix, index_dtype
from facet_dask._process.progress import track
from facet_dask._sources.source import MAX_BLOCK_ROWS, Read, Source, edges_by_rows
from facet_dask._storage.scratch import Scratch, SpillRef, scratch_folder, scratch_room
from facet_dask.errors import FacetError

# Each slab of columns leaves a piece for each row block, so slabs are larger than blocks.
_SLAB_FACTOR = 4


class Transposed(Source):
    """The transpose of `columns`. It is read through `by_rows`."""

    has_rows = False

    def __init__(self, columns: Source) -> None:
        self.columns, self.inputs = columns, [columns]
        self.shape, self.dtype = columns.shape[::-1], columns.dtype

    @property
    def n_values(self) -> int:
        return self.columns.n_values

    def edges(self, values: int) -> Indices:
        # Beyond a few hundred blocks, the pieces would be too small to read efficiently.
        values = max(values, min(self.n_values // 256, 4 * values))
        rows = values * self.shape[0] // max(self.n_values, 1)
        return edges_by_rows(self.shape[0], min(rows, MAX_BLOCK_ROWS))

    def open(self) -> AbstractContextManager[Read]:
        raise TypeError("A matrix stored by column has no row blocks until `by_rows` turns it.")

    def reading_bytes(self, values: int) -> int:
        return self.columns.reading_bytes(_SLAB_FACTOR * values) + 16 * self.shape[0]

    def fingerprint(self) -> str | None:
        return self.columns.fingerprint()

    @contextmanager
    def by_rows(self, values: int, threads: int) -> Iterator[Source]:
        if 6 * self.n_values > 2 * scratch_room():
            raise FacetError(
                f"A matrix stored by gene needs {6 * self.n_values / 1e9:.1f} GB of scratch space, "
                f"which {scratch_folder()} lacks. Point TMPDIR at a larger disk."
            )
        slabs = list(pairwise(self.columns.edges(_SLAB_FACTOR * values).tolist()))
        with self.columns.by_rows(values, threads), closing(Scratch()) as scratch:
            turned = _Turned(self, self.edges(values), scratch)
            pool = ThreadPoolExecutor(threads)
            try:
                with track("transpose", len(slabs)) as advance:
                    for pieces in pool.map(turned.cut, slabs):
                        turned.pieces.append(pieces)
                        advance(1)
            finally:
                pool.shutdown(cancel_futures=True)
            yield turned


class _Turned(Source):
    """Row blocks, each held as one piece per slab of columns."""

    def __init__(self, origin: Transposed, edges: Indices, scratch: Scratch) -> None:
        self.shape, self.dtype = origin.shape, origin.dtype
        self._origin, self._edges, self._scratch = origin, edges, scratch
        self.inputs = [origin]
        self.pieces: list[list[SpillRef]] = []

    @property
    def n_values(self) -> int:
        return self._origin.n_values

    def edges(self, values: int) -> Indices:
        return self._edges

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def cut(self, slab: tuple[int, int]) -> list[SpillRef]:
        """Read some columns, and set aside their part of each row block."""
        try:
            with self._origin.columns.open() as read:
                by_row = read(*slab).to_scipy(self.shape[0]).tocsc()
        except NonFiniteError as error:
            raise NonFiniteError(error.column, error.row) from None
        columns = (by_row.indices + slab[0]).astype(index_dtype(self.shape[1]))
        pieces = []
        for start, stop in pairwise(self._edges):
            offsets = by_row.indptr[start : stop + 1]
            rows = np.repeat(np.arange(stop - start, dtype=np.uint16), np.diff(offsets))
            span = slice(offsets[0], offsets[-1])
            pieces.append(self._scratch.put([rows, columns[span], by_row.data[span]]))
        return pieces

    def _read(self, start: int, stop: int) -> Block:
        number = int(np.searchsorted(self._edges, start))
        pieces = [self._scratch.get(slab[number]) for slab in self.pieces]
        rows, columns, values = map(np.concatenate, zip(*pieces, strict=True))
        entries = sparse.coo_array((values, (rows, columns)), shape=(stop - start, self.shape[1]))
        return from_matrix(entries, first_row=start, name="Scratch space")
