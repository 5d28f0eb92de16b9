"""The memory that each stage of a job needs, whatever machine runs it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from facet_dask._core.directions import HISTORY
from facet_dask._core.method import Method
from facet_dask._core.start import KRYLOV_PASSES
from facet_dask._core.subsets import working_set_size
from facet_dask._engine.job import Cells
from facet_dask._kernels.products import padded_width
from facet_dask._options.table import MAX_DENSE_GENES

#: The most sums of levels × genes that one pass gathers, if it takes every gene.
SLAB_VALUES = 2**23


@dataclass(frozen=True)
class MemoryEstimate:
    """What a job needs besides its blocks, in bytes."""

    partial: int = 0  # One buffer of its widest pass.
    driver: int = 0
    streams: bool = False
    route: str = ""
    passes: str = ""
    once: bool = False  # With one pass, nothing is worth caching.
    per_term: int = 0  # What each column of the design adds to a buffer.
    per_thread: int = 0  # What each thread needs of its own.
    n_scores: int = 0  # For each cell.

    @classmethod
    def of_statistics(cls, n_columns: int, n_groups: int) -> MemoryEstimate:
        size = 48 * n_columns * n_groups
        return cls(partial=size, driver=3 * size, per_thread=64 * n_columns)

    @classmethod
    def of_slabs(cls, n_values: int) -> MemoryEstimate:
        """Sums of so many values in all, which are gathered for a slab of the genes at a time."""
        size = 8 * min(n_values, SLAB_VALUES)
        return cls(partial=size, driver=4 * size)

    @classmethod
    def of_scores(cls, n_cells: int, n_comps: int) -> MemoryEstimate:
        """The scores by block and in one piece, and a few numbers for each cell."""
        return cls(driver=8 * n_cells * (n_comps + 4), n_scores=n_comps)

    @classmethod
    def of_gram(cls, n_genes: int, n_folds: int = 1) -> MemoryEstimate:
        row = 8 * n_folds * n_genes
        size = row * n_genes
        return cls(partial=size, driver=size, route="gram", passes="3", per_term=row)

    @classmethod
    def of_solver(cls, n_genes: int, method: Method) -> MemoryEstimate:
        """The route's Gram matrix or products, and the solver's vectors."""
        route, count = method.route_for(n_genes), method.n_comps
        vectors = 16 * n_genes * count
        ascent = vectors * (12 + 2 * HISTORY * (method.solver == "lbfgs"))
        if route == "gram":
            gram = cls.of_gram(n_genes)
            return replace(gram, driver=gram.driver + ascent)
        products, start = 8 * n_genes * padded_width(2 * count), vectors * (2 * KRYLOV_PASSES + 6)
        if route == "stream":
            return cls(products, max(start, ascent), True, route, "about 70", per_term=8 * n_genes)
        active = method.objective(count).penalty.most_active(n_genes)
        gram = cls.of_gram(min(working_set_size(active), MAX_DENSE_GENES, n_genes))
        driver = max(start, gram.driver + 4 * vectors, ascent * (active > MAX_DENSE_GENES))
        return cls(
            max(products, gram.partial), driver, True, route, "8 to 14", per_term=8 * n_genes
        )

    def with_design(self, cells: Cells) -> MemoryEstimate:
        """Add DᵀM, its regression and their copies, and the arrays that inverting DᵀD takes."""
        products = cells.design.width * self.per_term
        driver = self.driver + 5 * products + cells.design.inverting_bytes(cells.mask)
        return replace(self, partial=self.partial + products, driver=driver)

    def beside(self, size: int) -> MemoryEstimate:
        """With so many more bytes, which the driver keeps meanwhile."""
        return replace(self, driver=self.driver + size)

    def __or__(self, other: MemoryEstimate) -> MemoryEstimate:
        """The needs of two stages, one after the other. The first describes the job."""
        return replace(
            self,
            partial=max(self.partial, other.partial),
            driver=max(self.driver, other.driver),
            per_thread=max(self.per_thread, other.per_thread),
            n_scores=max(self.n_scores, other.n_scores),
        )
