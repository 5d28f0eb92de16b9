"""Refits on disjoint halves of the cells, from Gram matrices gathered by fold in one pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.choosing import find_programmes
from facet_dask._core.components import added_variance
from facet_dask._core.covariance import DenseCovariance
from facet_dask._core.geometry import Vectors
from facet_dask._core.method import Method
from facet_dask._core.noise import Evidence
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import local_threads
from facet_dask._options.table import MAX_DENSE_GENES, Resources
from facet_dask._pipeline.covariance import FoldGrams
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.prepare import expected_genes, prepare
from facet_dask._pipeline.statistics import Preprocessing, Statistics
from facet_dask._process.progress import track
from facet_dask.errors import FacetError, warn

_T = TypeVar("_T")
_FOLDS = 8
_LOPSIDED = 0.9
_MIN_STRIPES_PER_FOLD = 64
# A refit is compared with others at two or three digits.
_REFIT_TOL = 1e-4


def striped_folds(data: Dataset, rng: np.random.Generator) -> NDArray[Any]:
    """Deal short runs of cells to the folds, so that sorted data is spread evenly.

    Runs, and not single cells, keep each fold's share of a block large enough to be fast.
    """
    chosen = data.cells.chosen(0, data.source.shape[0])
    length = int(np.clip(len(chosen) // (_FOLDS * _MIN_STRIPES_PER_FOLD * 2), 1, 1024))
    rounds = np.tile(np.arange(_FOLDS, dtype=np.int8), (len(chosen) // (length * _FOLDS) + 1, 1))
    folds = np.zeros(data.source.shape[0], np.int8)
    folds[chosen] = np.repeat(rng.permuted(rounds, axis=1), length)[: len(chosen)]
    return folds


def grouped_folds(data: Dataset, groups: NDArray[Any]) -> NDArray[Any]:
    """Put each group whole into one fold, largest first, keeping the folds even."""
    sizes = np.bincount(groups[data.cells.chosen(0, len(groups))], minlength=groups.max() + 1)
    if np.count_nonzero(sizes) < 2:
        raise FacetError("`groupby` must have at least two groups among the fitted cells.")
    if (share := sizes.max() / sizes.sum()) > _LOPSIDED:
        warn(
            f"One group of `groupby` holds {share:.0%} of the cells, so the other half is small "
            "and programmes look unstable. Choose a finer column, or none."
        )
    filled, fold_of = (
        np.zeros(min(_FOLDS, int(np.count_nonzero(sizes)))),
        np.zeros(len(sizes), np.int8),
    )
    for group in np.argsort(-sizes, kind="stable"):
        fold_of[group] = filled.argmin()
        filled[fold_of[group]] += sizes[group]
    return np.asarray(fold_of[groups])


@dataclass(frozen=True)
class Half:
    """Some folds, and the genes that they select, as positions among those of `sums`."""

    sums: FoldGrams
    folds: tuple[int, ...]
    genes: Indices
    rescale: Floats

    def covariance(self, folds: tuple[int, ...] | None = None) -> DenseCovariance:
        """Of this half's genes on its own scale: in its cells, or in those of other folds."""
        found = self.sums.covariance(folds or self.folds, self.genes)
        factors = self.rescale.astype(found.matrix.dtype)
        depth = found.depth_factor() * self.rescale[:, None]
        return replace(found, matrix=found.matrix * np.outer(factors, factors), depth=depth)

    @property
    def n_cells(self) -> int:
        return len(self.sums.cells_of(self.folds))

    def fit(self, covariance: DenseCovariance, method: Method) -> tuple[Floats, Mask]:
        """Loadings on this half's genes, zero past its rank, and which stand above noise."""
        quick = replace(method, route="gram", tol=max(method.tol, _REFIT_TOL))
        solution = find_programmes(covariance, quick, self.n_cells)
        missing = 0, method.n_comps - len(solution.margins)
        above_noise = Evidence.of(solution, self.n_cells).above_noise
        return np.pad(solution.components.loadings, ((0, 0), missing)), np.pad(above_noise, missing)

    def widen(self, loadings: Floats) -> Floats:
        """Loadings with a row for each gene that any half selected."""
        wide = np.zeros((self.sums.whole.n_genes, loadings.shape[1]))
        wide[self.genes] = loadings
        return wide


def check_halves(data: Dataset, preprocessing: Preprocessing) -> None:
    """Refuse data that have too many genes or too few cells."""
    if (n_genes := expected_genes(data, preprocessing)) > MAX_DENSE_GENES:
        raise FacetError(
            f"Refitting on halves takes at most {MAX_DENSE_GENES:,} genes, not {n_genes:,}. "
            "Give `n_top_genes` a smaller number."
        )
    if data.n_cells < 2 * _FOLDS:
        raise FacetError(f"Refitting on halves needs at least {2 * _FOLDS} cells.")


@dataclass(frozen=True)
class Halves:
    """The halves of some splits, each beside its complement, and the genes that any selected."""

    genes: Indices
    halves: list[Half]

    def map(self, work: Callable[[Half, Half], _T]) -> list[tuple[_T, _T]]:
        """Call `work` on each half and its complement. The results come in pairs."""
        others, results = [self.halves[number ^ 1] for number in range(len(self.halves))], []
        with ThreadPoolExecutor(local_threads()) as pool, track("refits", len(others)) as advance:
            for result in pool.map(work, self.halves, others):
                results.append(result)
                advance(1)
        return list(zip(results[::2], results[1::2], strict=True))


@contextmanager
def split_in_halves(
    data: Dataset,
    preprocessing: Preprocessing,
    resources: Resources,
    *,
    folds: NDArray[Any],
    n_splits: int,
    rng: np.random.Generator,
    check: Callable[[Statistics], None] = lambda _: None,
) -> Iterator[Halves]:
    """Up to `n_splits` different splits. `check` may refuse the data after the first pass."""
    check_halves(data, preprocessing)
    n_folds = int(folds.max()) + 1
    data = replace(data, cells=replace(data.cells, folds=folds, n_folds=n_folds))
    memberships = [side for split in _splits(n_folds, n_splits, rng) for side in split]
    needs = partial(MemoryEstimate.of_gram, n_folds=n_folds)
    with prepare(data, preprocessing, needs, resources) as ready:
        check(statistics := ready.statistics)
        parts = [statistics.within(side, data.cells.n_batches) for side in memberships]
        selections = [part.select(ready.data.eligible, data.forced) for part in parts]
        if min(map(len, selections)) == 0:
            raise FacetError("No gene varies in one half of the cells. More cells are needed.")
        union = np.unique(np.concatenate(selections))
        sums = ready.covariance(union, tracks_depth=True).fold_grams(n_folds)
        halves = []
        for side, part, genes in zip(memberships, parts, selections, strict=True):
            places = np.searchsorted(union, genes)
            own = np.sqrt(part.moments[:, genes].pooled().variance())
            rescale = sums.whole.transform.deviation[places] / own
            halves.append(Half(sums, side, places, rescale if preprocessing.scale else own / own))
        yield Halves(union, halves)


def _splits(n_folds: int, count: int, rng: np.random.Generator) -> list[list[tuple[int, ...]]]:
    splits = []
    for side in combinations(range(n_folds), n_folds // 2):
        if 0 in side or n_folds % 2:  # The others are these splits again, turned round.
            splits.append([side, tuple(sorted(set(range(n_folds)) - set(side)))])
    return [splits[number] for number in rng.permutation(len(splits))[:count]]


def explained_share(covariance: DenseCovariance, loadings: Floats) -> float:
    """The share of the variance that the scores of fixed loadings explain."""
    _, variances = added_variance(Vectors.from_coef(covariance, loadings))
    return float(variances.sum() / covariance.diagonal().sum())
