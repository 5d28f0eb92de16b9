"""Some rows of a matrix, collected from the blocks that hold them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from facet_dask._core.types import Indices
from facet_dask._kernels.block import Block
from facet_dask._kernels.packing import pack, unpack
from facet_dask._sources.source import Read, Source, edges_by_offsets
from facet_dask._storage.scratch import Scratch, SpillRef, scratch_folder
from facet_dask.errors import FacetError


class GatheredRows(Source):
    """Rows that are appended piece by piece, and wait in memory or in scratch space."""

    resident = True

    def __init__(self, n_columns: int, dtype: np.dtype[Any], scratch: Scratch) -> None:
        self.shape, self.dtype, self._scratch = (0, n_columns), dtype, scratch
        self._pieces: list[Block | SpillRef] = []
        self._first_rows, self._first_values = [0], [0]
        self.bytes_in_memory = 0

    def append(self, block: Block, rows: Indices, *, spill: bool) -> None:
        piece = _take(block, rows)
        self.shape = self.shape[0] + piece.n_rows, self.shape[1]
        self._first_rows.append(self.shape[0])
        self._first_values.append(self.n_values + len(piece.values))
        self.bytes_in_memory += 0 if spill else piece.nbytes
        try:
            self._pieces.append(self._scratch.put(pack(piece)) if spill else piece)
        except OSError as error:
            raise FacetError(
                f"The cells of each sample are collected in {scratch_folder()}, which failed: "
                f"{error.strerror}. Free some space there, or set TMPDIR to a larger disk."
            ) from None

    @property
    def n_values(self) -> int:
        return self._first_values[-1]

    def edges(self, values: int) -> Indices:
        """Blocks are made of whole pieces."""
        return np.array(self._first_rows)[edges_by_offsets(np.array(self._first_values), values)]

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _read(self, start: int, stop: int) -> Block:
        first, last = np.searchsorted(self._first_rows, [start, stop])
        pieces = [
            unpack(self._scratch.get(piece)) if isinstance(piece, SpillRef) else piece
            for piece in self._pieces[first:last]
        ]
        lengths = np.concatenate([[0], *(np.diff(piece.offsets) for piece in pieces)])
        _, indices, values = zip(*pieces, strict=True)
        return Block(np.cumsum(lengths), np.concatenate(indices), np.concatenate(values))


def _take(block: Block, rows: Indices) -> Block:
    """A copy of some rows, which are in rising order."""
    lengths = block.offsets[rows + 1] - block.offsets[rows]
    offsets = np.append(0, np.cumsum(lengths))
    breaks = np.flatnonzero(np.diff(rows) > 1)
    starts, stops = rows[np.append(0, breaks + 1)], rows[np.append(breaks, -1)] + 1
    runs = list(map(slice, block.offsets[starts].tolist(), block.offsets[stops].tolist()))
    return Block(offsets, *(np.concatenate([array[run] for run in runs]) for array in block[1:]))
