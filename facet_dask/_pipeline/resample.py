"""Refits on disjoint halves of the cells, from Gram matrices.

They are gathered by fold, for every gene that any half selects. Where those sums would be too
large, each half has a pass of its own. That depends on the data alone, never on the memory.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.choosing import MAX_CANDIDATES, find_programmes
from facet_dask._core.components import added_variance
from facet_dask._core.covariance import DenseCovariance
from facet_dask._core.geometry import Vectors
from facet_dask._core.method import Method
from facet_dask._core.noise import Evidence
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import RESERVE, Allowance, make_plan
from facet_dask._kernels.compile import kernel_scope
from facet_dask._options.table import MAX_DENSE_GENES, Resources
from facet_dask._pipeline.covariance import FoldGrams, StreamedCovariance
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.levels import within_batches
from facet_dask._pipeline.prepare import Prepared, expected_genes, prepare
from facet_dask._pipeline.statistics import Preprocessing, Statistics
from facet_dask._process.progress import track
from facet_dask.errors import FacetError, warn

_T = TypeVar("_T")
_FOLDS, _USUAL_REFITS = 8, 20
_LOPSIDED = 0.9
_MIN_STRIPES_PER_FOLD = 64
# A refit is compared with others at two or three digits.
_REFIT_TOL = 1e-4
# Sums by fold are kept for at most this multiple of a half's genes, and this many values.
_WIDEST_UNION, _MOST_FOLD_VALUES = 2.5, 2**25
_SMALL_UNION, _USUAL_UNION = 1_000, 3
_THREAD_BYTES = 10_000_000  # Its stack, and what BLAS and the allocator keep for it.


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
    """Some folds, and the genes that they select, as positions among those of `whole`."""

    whole: StreamedCovariance
    sums: FoldGrams | None
    folds: tuple[int, ...]
    genes: Indices
    rescale: Floats
    gathered: Mapping[tuple[int, ...], DenseCovariance] = field(default_factory=dict)

    def covariance(self, folds: tuple[int, ...] | None = None) -> DenseCovariance:
        """Of this half's genes on its own scale: in its cells, or in those of other folds."""
        folds = folds or self.folds
        if folds in self.gathered:
            return self.gathered[folds]
        found = (
            self.sums.covariance(folds, self.genes)
            if self.sums
            else self.whole.restrict(self.genes).among(folds)
        )
        factors = self.rescale.astype(found.matrix.dtype)
        for along in (factors, factors[:, None]):
            np.multiply(found.matrix, along, out=found.matrix)
        return replace(found, depth=found.depth_factor() * self.rescale[:, None])

    def after_passes(self, sides: Sequence[Half]) -> Half:
        """This half, with no pass left to make for its covariance in the cells of `sides`."""
        if self.sums:
            return self
        return replace(self, gathered={side.folds: self.covariance(side.folds) for side in sides})

    @property
    def n_cells(self) -> int:
        return len(self.whole.cells_of(self.folds))

    def fit(self, covariance: DenseCovariance, method: Method) -> tuple[Floats, Mask]:
        """Loadings on this half's genes, zero past its rank, and which stand above noise."""
        quick = replace(method, route="gram", tol=max(method.tol, _REFIT_TOL))
        solution = find_programmes(covariance, quick, self.n_cells)
        missing = 0, method.n_comps - len(solution.margins)
        above_noise = Evidence.of(solution, self.n_cells).above_noise
        return np.pad(solution.components.loadings, ((0, 0), missing)), np.pad(above_noise, missing)

    def widen(self, loadings: Floats) -> Floats:
        """Loadings with a row for each gene that any half selected."""
        wide = np.zeros((self.whole.n_genes, loadings.shape[1]))
        wide[self.genes] = loadings
        return wide


@dataclass(frozen=True)
class _Sizes:
    """What refits need, which is known before the halves have selected their genes."""

    data: Dataset
    n_genes: int
    n_halves: int
    n_comps: Sequence[int]  # Of each fit of a half.
    n_union: int = 0  # The genes that any half selects, once they are known.

    @property
    def widest_by_fold(self) -> int:
        """The most genes for which sums are kept by fold."""
        n_folds, width = self.data.cells.n_folds, self.data.cells.design.width
        fitting = math.sqrt(width**2 + 2 * _MOST_FOLD_VALUES / n_folds) - width
        worthwhile = max(_WIDEST_UNION * self.n_genes, _SMALL_UNION)
        return int(min(fitting, worthwhile, self.data.n_candidates))

    @property
    def refit(self) -> int:
        """One thread's bytes: the sums of its folds, two covariances, and the solver."""
        solver = MemoryEstimate.of_solver(self.n_genes, Method.among({}, n_comps=max(self.n_comps)))
        solver = solver.with_design(self.data.cells)
        return solver.driver + 3 * solver.partial // 2 + 32 * self.data.shape[0] + _THREAD_BYTES

    @property
    def results(self) -> int:
        """The bytes of every half's loadings, and of a matched copy."""
        n_union = self.n_union or min(_USUAL_UNION * self.n_genes, self.data.n_candidates)
        return 16 * self.n_halves * n_union * sum(self.n_comps)

    @property
    def estimate(self) -> MemoryEstimate:
        cells, n_genes = self.data.grouped_cells, self.widest_by_fold
        by_fold = 8 * cells.n_folds * n_genes * (n_genes // 2 + cells.design.width)
        moments = MemoryEstimate.of_statistics(self.data.shape[1], 2 * cells.n_batches).partial
        gram = MemoryEstimate.of_gram(max(n_genes, self.n_genes)).with_design(cells)
        # Refits from sums by fold start when the passes are over, and so reuse a buffer's room.
        refits = max(self.refit + self.results - min(gram.partial, by_fold), 0)
        return MemoryEstimate(partial=gram.partial, driver=by_fold + refits + moments)


def _sizes(
    data: Dataset, preprocessing: Preprocessing, n_halves: int, n_comps: Sequence[int]
) -> _Sizes:
    """Refuses data that have too many genes or too few cells."""
    if (n_genes := expected_genes(data, preprocessing)) > MAX_DENSE_GENES:
        raise FacetError(
            f"Refitting on halves takes at most {MAX_DENSE_GENES:,} genes, not {n_genes:,}. "
            "Give `n_top_genes` a smaller number."
        )
    if data.n_cells < 2 * _FOLDS:
        raise FacetError(f"Refitting on halves needs at least {2 * _FOLDS} cells.")
    return _Sizes(data, n_genes, n_halves, n_comps)


def check_halves(
    data: Dataset,
    preprocessing: Preprocessing,
    resources: Resources | None = None,
    method: Method | None = None,
) -> None:
    """Refuse before a fit what its stability would refuse afterwards, when its scores are held."""
    data = replace(data, cells=replace(data.cells, n_folds=_FOLDS))
    n_comps = MAX_CANDIDATES if method is None or method.chooses_number else method.n_comps
    sizes = _sizes(data, preprocessing, _USUAL_REFITS, [n_comps])
    if resources and method:
        result = 8 * (sum(data.shape) * method.n_comps + data.cells.design.width * sizes.n_genes)
        # By then the process also holds much of what a plan's reserve is for.
        make_plan(data.source, data.whole_job(sizes.estimate).beside(result + RESERVE), resources)


@dataclass(frozen=True)
class Halves:
    """The halves of some splits, each beside its complement, and the genes that any selected."""

    genes: Indices
    halves: list[Half]
    threads: int

    def map(
        self, work: Callable[[Half, Half], _T], *, held_out: bool = False
    ) -> list[tuple[_T, _T]]:
        """Call `work` on each half and its complement. The results come in pairs.

        With `held_out`, it may also ask for a half's covariance in the complement's cells.
        """
        running: deque[Future[_T]] = deque()
        results: list[_T] = []

        def refit(half: Half, other: Half) -> _T:
            with kernel_scope():
                return work(half, other)

        def wait_until(n_running: int) -> None:
            while len(running) > n_running:
                results.append(running.popleft().result())
                advance(1)

        with ThreadPoolExecutor(self.threads) as pool, track("refits", len(self.halves)) as advance:
            for number, half in enumerate(self.halves):
                other = self.halves[number ^ 1]
                wait_until(self.threads - 1)
                sides = [half, other] if held_out else [half]
                running.append(pool.submit(refit, half.after_passes(sides), other))
            wait_until(0)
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
    n_comps: Sequence[int] = (MAX_CANDIDATES,),
    check: Callable[[Statistics], None] = lambda _: None,
) -> Iterator[Halves]:
    """Up to `n_splits` different splits, with room to fit each half with each of `n_comps`.

    `check` may refuse the data after the first pass.
    """
    n_folds = int(folds.max()) + 1
    data = replace(data, cells=replace(data.cells, folds=folds, n_folds=n_folds))
    memberships = [side for split in _splits(n_folds, n_splits, rng) for side in split]
    sizes = _sizes(data, preprocessing, len(memberships), n_comps)
    with prepare(data, preprocessing, lambda _: sizes.estimate, resources) as ready:
        check(ready.statistics)
        selections = [_select(ready, part) for part in _statistics_of(ready, memberships)]
        union = np.unique(np.concatenate([genes for genes, _ in selections]))
        # Scaled values have no ranking, so a half may take more genes than was expected.
        n_genes = max(sizes.n_genes, *(len(genes) for genes, _ in selections))
        sizes = replace(sizes, n_genes=n_genes, n_union=len(union))
        ready.engine.require(data.whole_job(sizes.estimate))
        whole = ready.covariance(union, tracks_depth=True)
        sums = whole.fold_grams(n_folds) if len(union) <= sizes.widest_by_fold else None
        halves = []
        for side, (genes, own) in zip(memberships, selections, strict=True):
            places = np.searchsorted(union, genes)
            rescale = whole.transform.deviation[places] / own if preprocessing.scale else own / own
            halves.append(Half(whole, sums, side, places, rescale))
        passes = 0 if sums else ready.engine.plan.working_memory
        threads = Allowance.here(resources.memory_limit).threads(
            sizes.refit, sizes.results + passes
        )
        yield Halves(union, halves, threads)


def _statistics_of(ready: Prepared, memberships: list[tuple[int, ...]]) -> Iterator[Statistics]:
    """One half at a time, as each has the moments of all its batches."""
    data, statistics = ready.data, ready.statistics
    if data.pools_batches:
        return within_batches(statistics, data, ready.engine, memberships)
    return (statistics.within(side, data.cells.n_batches) for side in memberships)


def _select(ready: Prepared, half: Statistics) -> tuple[Indices, Floats]:
    """A half's genes, and their deviations in it."""
    genes = half.select(ready.data.eligible, ready.data.forced)
    if len(genes) == 0:
        raise FacetError("No gene varies in one half of the cells. More cells are needed.")
    return genes, np.sqrt(half.moments[:, genes].pooled().variance())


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
