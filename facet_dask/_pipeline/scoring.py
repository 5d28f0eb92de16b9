"""The pass that scores every cell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.expression import Transform
from facet_dask._kernels.scales import TALLY_SHAPE, tally_cells
from facet_dask._pipeline.value_kinds import ValueKinds
from facet_dask._process.allocator import release_freed_pages
from facet_dask.errors import warn

_BLOCKS_BETWEEN_RELEASES = 512


class Scores(NamedTuple):
    """Two arrays of cells × programmes: for neighbours and UMAP, and for everything else."""

    embedding: NDArray[Any]
    activity: NDArray[Any]


@dataclass(frozen=True)
class Scored:
    """Each block, filed under its first row, is an array of transforms × cells × scores."""

    blocks: dict[int, NDArray[Any]]
    n_empty: int
    kinds: ValueKinds

    def of_fitted_cells(self, mask: Mask | None) -> Iterator[NDArray[Any]]:
        """The scores under the first transform, by block."""
        for start, (scores, *_) in self.blocks.items():
            yield scores if mask is None else scores[mask[start : start + len(scores)]]

    def take(self, components: Indices | slice = slice(None)) -> list[NDArray[Any]]:
        """One array for each transform. The blocks are let go, so it can be called only once."""
        last = self.blocks[max(self.blocks)][:, :, components]
        shape = max(self.blocks) + last.shape[1], last.shape[2]
        arrays = [np.empty(shape, last.dtype) for _ in last]
        while self.blocks:
            start, block = self.blocks.popitem()
            for array, scores in zip(arrays, block, strict=True):
                array[start : start + len(scores)] = scores[:, components]
            if (len(self.blocks) + 1) % _BLOCKS_BETWEEN_RELEASES == 0:
                release_freed_pages()  # Or the process would hold all scores twice.
        return arrays

    def warn_about_empty_cells(self) -> None:
        if self.n_empty:
            warn(
                f"{self.n_empty:,} cells have no counts in any programme's genes. They are kept, "
                "and all get the scores of an empty cell; consider filtering them."
            )


@dataclass(frozen=True, eq=False)
class ScoreSweep(Sweep):
    """MZ - DB for every cell, with M from each transform in turn, and B its baseline."""

    name = "scores"
    per_cell = True
    transforms: tuple[Transform, ...]
    loadings: Floats
    baselines: tuple[Floats, ...]
    dtype: type[np.floating[Any]]
    judges_values: bool  # A fit knows their kinds from its statistics.

    @property
    def n_genes(self) -> int:
        return len(self.loadings)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"n_empty": (1,), "kinds": TALLY_SHAPE if self.judges_values else (0,)}

    @cached_property
    def _padded(self) -> list[Floats]:
        return [products.pad(self.loadings, transform.dtype) for transform in self.transforms]

    def add(self, partial: Partial, view: BlockView) -> None:
        counts, rows = view.counts(), np.arange(view.stop - view.start)
        first, count = self.transforms[0], self.loadings.shape[1]
        selected = first.select(counts, rows)
        scores = np.empty((len(self.transforms), len(rows), count), self.dtype)
        for number, transform in enumerate(self.transforms):
            is_alike = transform.expression.relog is first.expression.relog
            block, n_empty = transform.finish(
                selected if is_alike else transform.select(counts, rows)
            )
            product = products.multiply(block, self._padded[number])[:, :count]
            scores[number] = product - view.predicted(rows, self.baselines[number])
        partial[str(view.start)] = scores
        partial["n_empty"] += n_empty
        if self.judges_values:
            tally_cells(counts, rows, first.n_columns, partial["kinds"])

    @staticmethod
    def finish(partial: Partial) -> Scored:
        n_empty, kinds = int(partial.pop("n_empty")[0]), ValueKinds(partial.pop("kinds"))
        blocks = {int(start): partial.pop(start) for start in sorted(partial, key=int)}
        return Scored(blocks, n_empty, kinds)
