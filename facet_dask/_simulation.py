"""Simulated counts with planted gene programmes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._core.method import check_count
from facet_dask._engine.plan import local_threads
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._convert import write_store

_MOLECULES_PER_BLOCK = 2**22
_QUANTILES = 2**21


@dataclass(frozen=True)
class Simulation:
    """Cells of several types, each of which runs one programme at its own intensity.

    The defaults resemble droplet data: about 750 genes detected in a cell, and a few genes
    that take most of the molecules.

    Parameters
    ----------
    n_cells, n_genes
        The shape of the matrix.
    n_programmes, genes_per_programme
        The planted programmes. They share no genes.
    depth
        The median number of molecules in a cell.
    reads_per_molecule
        Above 1, counts are amplified reads, as in Smart-seq2.
    seed
        Fixes the programmes and the cells.
    """

    n_cells: int
    n_genes: int = 20_000
    n_programmes: int = 12
    genes_per_programme: int = 60
    depth: int = 1_500
    reads_per_molecule: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("n_cells", "n_genes", "n_programmes", "genes_per_programme", "depth"):
            check_count(name, getattr(self, name))
        if self.n_programmes * self.genes_per_programme > self.n_genes - self.n_genes // 200:
            raise FacetError(
                f"{self.n_programmes} programmes of {self.genes_per_programme} genes do not fit "
                f"into {self.n_genes} genes. Raise `n_genes`, or plant fewer."
            )

    @cached_property
    def programmes(self) -> NDArray[np.intp]:
        """Gene positions, one row per programme."""
        n_planted = self.n_programmes * self.genes_per_programme
        # Markers are neither housekeeping genes nor undetectable ones.
        candidates = np.argsort(-self._abundance)[self.n_genes // 200 :][: 2 * n_planted]
        chosen = self._rng(1).choice(candidates, n_planted, replace=False)
        return chosen.reshape(self.n_programmes, -1)

    @cached_property
    def cell_types(self) -> NDArray[np.int32]:
        """The programme that each cell runs."""
        shares = np.linspace(2, 1, self.n_programmes)
        types = self._rng(2).choice(self.n_programmes, self.n_cells, p=shares / shares.sum())
        return types.astype(np.int32)

    def annotations(self) -> AnnData:
        """Cells and genes, with `obs["cell_type"]` and `var["programme"]` (-1 for none)."""
        programme = np.full(self.n_genes, -1)
        programme[self.programmes] = np.arange(self.n_programmes)[:, None]
        types = [f"type{index}" for index in range(self.n_programmes)]
        return AnnData(
            obs=pd.DataFrame(
                {"cell_type": pd.Categorical.from_codes(self.cell_types, types)},
                index=[f"cell{index}" for index in range(self.n_cells)],
            ),
            var=pd.DataFrame(
                {"programme": programme}, index=[f"gene{index}" for index in range(self.n_genes)]
            ),
        )

    def blocks(self) -> Iterator[sparse.csr_matrix]:
        """The counts, a few thousand cells at a time."""
        rows = max(1, min(_MOLECULES_PER_BLOCK // self.depth, (2**31 - 1) // self.n_genes))
        types, starts, threads = self.cell_types, range(0, self.n_cells, rows), local_threads()
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(starts), 4 * threads):  # A few at a time bounds the memory.
                yield from pool.map(
                    lambda start: self._counts(types[start : start + rows], self._rng(3, start)),
                    starts[first : first + 4 * threads],
                )

    def to_anndata(self) -> AnnData:
        """The whole data set in memory."""
        adata = self.annotations()
        adata.X = sparse.vstack(list(self.blocks()), format="csr")
        return adata

    def write(self, path: str | os.PathLike[str]) -> None:
        """Stream the data set into a Zarr store, as :func:`facet_dask.convert` lays it out."""
        write_store(self.annotations(), self.blocks(), Location.of(path), overwrite=False)

    def recovery(self, loadings: NDArray[np.floating]) -> NDArray[np.float64]:
        """For each planted programme, the share of its genes that lead its best component."""
        leading = np.argsort(-np.abs(loadings), axis=0)[: self.genes_per_programme].T
        return np.array(
            [max(np.isin(genes, found).mean() for found in leading) for genes in self.programmes]
        )

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    @cached_property
    def _abundance(self) -> NDArray[np.float64]:
        rank = self._rng(0).permutation(self.n_genes)
        return (rank + 8.0) ** -1.1

    @cached_property
    def _background(self) -> NDArray[np.int32]:
        """The gene at each quantile of abundance: a draw is then one look-up."""
        edges = np.cumsum(self._abundance) / self._abundance.sum()
        return np.searchsorted(edges, (np.arange(_QUANTILES) + 0.5) / _QUANTILES).astype(np.int32)

    def _counts(self, types: NDArray[np.int32], rng: np.random.Generator) -> sparse.csr_matrix:
        n_cells = len(types)
        cells = np.arange(n_cells, dtype=np.int32)
        depth = self.depth * rng.lognormal(0, 0.3, n_cells)
        ordinary = np.repeat(cells, rng.poisson(0.88 * depth))
        planted = np.repeat(cells, rng.poisson(0.12 * depth * rng.gamma(6, 1 / 6, n_cells)))
        # The power makes a programme's first genes stronger than its last.
        member = (rng.random(len(planted)) ** 1.4 * self.genes_per_programme).astype(np.intp)
        genes = np.concatenate(
            [
                self._background[rng.integers(_QUANTILES, size=len(ordinary), dtype=np.int32)],
                self.programmes[types[planted], member].astype(np.int32),
            ]
        )
        positions = np.concatenate([ordinary, planted]) * np.int32(self.n_genes) + genes
        positions, counts = np.unique(positions, return_counts=True)
        if self.reads_per_molecule > 1:
            counts = np.ceil(counts * self.reads_per_molecule * rng.lognormal(0, 1, len(counts)))
        offsets = np.searchsorted(positions, np.arange(n_cells + 1) * self.n_genes)
        return sparse.csr_matrix(
            (counts.astype(np.float32), positions % self.n_genes, offsets),
            shape=(n_cells, self.n_genes),
        )
