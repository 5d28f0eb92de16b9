"""The pass that relates every gene to every programme's activity."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._core.membership import Products
from facet_dask._core.types import Floats
from facet_dask._engine.job import BlockView
from facet_dask._engine.sweep import Partial, Sweep
from facet_dask._kernels import products
from facet_dask._kernels.expression import Transform
from facet_dask._pipeline.depth import N_DEPTH_TERMS, depth_terms

_CELLS_AT_ONCE = 2**15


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

    def shapes(self) -> dict[str, tuple[int, ...]]:
        n_own, width = len(self.weights), self.weights.shape[1] + N_DEPTH_TERMS
        shapes: dict[str, tuple[int, ...]] = {
            "yb": (n_own,),
            "terms": (self.n_terms + width, width),
        }
        for name, count in (("y", self.n_genes), ("b", n_own)):
            shapes[f"{name}P"] = count, products.padded_width(width)
            shapes[f"D{name}"], shapes[f"{name} powers"] = (self.n_terms, count), (count, 3)
        return shapes

    @cached_property
    def _padded(self) -> Floats:
        return products.pad(self.weights)

    def add(self, partial: Partial, view: BlockView) -> None:
        counts, design = view.counts(), view.design(view.rows)
        (y, _), (b, _) = (how.apply(counts, view.rows) for how in (self.expressed, self.own))
        activity = products.multiply(b, self._padded)[:, : self.weights.shape[1]]
        terms = np.hstack([activity, depth_terms(counts, view.rows)])
        partial["terms"] += np.vstack([design.T @ terms, terms.T @ terms])
        for name, block in (("y", y), ("b", b)):
            products.add_transposed(block, products.pad(terms), partial[f"{name}P"])
            products.add_design_products(block, design, partial[f"D{name}"])
            products.add_powers(block.indices, block.values, partial[f"{name} powers"])
        products.add_paired_products(y, self.own.genes, b, partial["yb"])

    def finish(self, sums: Partial, inverse: Floats, n_cells: int) -> tuple[Products, Floats]:
        """What is left once the design and depth are regressed out, and each gene's skewness."""
        count, genes = self.weights.shape[1], self.own.genes
        with_design, own = np.split(sums["terms"], [self.n_terms])
        predicted = inverse @ with_design
        own = own - with_design.T @ predicted
        scale = np.sqrt(np.where(own.diagonal() > 1e-10 * own.trace(), own.diagonal(), np.inf))[
            count:
        ]
        depth = np.linalg.pinv(own[count:, count:] / np.outer(scale, scale), 1e-10) / np.outer(
            scale, scale
        )
        y, b = (sums[f"{n}P"][:, : len(own)] - sums[f"D{n}"].T @ predicted for n in "yb")

        def with_activity(rows: Floats) -> Floats:
            return rows[:, :count] - rows[:, count:] @ depth @ own[count:, :count]

        def paired(raw: Floats, left: Floats, right: Floats, *by_design: Floats) -> Floats:
            by_depth = (left[:, count:] @ depth * right[:, count:]).sum(axis=1)
            return raw - by_depth - (inverse @ by_design[0] * by_design[1]).sum(axis=0)

        (_, squares, cubes), total = sums["y powers"].T, sums["Dy"][0]
        yy = paired(squares, y, y, sums["Dy"], sums["Dy"])
        found = Products(
            aa=with_activity(own[:count]),
            ya=with_activity(y),
            yy=np.where(yy > 1e-10 * squares, yy, 0),
            own_genes=genes,
            weights=self.weights,
            ba=with_activity(b),
            bb=paired(sums["b powers"][:, 1], b, b, sums["Db"], sums["Db"]),
            yb=paired(sums["yb"], y[genes], b, sums["Dy"][:, genes], sums["Db"]),
            freedom=max(n_cells - self.n_terms - len(own), 1),
        )
        return found, _skewness(total, squares, cubes, n_cells)


def skewness_of_unique_parts(activity: NDArray[Any], products: Floats) -> Floats:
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
