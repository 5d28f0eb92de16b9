"""Some rows of a matrix, collected from the blocks that hold them."""

from __future__ import annotations

from collections.abc import Sequence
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

    def __init__(self, shape: tuple[int, int], dtype: np.dtype[Any], scratch: Scratch) -> None:
        self.shape, self.dtype, self._scratch = shape, dtype, scratch
        self._offsets = np.zeros(shape[0] + 1, np.int64)
        self._spilled: list[SpillRef] = []
        self._held: list[Block] = []
        self._first_rows = [0]  # Of each piece, and then the number of rows so far.
        self.bytes_in_memory = 0

    @property
    def is_complete(self) -> bool:
        return self._first_rows[-1] == self.shape[0]

    def append(self, piece: Block) -> None:
        start, stop = self._first_rows[-1], self._first_rows[-1] + piece.n_rows
        self._offsets[start : stop + 1] = self._offsets[start] + piece.offsets
        self._first_rows.append(stop)
        self._held.append(piece)
        self.bytes_in_memory += piece.nbytes

    def spill(self) -> None:
        """Move the pieces that are in memory to scratch space, as one."""
        if not self._held:
            return
        try:
            self._spilled.append(self._scratch.put(pack(_joined(self._held))))
        except OSError as error:
            raise FacetError(
                f"The cells of each sample are collected in {scratch_folder()}, which failed: "
                f"{error.strerror}. Free some space there, or set TMPDIR to a larger disk."
            ) from None
        del self._first_rows[len(self._spilled) : -1]
        self._held, self.bytes_in_memory = [], 0

    @property
    def n_values(self) -> int:
        return int(self._offsets[-1])

    def edges(self, values: int) -> Indices:
        """They do not follow the pieces, so neither do the bits of any sum."""
        return edges_by_offsets(self._offsets, values)

    def open(self) -> AbstractContextManager[Read]:
        return nullcontext(self._read)

    def _read(self, start: int, stop: int) -> Block:
        first = int(np.searchsorted(self._first_rows, start, side="right")) - 1
        last, n_spilled = int(np.searchsorted(self._first_rows, stop)), len(self._spilled)
        spilled = [unpack(self._scratch.get(piece)) for piece in self._spilled[first:last]]
        whole = _joined(spilled + self._held[max(first - n_spilled, 0) : max(last - n_spilled, 0)])
        offsets = whole.offsets[start - self._first_rows[first] :][: stop - start + 1]
        span = slice(offsets[0], offsets[-1])
        return Block(offsets - offsets[0], whole.indices[span], whole.values[span])


def _joined(pieces: Sequence[Block]) -> Block:
    offsets, indices, values = zip(*pieces, strict=True)
    lengths = np.concatenate([[0], *map(np.diff, offsets)])
    return Block(np.cumsum(lengths), np.concatenate(indices), np.concatenate(values))
