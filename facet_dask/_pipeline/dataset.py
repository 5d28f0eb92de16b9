"""A matrix with everything that a fit needs to know of its cells and genes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from facet_dask._core.types import Mask
from facet_dask._engine.engine import Engine, start_engine
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import make_plan
from facet_dask._kernels.block import NonFiniteError
from facet_dask._options.table import Resources
from facet_dask._sources.source import Source
from facet_dask.errors import FacetError

# The most moments of batches × genes that the statistics pass gathers.
_MOST_MOMENTS = 2**21


@dataclass(frozen=True, eq=False)
class Dataset:
    """`eligible` genes may be selected, and `forced` ones must be. Names serve messages."""

    source: Source
    eligible: Mask
    forced: Mask
    cells: Cells = field(default_factory=Cells)
    cell_names: pd.Index | None = None
    gene_names: pd.Index | None = None
    #: The genes to take if the values turn out to be scaled, and so cannot be ranked.
    marked: Mask | None = None
    #: Whether the variance within batches is all that gene selection needs to know of them.
    may_pool_batches: bool = False

    @classmethod
    def whole(cls, source: Source, cells: Cells | None = None) -> Dataset:
        everything = np.ones(source.shape[1], dtype=bool)
        return cls(source, everything, ~everything, cells or Cells())

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def n_cells(self) -> int:
        """The number of cells that are fitted."""
        return self.source.shape[0] if self.cells.mask is None else int(self.cells.mask.sum())

    @property
    def freedom(self) -> int:
        """The number of cells, less those that fitting the design uses up."""
        return max(self.n_cells - self.cells.design.width + 1, 2)

    @property
    def n_candidates(self) -> int:
        return int((self.eligible | self.forced).sum())

    @property
    def pools_batches(self) -> bool:
        """Whether there are too many batches to keep the moments of each for every gene."""
        are_many = self.cells.n_batches > 1 and self.cells.n_groups * self.shape[1] > _MOST_MOMENTS
        return are_many and self.may_pool_batches

    @property
    def grouped_cells(self) -> Cells:
        """The cells, in the groups whose moments are gathered."""
        return replace(self.cells, batches=None, n_batches=1) if self.pools_batches else self.cells

    def whole_job(self, steps: MemoryEstimate) -> MemoryEstimate:
        """The memory of the statistics, and of some `steps` that follow while they are kept."""
        (n_rows, n_columns), cells = self.shape, self.cells
        statistics = MemoryEstimate.of_statistics(n_columns, self.grouped_cells.n_groups)
        loadings = 12 * n_columns * steps.n_scores
        offsets = n_rows * (4 * steps.n_scores + 48) * (cells.batches is not None)
        job = steps.with_design(cells).beside(statistics.partial + loadings + offsets)
        if self.pools_batches:
            slabs = MemoryEstimate.of_slabs(cells.n_folds * cells.design.width * n_columns)
            job = replace(job, once=False) | slabs.beside(statistics.partial)
        return job | statistics

    @contextmanager
    def engine(self, estimate: MemoryEstimate, resources: Resources) -> Iterator[Engine]:
        """Plan the job, and start an engine for it."""
        if 0 in self.source.shape:
            raise FacetError(f"The matrix is empty: its shape is {self.source.shape}.")
        try:
            plan = make_plan(self.source, estimate, resources)
            cells = self.grouped_cells
            with start_engine(self.source, cells, plan, resources.checkpoint) as engine:
                yield engine
        except NonFiniteError as error:
            if self.cell_names is None or self.gene_names is None:
                raise
            names = self.cell_names[error.row], self.gene_names[error.column]
            raise NonFiniteError(*map(str, names)) from None
