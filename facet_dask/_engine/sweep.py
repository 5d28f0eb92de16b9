"""A pass over the cells, declared as three steps: start, add a block, and merge."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from facet_dask._engine.job import BlockView
from facet_dask._kernels import products

Partial: TypeAlias = dict[str, NDArray[Any]]


class Sweep(ABC):
    """One pass. Its result is a few named arrays."""

    name: ClassVar[str]
    #: Whether the result grows with the cells, and so is too large to checkpoint or to pass on.
    per_cell: ClassVar[bool] = False

    @property
    @abstractmethod
    def n_genes(self) -> int:
        """The number of columns that it works on."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The float64 arrays that it adds into."""

    @abstractmethod
    def add(self, partial: Partial, view: BlockView) -> None:
        """Add one block."""

    @property
    def share(self) -> float:
        """Roughly the share of the cells that it works on."""
        return 1.0

    @property
    def nbytes(self) -> int:
        return 8 * sum(int(np.prod(shape)) for shape in self.shapes().values())

    def start(self) -> Partial:
        return {name: products.aligned_zeros(shape) for name, shape in self.shapes().items()}

    @staticmethod
    def merge(left: Partial, right: Partial) -> Partial:
        """Combine neighbours. `left` may be overwritten."""
        for name, array in right.items():
            if name in left:
                left[name] += array
            else:
                left[name] = array
        return left
