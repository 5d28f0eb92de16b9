"""Simulated counts with planted gene programmes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Integral, Real

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._engine.plan import local_threads
from facet_dask._options.option import check_count, check_positive
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._convert import write_store

_MOLECULES_PER_BLOCK = 2**22
_QUANTILES = 2**21
# The shares of a cell's molecules that go to the background, and to a programme at activity 1.
_BACKGROUND_SHARE, _PROGRAMME_SHARE = 0.88, 0.12
# The share of the cells of its types in which an activity runs, and its range in those cells.
_ACTIVE_SHARE, _ACTIVE_RANGE = 0.3, (0.3, 1.3)


@dataclass(frozen=True)
class Simulation:
    """Counts with planted gene programmes, and the truth about them.

    There are three kinds of programme. An *identity* runs in every cell of one type. An
    *activity* runs in 30% of the cells of half the types, whatever else they run. A *private*
    programme is an activity that only one donor has. Each cell runs a programme at its own
    intensity, which adds molecules of the programme's genes to a background that all cells share.

    The defaults plant identities alone, and resemble droplet data: about 750 genes detected in
    a cell, and a few genes that take most of the molecules.

    Parameters
    ----------
    n_cells, n_genes
        The shape of the matrix.
    n_programmes
        The number of cell types, each with its identity. With 0 and no activities, the counts
        are pure noise.
    genes_per_programme
        One size for all programmes, or the smallest and the largest, such as `(15, 250)`. Sizes
        are then evenly spaced on a log scale, and dealt out at random.
    depth
        The median number of molecules in a cell that runs one programme.
    reads_per_molecule
        Above 1, counts are amplified reads, as in Smart-seq2.
    seed
        Fixes the programmes and the cells.
    n_activities
        The number of activities.
    shared_genes
        The share of each activity's genes that also belong to an identity or another activity.
    rare_share
        The share of the cells that are of the last type, such as 0.008. By default the last
        type is half as common as the first.
    strength
        Multiplies the molecules of all programmes. At 1, a programme of middling size takes 12%
        of a cell's molecules. That share grows with the square root of the size.
    depth_spread, type_depth_spread
        The standard deviation of log depth among the cells of a type, and among the types.
    n_donors
        The number of donors. Each has an equal run of consecutive cells.
    donor_spread
        The standard deviation among donors of the log share of each type, and of the log
        intensity of each programme.
    batch_effect
        Each donor's library misses its own share of each gene's molecules, between 0 and this.
    n_private
        The number of private programmes. The first is the first donor's, and so on in turn.
    condition_effect
        If given, every second donor is "treated", and runs the first activity this many times
        as strongly as a "control" does. With 1 the condition changes nothing.

    Examples
    --------
    >>> import facet_dask as fd
    >>> simulation = fd.Simulation(
    ...     600, 2_000, 3, (15, 250), n_activities=2, n_donors=4, condition_effect=2
    ... )
    >>> adata = simulation.to_anndata()
    >>> list(adata.obs)
    ['cell_type', 'donor', 'condition']
    >>> simulation.names
    ['type0', 'type1', 'type2', 'activity0', 'activity1']
    >>> sorted(simulation.membership.sum().tolist())
    [15, 30, 61, 124, 250]
    >>> changed, treated = simulation.activity["activity0"], adata.obs["condition"] == "treated"
    >>> bool(changed[treated].mean() > changed[~treated].mean())
    True
    """

    n_cells: int
    n_genes: int = 20_000
    n_programmes: int = 12
    genes_per_programme: int | tuple[int, int] = 60
    depth: int = 1_500
    reads_per_molecule: float = 1
    seed: int = 0
    _: KW_ONLY
    n_activities: int = 0
    shared_genes: float = 0
    rare_share: float | None = None
    strength: float = 1
    depth_spread: float = 0.3
    type_depth_spread: float = 0
    n_donors: int = 1
    donor_spread: float = 0.2
    batch_effect: float = 0
    n_private: int = 0
    condition_effect: float | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        if self._sizes.sum() > self.n_genes - self.n_genes // 200:
            raise FacetError(
                f"{len(self.names)} programmes of {self.genes_per_programme} genes do not fit "
                f"into {self.n_genes} genes. Raise `n_genes`, or plant fewer."
            )
        if self.n_donors > self.n_cells:
            raise FacetError("Each donor needs a cell. Raise `n_cells`, or lower `n_donors`.")
        if self.rare_share is not None and self.n_programmes < 2:
            raise FacetError("`rare_share` needs two types or more. Raise `n_programmes`.")
        if self.n_donors < 2 and (self.n_private or self.batch_effect or self.condition_effect):
            raise FacetError(
                "`n_private`, `batch_effect` and `condition_effect` need two donors or more. "
                "Raise `n_donors`."
            )
        if self.condition_effect and not self.n_activities:
            raise FacetError("`condition_effect` changes an activity. Raise `n_activities`.")

    @property
    def names(self) -> list[str]:
        """The programmes' names: identities, then activities, then private programmes."""
        return [
            *_numbered("type", self.n_programmes),
            *_numbered("activity", self.n_activities),
            *_numbered("private", self.n_private),
        ]

    @cached_property
    def programmes(self) -> NDArray[np.intp] | list[NDArray[np.intp]]:
        """Gene positions, strongest first: a row per programme, or a list if sizes differ."""
        n_planted, rng = self._sizes.sum(), self._rng(1)
        # Markers are neither housekeeping genes nor undetectable ones.
        candidates = np.argsort(-self._abundance)[self.n_genes // 200 :][: 2 * n_planted]
        chosen = rng.choice(candidates, n_planted, replace=False)
        genes = np.split(chosen, np.cumsum(self._sizes))[:-1]
        for index in range(self.n_programmes, self.n_programmes + self.n_activities):
            earlier = np.unique(chosen[: self._sizes[:index].sum()])
            count = min(round(self.shared_genes * self._sizes[index]), len(earlier))
            places = rng.choice(self._sizes[index], count, replace=False)
            genes[index][places] = rng.choice(earlier, count, replace=False)
        return genes if np.ndim(self.genes_per_programme) else np.array(genes, np.intp)

    @cached_property
    def membership(self) -> pd.DataFrame:
        """Whether each gene (row) belongs to each programme (column)."""
        belongs = np.zeros((self.n_genes, len(self.names)), bool)
        for index, genes in enumerate(self.programmes):
            belongs[genes, index] = True
        return pd.DataFrame(belongs, _numbered("gene", self.n_genes), self.names)

    @cached_property
    def activity(self) -> pd.DataFrame:
        """The intensity at which each cell (row) runs each programme (column), or 0."""
        blocks = [self._draw_cells(start, self._rng(3, start))[2] for start in self._starts]
        cells = _numbered("cell", self.n_cells)
        return pd.DataFrame(np.vstack(blocks, dtype=np.float32), cells, self.names)

    @cached_property
    def cell_types(self) -> NDArray[np.int32]:
        """Each cell's type, which is the position of its identity among the programmes."""
        shares = np.linspace(2, 1, self._n_types) * self._donor_factors(5, self._n_types)
        if self.rare_share is not None:
            shares[:, -1] = shares[:, :-1].sum(axis=1) * self.rare_share / (1 - self.rare_share)
        rng = self._rng(2)
        types = [
            rng.choice(self._n_types, count, p=row / row.sum())
            for count, row in zip(np.bincount(self._donors), shares, strict=True)
        ]
        return np.concatenate(types).astype(np.int32)

    def annotations(self) -> AnnData:
        """The cells and genes, without counts.

        Returns
        -------
        `obs["cell_type"]`, and `obs["donor"]` and `obs["condition"]` if there are any.
        `var["programme"]` is the position of the first programme that has the gene, or -1.
        """
        programme = np.full(self.n_genes, -1)
        for index, genes in reversed(list(enumerate(self.programmes))):
            programme[genes] = index
        labels = {"cell_type": (self.cell_types, _numbered("type", self._n_types))}
        if self.n_donors > 1:
            labels["donor"] = self._donors, _numbered("donor", self.n_donors)
        if self.condition_effect:
            labels["condition"] = self._donors % 2, ["control", "treated"]
        return AnnData(
            obs=pd.DataFrame(
                {name: pd.Categorical.from_codes(*coded) for name, coded in labels.items()},
                index=_numbered("cell", self.n_cells),
            ),
            var=pd.DataFrame({"programme": programme}, index=_numbered("gene", self.n_genes)),
        )

    def blocks(self) -> Iterator[sparse.csr_matrix]:
        """The counts, a few thousand cells at a time."""
        starts, threads = self._starts, local_threads()
        _ = self.cell_types  # Drawn once here, and not by each thread.
        with ThreadPoolExecutor(threads) as pool:
            for first in range(0, len(starts), 4 * threads):  # A few at a time bounds the memory.
                yield from pool.map(self._counts, starts[first : first + 4 * threads])

    def to_anndata(self) -> AnnData:
        """The whole data set in memory: :meth:`annotations`, with the counts in `X`."""
        adata = self.annotations()
        adata.X = sparse.vstack(list(self.blocks()), format="csr")
        return adata

    def write(self, path: str | os.PathLike[str]) -> None:
        """Stream the data set into a Zarr store, as :func:`facet_dask.convert` lays it out.

        Parameters
        ----------
        path
            Where the store goes. It must not exist yet.
        """
        write_store(self.annotations(), self.blocks(), Location.of(path), overwrite=False)

    def recovery(self, loadings: NDArray[np.floating]) -> NDArray[np.float64]:
        """For each planted programme, the share of its genes that lead its best component.

        Parameters
        ----------
        loadings
            Genes × components, such as `adata.varm["facet"]`.

        Returns
        -------
        A number between 0 and 1 for each of :attr:`names`.
        """
        ranked = np.argsort(-np.abs(loadings), axis=0).T
        return np.array(
            [
                max(np.isin(genes, found[: len(genes)]).mean() for found in ranked)
                for genes in self.programmes
            ]
        )

    def _check_numbers(self) -> None:
        for name in ("n_cells", "n_genes", "depth", "n_donors"):
            check_count(name, getattr(self, name))
        for name in ("n_programmes", "n_activities", "n_private"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 0:
                raise FacetError(f"`{name}` must be a whole number of 0 or more, not {value!r}.")
        if np.shape(self.genes_per_programme) not in ((), (2,)):
            raise FacetError("`genes_per_programme` must be a size, or the smallest and largest.")
        for size in np.ravel(self.genes_per_programme).tolist():
            check_count("genes_per_programme", size)
        check_positive("strength", self.strength)
        if self.condition_effect is not None:
            check_positive("condition_effect", self.condition_effect)
        limits = dict.fromkeys(("shared_genes", "batch_effect"), 1)
        limits |= dict.fromkeys(("depth_spread", "type_depth_spread", "donor_spread"), 2)
        if self.rare_share is not None:
            limits["rare_share"] = 1
        for name, limit in limits.items():
            if not isinstance(value := getattr(self, name), Real) or not 0 <= float(value) < limit:
                raise FacetError(f"`{name}` must be at least 0 and below {limit}, not {value!r}.")

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *stream])

    @property
    def _n_types(self) -> int:
        return max(1, self.n_programmes)

    @property
    def _starts(self) -> range:
        """The first cell of each block."""
        rows = max(1, min(_MOLECULES_PER_BLOCK // self.depth, (2**31 - 1) // self.n_genes))
        return range(0, self.n_cells, rows)

    @cached_property
    def _sizes(self) -> NDArray[np.intp]:
        smallest, largest = np.broadcast_to(self.genes_per_programme, 2)
        sizes = np.geomspace(smallest, largest, len(self.names)).round().astype(np.intp)
        return self._rng(4).permutation(sizes)

    @cached_property
    def _molecule_shares(self) -> NDArray[np.float64]:
        """The share of a cell's depth that each programme adds at an intensity of 1."""
        middling = np.sqrt(np.prod(np.broadcast_to(self.genes_per_programme, 2)))
        return _PROGRAMME_SHARE * self.strength * np.sqrt(self._sizes / middling)

    @cached_property
    def _donors(self) -> NDArray[np.int32]:
        return (np.arange(self.n_cells) * self.n_donors // self.n_cells).astype(np.int32)

    def _donor_factors(self, stream: int, count: int) -> NDArray[np.float64]:
        spread = self.donor_spread if self.n_donors > 1 else 0
        return self._rng(stream).lognormal(0, spread, (self.n_donors, count))

    @cached_property
    def _donor_intensities(self) -> NDArray[np.float64]:
        """How strongly each donor (row) runs each programme (column)."""
        factors = self._donor_factors(6, len(self.names))
        if self.condition_effect:
            factors[1::2, self.n_programmes] *= self.condition_effect
        owners = np.arange(self.n_private) % self.n_donors
        factors[:, self.n_programmes + self.n_activities :] *= (
            np.arange(self.n_donors)[:, None] == owners
        )
        return factors

    @cached_property
    def _active_shares(self) -> NDArray[np.float64]:
        """The share of each type's cells (row) in which each activity (column) runs."""
        shares = np.zeros((self._n_types, self.n_activities + self.n_private))
        shares[: max(2, self._n_types // 2)] = _ACTIVE_SHARE
        return self._rng(7).permuted(shares, axis=0)

    @cached_property
    def _captured(self) -> NDArray[np.float32]:
        """The chance that each donor's library (row) catches a molecule of each gene (column)."""
        missed = self._rng(8).uniform(0, self.batch_effect, (self.n_donors, self.n_genes))
        return (1 - missed).astype(np.float32)

    @cached_property
    def _abundance(self) -> NDArray[np.float64]:
        rank = self._rng(0).permutation(self.n_genes)
        return (rank + 8.0) ** -1.1

    @cached_property
    def _background(self) -> NDArray[np.int32]:
        """The gene at each quantile of abundance: a draw is then one look-up."""
        edges = np.cumsum(self._abundance) / self._abundance.sum()
        return np.searchsorted(edges, (np.arange(_QUANTILES) + 0.5) / _QUANTILES).astype(np.int32)

    def _draw_cells(
        self, start: int, rng: np.random.Generator
    ) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.float64]]:
        """The depth, the number of background molecules and the activity of a block's cells."""
        rows = slice(start, start + self._starts.step)
        types = self.cell_types[rows]
        depth = self.depth * rng.lognormal(0, self.depth_spread, len(types))
        depth *= self._rng(9).lognormal(0, self.type_depth_spread, self._n_types)[types]
        depth /= 1 - self.batch_effect / 2  # Makes up for the molecules that will be missed.
        n_background = rng.poisson(_BACKGROUND_SHARE * depth)
        is_of_type = types[:, None] == np.arange(self.n_programmes)
        identities = is_of_type * rng.gamma(6, 1 / 6, (len(types), 1))
        shares = self._active_shares[types]
        activities = (rng.random(shares.shape) < shares) * rng.uniform(*_ACTIVE_RANGE, shares.shape)
        activity = np.hstack([identities, activities]) * self._donor_intensities[self._donors[rows]]
        return depth, n_background, activity

    def _draw_planted(
        self, depth: NDArray[np.float64], activity: NDArray[np.float64], rng: np.random.Generator
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The cell and the gene of each molecule that the programmes add."""
        cells, running = np.nonzero(activity)
        counts = rng.poisson(
            self._molecule_shares[running] * depth[cells] * activity[cells, running]
        )
        programme = np.repeat(running, counts)
        # The power makes a programme's first genes stronger than its last.
        member = (rng.random(len(programme)) ** 1.4 * self._sizes[programme]).astype(np.intp)
        genes = np.concatenate([[], *self.programmes]).astype(np.int32)
        firsts = np.cumsum(self._sizes) - self._sizes
        return np.repeat(cells.astype(np.int32), counts), genes[firsts[programme] + member]

    def _draw_molecules(self, start: int, rng: np.random.Generator) -> NDArray[np.int32]:
        """The position of each molecule in its block, counted row by row."""
        depth, n_background, activity = self._draw_cells(start, rng)
        cells, genes = self._draw_planted(depth, activity, rng)
        width = np.int32(self.n_genes)
        background = self._background[rng.integers(_QUANTILES, None, n_background.sum(), np.int32)]
        background += np.repeat(np.arange(len(depth), dtype=np.int32) * width, n_background)
        positions = np.concatenate([background, cells * width + genes])
        if not self.batch_effect:
            return positions
        chances = self._captured[self._donors[start:][positions // width], positions % width]
        return positions[rng.random(len(chances), np.float32) < chances]

    def _counts(self, start: int) -> sparse.csr_matrix:
        rng, n_cells = self._rng(3, start), min(self._starts.step, self.n_cells - start)
        positions, counts = np.unique(self._draw_molecules(start, rng), return_counts=True)
        if self.reads_per_molecule > 1:
            counts = np.ceil(counts * self.reads_per_molecule * rng.lognormal(0, 1, len(counts)))
        offsets = np.searchsorted(positions, np.arange(n_cells + 1) * self.n_genes)
        return sparse.csr_matrix(
            (counts.astype(np.float32), positions % self.n_genes, offsets),
            shape=(n_cells, self.n_genes),
        )


def _numbered(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(count)]
