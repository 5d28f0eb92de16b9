"""What every task of a job shares, and what a sweep sees of one block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.cache import BlockCache
from facet_dask._engine.design import Design
from facet_dask._kernels.block import Block
from facet_dask._kernels.expression import Transform
from facet_dask._sources.source import Read, Source


@dataclass(frozen=True, eq=False)
class Cells:
    """What is known of each cell. Statistics are gathered by fold and, within it, by batch."""

    mask: Mask | None = None
    batches: NDArray[Any] | None = None
    n_batches: int = 1
    folds: NDArray[Any] | None = None
    n_folds: int = 1
    design: Design = field(default_factory=Design)

    @property
    def n_groups(self) -> int:
        return self.n_folds * self.n_batches

    def chosen(self, start: int, stop: int, folds: Sequence[int] | None = None) -> Indices:
        """The cells that are fitted, counted from `start`: all, or those of some folds."""
        is_chosen = None if self.mask is None else self.mask[start:stop]
        if folds is not None and self.folds is not None:
            is_in_folds = (np.bincount(folds, minlength=self.n_folds) > 0)[self.folds[start:stop]]
            is_chosen = is_in_folds if is_chosen is None else is_chosen & is_in_folds
        return np.arange(stop - start) if is_chosen is None else np.flatnonzero(is_chosen)


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    token: str
    source: Source
    edges: Indices
    cells: Cells

    @property
    def n_blocks(self) -> int:
        return len(self.edges) - 1


class Reader(ExitStack):
    """One task's way to the counts. The source is opened only if the cache lacks a block."""

    def __init__(self, job: Job, n_blocks: int | None = None) -> None:
        super().__init__()
        # A remote source reads ahead, but need not go past this task's blocks.
        self._stop = int(job.edges[job.n_blocks if n_blocks is None else n_blocks])
        self.job, self.cache = job, BlockCache.find(job.token)

    @cached_property
    def _read(self) -> Read:
        return self.enter_context(self.job.source.until(self._stop).open())

    def counts(self, number: int) -> Block:
        if (block := self.cache.counts.get(number)) is None:
            block = self._read(*self.job.edges[number : number + 2].tolist())
            self.cache.counts.keep(number, block)
        return block


class BlockView:
    """One block, during one sweep."""

    def __init__(self, reader: Reader, number: int) -> None:
        self._reader, self._number, self._cells = reader, number, reader.job.cells
        self.start, self.stop = reader.job.edges[number : number + 2].tolist()
        self.rows = self._cells.chosen(self.start, self.stop)

    def among(self, folds: Sequence[int]) -> BlockView:
        """This block, with the cells of some folds alone."""
        narrowed = copy(self)
        narrowed.rows = self._cells.chosen(self.start, self.stop, folds)
        return narrowed

    def counts(self) -> Block:
        return self._counts

    @cached_property
    def _counts(self) -> Block:
        return self._reader.counts(self._number)

    def prepared(self, transform: Transform) -> Block:
        """The chosen cells, preprocessed and pruned to the transform's genes."""
        cache = self._reader.cache
        if (block := cache.prepared(transform.key, self._number)) is None:
            block = transform.apply(self.counts(), self.rows)
            cache.keep_prepared(transform.key, self._number, block)
        return block

    def design(self, rows: Indices) -> sparse.csr_array:
        return self._cells.design.rows(self.start + rows)

    def predicted(self, rows: Indices, coefficients: Floats) -> Floats:
        """The design of some rows, times coefficients."""
        return self._cells.design.times(self.start + rows, coefficients)

    def folds(self) -> Iterator[tuple[int, Indices]]:
        return self._split(self._labels(self._cells.folds))

    def groups(self) -> Iterator[tuple[int, Indices]]:
        folds, batches = self._labels(self._cells.folds), self._labels(self._cells.batches)
        return self._split(folds * self._cells.n_batches + batches)

    def _labels(self, labels: NDArray[Any] | None) -> Indices:
        if labels is None:
            return np.zeros_like(self.rows)
        return labels[self.start + self.rows].astype(np.intp)

    def _split(self, labels: Indices) -> Iterator[tuple[int, Indices]]:
        for label in np.flatnonzero(np.bincount(labels)):
            yield int(label), self.rows[labels == label]
