"""A matrix with everything that a fit needs to know of its cells and genes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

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

    def whole_job(self, steps: MemoryEstimate) -> MemoryEstimate:
        """The memory of the statistics pass, and of some `steps` that follow it."""
        statistics = MemoryEstimate.of_statistics(self.shape[1], self.cells.n_groups)
        return steps.with_design(self.cells.design.width) | statistics

    @contextmanager
    def engine(self, estimate: MemoryEstimate, resources: Resources) -> Iterator[Engine]:
        """Plan the job, and start an engine for it."""
        if 0 in self.source.shape:
            raise FacetError(f"The matrix is empty: its shape is {self.source.shape}.")
        try:
            plan = make_plan(self.source, estimate, resources)
            with start_engine(self.source, self.cells, plan, resources.checkpoint) as engine:
                yield engine
        except NonFiniteError as error:
            if self.cell_names is None or self.gene_names is None:
                raise
            names = self.cell_names[error.row], self.gene_names[error.column]
            raise NonFiniteError(*map(str, names)) from None
