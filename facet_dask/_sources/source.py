"""The interface of everything that yields row blocks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Indices
from facet_dask._kernels.block import Block
from facet_dask._storage.failures import ServerError
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError

Read: TypeAlias = "Callable[[int, int], Block]"

MAX_BLOCK_ROWS = 2**15


def block_values(n_columns: int) -> int:
    """Stored values in a block: few enough for the CPU's cache, and many beside the gene count."""
    return max(2**20, 16 * n_columns)


class Source(ABC):
    """A matrix whose rows can be read a block at a time."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    #: Whether it pickles without its data, so that workers can read their own blocks.
    portable: bool = False
    #: Whether reading a block again costs no more than fetching it from a cache.
    resident: bool = False
    #: Whether `open` works without `by_rows`.
    has_rows: bool = True
    #: What the user can do if reading it takes too much memory.
    memory_advice: str = ""
    #: The sources that it is made from.
    inputs: Sequence[Source] = ()

    @property
    @abstractmethod
    def n_values(self) -> int:
        """The number of stored values, or an estimate."""

    @abstractmethod
    def edges(self, values: int) -> Indices:
        """The first row of each block of about so many values, and then the number of rows."""

    @abstractmethod
    def open(self) -> AbstractContextManager[Read]:
        """A function from a row range to its block, for one thread."""

    def until(self, stop: int) -> Source:
        """This matrix for a reader that wants no row from `stop` on, so none is read ahead."""
        return self

    def reading_bytes(self, values: int) -> int:
        """The memory that one thread needs to read blocks of about so many values."""
        n_blocks = len(self.edges(values)) - 1
        return 32 * self.n_values // max(n_blocks, 1)

    def fingerprint(self) -> str | None:
        """A digest that changes whenever the stored matrix does; None if there can be none."""
        return None

    def verify(self) -> None:
        """Refuse to go on if a file no longer holds the matrix that was opened."""
        for source in self.inputs:
            source.verify()

    def locations(self) -> list[Location]:
        """The files that it reads."""
        return [location for source in self.inputs for location in source.locations()]

    @contextmanager
    def by_rows(self, values: int, threads: int) -> Iterator[Source]:
        """This matrix in a form that `open` can read, verified after the last read."""
        try:
            yield self
        except ServerError:
            raise
        except FacetError:
            self.verify()  # Rows that are read from two files look damaged.
            raise
        self.verify()


def edges_by_offsets(offsets: NDArray[Any], values: int) -> Indices:
    """Blocks of equal numbers of stored values, from an `indptr`."""
    n_rows, total = len(offsets) - 1, int(offsets[-1])
    # Counting each row as a few values bounds the rows in a block.
    per_row = max(values // MAX_BLOCK_ROWS, 1)
    load = offsets.astype(np.int64) + per_row * np.arange(n_rows + 1)
    count = max(-(-(total + per_row * n_rows) // values), 1)
    return np.unique(np.searchsorted(load, np.linspace(0, load[-1], count + 1)))


def edges_by_rows(n_rows: int, rows: int) -> Indices:
    return np.append(np.arange(0, n_rows, max(rows, 1)), n_rows)
