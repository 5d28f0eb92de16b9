"""What kind of values a matrix holds, judged block by block."""

from __future__ import annotations

from itertools import islice, pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from facet_dask._kernels.block import Block
from facet_dask.errors import FacetError

Kind: TypeAlias = Literal["counts", "logged", "scaled", "unclear"]

LINEAR_KINDS = frozenset({"counts", "unclear"})
_LARGEST_LOGARITHM = 20
_GLANCE, _STRIDE, _DEPTH_CELLS = 1_000, 37, 8


class ValueKinds(NamedTuple):
    """The number of cells in blocks of each kind, and sums over blocks that give `depth`."""

    whole: float = 0  # Low whole numbers, but too few ones for counts: they may be logarithms.
    counts: float = 0
    unclear: float = 0
    logged: float = 0
    shifted: float = 0  # Mostly positive: batch-corrected logarithms, or unusual scaled cells.
    scaled: float = 0
    of_known_depth: float = 0
    summed_depth: float = 0

    @classmethod
    def of(cls, block: Block) -> ValueKinds:
        values, n_cells = block.values, block.n_rows
        is_float = values.dtype.kind == "f"
        if is_float and values.min(initial=0) < 0:
            some = values[::_STRIDE]
            is_centred = 2 * some.sum() < np.abs(some).sum()
            return cls(scaled=n_cells) if is_centred else cls(shifted=n_cells)
        largest = values.max(initial=0)
        if is_float and any((part != np.rint(part)).any() for part in (values[:_GLANCE], values)):
            if largest > _LARGEST_LOGARITHM:
                return cls(unclear=n_cells)
            depth = _depth(block)
            known = n_cells if depth else 0
            return cls(logged=n_cells, of_known_depth=known, summed_depth=known * depth)
        if largest > _LARGEST_LOGARITHM or 4 * np.count_nonzero(values == 1) > len(values):
            return cls(counts=n_cells)
        return cls(whole=n_cells if largest else 0)

    @property
    def depth(self) -> float:
        """The total to which logged cells were normalised, or 0 if they do not show one."""
        known = self.kind == "logged" and 2 * self.of_known_depth > self.logged
        return self.summed_depth / self.of_known_depth if known else 0.0

    @property
    def kind(self) -> Kind:
        """Of all the values together."""
        if self.scaled or self.shifted:
            return "scaled"
        if self.unclear or (self.counts and self.logged):
            return "unclear"
        return "logged" if self.logged else "counts"

    @property
    def possible_kinds(self) -> set[str]:
        return {"logged", "scaled"} if self.shifted and not self.scaled else {self.kind}

    def refuse_mixture(self) -> None:
        """Stacked files may be at different stages of preprocessing."""
        stages = {
            "counts": self.counts + self.unclear,
            "logged values": self.logged + (0 if self.scaled else self.shifted),
            "scaled values": self.scaled + (self.shifted if self.scaled else 0),
        }
        if len(found := [f"{name} in about {n:,.0f} cells" for name, n in stages.items() if n]) > 1:
            raise FacetError(
                f"The matrix mixes {' and '.join(found)}. If it was put together from several "
                "files, take the counts of each, with `layer` or `use_raw`. Pass normalize=True if "
                "all are counts, with fractions, or normalize=False if all are on one log scale."
            )


def _depth(block: Block) -> float:
    """The total that the first cells share once the logarithm is undone, or 0 if they differ."""
    spans = islice(pairwise(block.offsets), _DEPTH_CELLS)
    totals = [np.expm1(block.values[a:b], dtype=np.float64).sum() for a, b in spans if a < b]
    return float(max(totals)) if len(totals) > 2 and min(totals) > 0.998 * max(totals) else 0.0
