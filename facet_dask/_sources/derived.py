"""Sources made of other sources: fewer columns, several files, another basis."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import numpy as np

from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._kernels.block import Block, NonFiniteError, from_matrix, index_dtype
from facet_dask._sources.source import Read, Source


class Stacked(Source):
    """Sources with the same columns, one below the other. No block spans two."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.inputs = list(parts)
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = int(self._starts[-1]), parts[0].shape[1]
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self.portable = all(part.portable for part in parts)
        self.has_rows = all(part.has_rows for part in parts)

    @property
    def n_values(self) -> int:
        return sum(part.n_values for part in self.inputs)

    def edges(self, values: int) -> Indices:
        edges = [p.edges(values) + at for p, at in zip(self.inputs, self._starts, strict=False)]
        return np.unique(np.concatenate(edges))

    def until(self, stop: int) -> Source:
        last, bounded = int(np.searchsorted(self._starts, stop)) - 1, copy(self)
        parts = list(self.inputs)
        parts[last] = parts[last].until(stop - int(self._starts[last]))
        bounded.inputs = parts
        return bounded

    def reading_bytes(self, values: int) -> int:
        return max(part.reading_bytes(values) for part in self.inputs)

    def fingerprint(self) -> str | None:
        prints = [part.fingerprint() for part in self.inputs]
        return None if None in prints else repr(prints)

    @contextmanager
    def by_rows(self, values: int, threads: int) -> Iterator[Source]:
        with ExitStack() as stack:
            readable = copy(self)
            readable.inputs = [stack.enter_context(p.by_rows(values, threads)) for p in self.inputs]
            yield readable

    @contextmanager
    def open(self) -> Iterator[Read]:
        with ExitStack() as stack:
            opened: dict[int, Read] = {}

            def read(start: int, stop: int) -> Block:
                number = int(np.searchsorted(self._starts, start, side="right")) - 1
                if number not in opened:  # One file at a time, however many there are.
                    stack.close()
                    opened.clear()
                    opened[number] = stack.enter_context(self.inputs[number].open())
                first = int(self._starts[number])
                try:
                    return self._convert(opened[number](start - first, stop - first), start)
                except NonFiniteError as error:
                    raise NonFiniteError(error.row + first, self._column(error.column)) from None

            yield read

    def _convert(self, block: Block, first_row: int) -> Block:
        return block

    def _column(self, column: int) -> int:
        return column


class Remapped(Stacked):
    """Column i of a source becomes column `targets[i]` of `n_columns`, or is dropped for -1."""

    def __init__(self, source: Source, targets: Indices, n_columns: int) -> None:
        super().__init__([source])
        self._targets, self.shape = targets.astype(np.int32), (source.shape[0], n_columns)

    def fingerprint(self) -> str | None:
        inner = super().fingerprint()
        return inner and inner + hashlib.sha256(self._targets.data).hexdigest()

    def _convert(self, block: Block, first_row: int) -> Block:
        columns, narrow = self._targets[block.indices], index_dtype(self.shape[1])
        dropped = np.flatnonzero(columns < 0)
        offsets = block.offsets - np.searchsorted(dropped, block.offsets)
        return Block(
            offsets, np.delete(columns, dropped).astype(narrow), np.delete(block.values, dropped)
        )

    def _column(self, column: int) -> int:
        return int(self._targets[column])


class Rotated(Stacked):
    """Each row in another basis of the same size."""

    def __init__(self, source: Source, forward: Callable[[Floats], Floats]) -> None:
        super().__init__([source])
        self._forward, self.dtype = forward, np.dtype(np.float64)

    @property
    def n_values(self) -> int:
        return self.shape[0] * self.shape[1]

    def _stored(self, values: int) -> int:
        """The result is dense, so a sparse source must give fewer rows at a time."""
        return max(values * self.inputs[0].n_values // self.n_values, 1)

    def edges(self, values: int) -> Indices:
        return super().edges(self._stored(values))

    @contextmanager
    def by_rows(self, values: int, threads: int) -> Iterator[Source]:
        with super().by_rows(self._stored(values), threads) as rows:
            yield rows

    def fingerprint(self) -> None:
        return None

    def _convert(self, block: Block, first_row: int) -> Block:
        rows: Any = block.to_scipy(self.shape[1]).astype(np.float64).toarray()
        return from_matrix(self._forward(rows), first_row=first_row, name="The transformed matrix")


class SomeRows(Stacked):
    """Some rows of a source, in order. The others cost a job no memory, and are read only once."""

    def __init__(self, source: Source, kept: Mask) -> None:
        super().__init__([source])
        self._rows = np.flatnonzero(kept)
        self.shape = len(self._rows), source.shape[1]

    def edges(self, values: int) -> Indices:
        return np.unique(np.searchsorted(self._rows, super().edges(values)))

    def fingerprint(self) -> str | None:
        inner = super().fingerprint()
        return inner and inner + hashlib.sha256(self._rows.data).hexdigest()

    @contextmanager
    def open(self) -> Iterator[Read]:
        """Errors name a row by its number in the whole source."""
        with super().open() as read_all:

            def read(start: int, stop: int) -> Block:
                rows = self._rows[start:stop]
                return read_all(int(rows[0]), int(rows[-1]) + 1).take(rows - rows[0])

            yield read
