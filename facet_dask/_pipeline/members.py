"""The pass that relates every gene to every programme's activity."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from facet_dask._core.membership import Products, is_considerable, upper_tail
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.design import InverseGram
from facet_dask._engine.engine import Engine
from facet_dask._engine.job import BlockView
from facet_dask._engine.memory import SLAB_VALUES, MemoryEstimate
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.expression import Transform
from facet_dask._pipeline.depth import N_DEPTH_TERMS, depth_terms
from facet_dask._pipeline.levels import sums_by_slab

_CELLS_AT_ONCE = 2**15
# The arrays of genes × programmes that testing holds at once.
_TESTING_ARRAYS = 20


@dataclass(frozen=True, eq=False)
class MemberSweep(Sweep):
    """Products of all genes y, the model's genes b, the design D, and P: bW and the depth terms."""

    name = "members"
    expressed: Transform
    own: Transform
    weights: Floats
    n_terms: int

    @property
    def n_genes(self) -> int:
        return self.expressed.n_columns

    @property
    def _takes_slabs(self) -> bool:
        """Whether Dᵀy is too large for this pass, and so has passes of its own."""
        return self.n_terms > 1 and self.n_terms * self.n_genes > SLAB_VALUES

    @property
    def estimate(self) -> MemoryEstimate:
        testing = 8 * _TESTING_ARRAYS * self.n_genes * self.weights.shape[1]
        of_a_block = 8 * self.n_genes * products.padded_width(self.weights.shape[1] + N_DEPTH_TERMS)
        own = MemoryEstimate(
            self.nbytes,
            5 * self.nbytes + testing,
            once=not self._takes_slabs,
            per_thread=of_a_block,
        )
        slabs = MemoryEstimate.of_slabs(self.n_terms * self.n_genes)
        return own | slabs.beside(2 * self.nbytes)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        n_own, width = len(self.weights), self.weights.shape[1] + N_DEPTH_TERMS
        shapes: dict[str, tuple[int, ...]] = {
            "yb": (n_own,),
            "terms": (self.n_terms + width, width),
        }
        for name, count in (("y", self.n_genes), ("b", n_own)):
            shapes[f"{name}P"] = count, width
            shapes[f"D{name}"], shapes[f"{name} powers"] = (self.n_terms, count), (count, 4)
        if self._takes_slabs or self.n_terms == 1:
            del shapes["Dy"]
        return shapes

    @cached_property
    def _padded(self) -> Floats:
        return products.pad(self.weights, self.own.dtype)

    def add(self, partial: Partial, view: BlockView) -> None:
        counts, design = view.counts(), view.design(view.rows)
        y, b = (how.apply(counts, view.rows) for how in (self.expressed, self.own))
        activity = products.multiply(b, self._padded)[:, : self.weights.shape[1]]
        terms = np.hstack([activity, depth_terms(counts, view.rows)])
        partial["terms"] += np.vstack([design.T @ terms, terms.T @ terms])
        for name, block in (("y", y), ("b", b)):
            with_terms = partial[f"{name}P"]
            with_terms += products.transposed_product(block, terms, len(with_terms))
            if f"D{name}" in partial:
                products.add_design_products(block, design, partial[f"D{name}"])
            products.add_powers(block.indices, block.values, partial[f"{name} powers"])
        products.add_paired_products(y, self.own.genes, b, partial["yb"])

    def measure(self, engine: Engine, inverse: InverseGram, n_cells: int) -> MemberEvidence:
        """What is left once the design and depth are regressed out."""
        sums, count, genes = engine.run(self), self.weights.shape[1], self.own.genes
        with_design, own = np.split(sums["terms"], [self.n_terms])
        predicted = inverse @ with_design
        own = own - with_design.T @ predicted
        scale = np.sqrt(np.where(own.diagonal() > 1e-10 * own.trace(), own.diagonal(), np.inf))[
            count:
        ]
        depth = np.linalg.pinv(own[count:, count:] / np.outer(scale, scale), 1e-10) / np.outer(
            scale, scale
        )
        y, b = sums["yP"], sums["bP"] - sums["Db"].T @ predicted
        (detected, total, squares, cubes), regression = sums["y powers"].T, inverse @ sums["Db"]
        bb = sums["b powers"][:, 2] - np.einsum("tg,tg->g", regression, sums["Db"])
        yy, yb = squares.copy(), sums["yb"]
        for slab, by_design in self._design_products(engine, sums):
            y[slab] -= by_design.T @ predicted
            yy[slab] -= np.einsum("tg,tg->g", inverse @ by_design, by_design)
            inside = np.flatnonzero((slab.start <= genes) & (genes < slab.stop))
            paired = by_design[:, genes[inside] - slab.start], regression[:, inside]
            yb[inside] -= np.einsum("tg,tg->g", *paired)

        def with_activity(rows: Floats) -> Floats:
            return rows[:, :count] - rows[:, count:] @ depth @ own[count:, :count]

        def by_depth(left: Floats, right: Floats) -> Floats:
            return (left[:, count:] @ depth * right[:, count:]).sum(axis=1)

        yy -= by_depth(y, y)
        found = Products(
            aa=with_activity(own[:count]),
            ya=with_activity(y),
            yy=np.where(yy > 1e-10 * squares, yy, 0),
            own_genes=genes,
            weights=self.weights,
            ba=with_activity(b),
            bb=bb - by_depth(b, b),
            yb=yb - by_depth(y[genes], b),
            freedom=max(n_cells - self.n_terms - len(own), 1),
        )
        return MemberEvidence(found, _skewness(total, squares, cubes, n_cells), detected, n_cells)

    def _design_products(self, engine: Engine, sums: Partial) -> Iterable[tuple[slice, Floats]]:
        """Dᵀy, for a slab of the genes at a time."""
        if self.n_terms == 1:  # The intercept's products are the sums.
            return [(slice(0, self.n_genes), sums["y powers"][None, :, 1])]
        if not self._takes_slabs:
            return [(slice(0, self.n_genes), sums["Dy"])]
        return ((slab, found["design"][0]) for slab, found in sums_by_slab(engine, self.expressed))


@dataclass(frozen=True)
class MemberEvidence:
    """The products, and the skewness of each gene and the number of cells that have it."""

    products: Products
    skewness: Floats
    detected: Floats
    n_cells: int

    def test(self, activity: NDArray[Any], tested: Mask, *, signed: bool) -> MemberTests:
        """Some genes against every programme. If those are `signed`, members have either sign."""
        from scipy.stats import false_discovery_control  # Slow to import.

        effects, t = self.products.regress()
        signs, fdr = np.sign(t) if signed else np.ones(t.shape), np.ones(t.shape)
        skewness = np.outer(self.skewness, _skewness_of_unique_parts(activity, self.products.aa))
        tails = upper_tail((signs * t)[tested], (signs * skewness)[tested] / np.sqrt(self.n_cells))
        tails = np.maximum(tails, self._least_p_values()[tested, None])
        p_values = np.minimum(tails * (1 + signed), 1)
        fdr[tested] = false_discovery_control(p_values.ravel()).reshape(p_values.shape)
        return MemberTests(effects, t, fdr, signs)

    def _least_p_values(self) -> Floats:
        """The chance that the few cells that have a gene are any given ones."""
        n, k = self.n_cells, self.detected
        chance = np.exp(gammaln(k + 1) + gammaln(n - k + 1) - gammaln(n + 1))
        return np.where(2 * k < n, chance, 0)


@dataclass(frozen=True)
class MemberTests:
    """Arrays of genes × programmes."""

    effects: Floats
    t: Floats
    fdr: Floats
    signs: Floats

    def members(self, max_fdr: float, min_effect: float) -> tuple[Indices, Indices]:
        """Genes and their programmes: by programme, and then from the strongest down."""
        passed = is_considerable(self.signs * self.effects, self.fdr <= max_fdr, min_effect)
        genes, programmes = np.nonzero(passed)
        order = np.lexsort((-np.abs(self.t[genes, programmes]), programmes))
        return genes[order], programmes[order]


def _skewness_of_unique_parts(activity: NDArray[Any], products: Floats) -> Floats:
    """Of what each programme's activity has beyond the others', which is what its t rests on."""
    mean, unique = activity.mean(axis=0, dtype=np.float64), np.linalg.pinv(products, 1e-10)
    sums = np.zeros((3, activity.shape[1]))
    for start in range(0, len(activity), _CELLS_AT_ONCE):
        parts = (activity[start : start + _CELLS_AT_ONCE] - mean) @ unique
        squares = parts * parts
        sums += parts.sum(axis=0), squares.sum(axis=0), (squares * parts).sum(axis=0)
    return _skewness(sums[0], sums[1], sums[2], len(activity))


def _skewness(total: Floats, squares: Floats, cubes: Floats, n_cells: int) -> Floats:
    mean = total / n_cells
    variance = squares / n_cells - mean**2
    third = cubes / n_cells - 3 * mean * variance - mean**3
    return third / np.where(variance > 1e-10 * mean**2, variance, np.inf) ** 1.5
