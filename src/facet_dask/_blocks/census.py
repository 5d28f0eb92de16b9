"""What kind of values a matrix holds, judged block by block."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np

from facet_dask.errors import FacetError

if TYPE_CHECKING:
    from facet_dask._blocks.block import Block

Kind: TypeAlias = Literal["counts", "logged", "scaled", "unclear"]

_LARGEST_LOGARITHM = 20
_GLANCE = 1_000


class Census(NamedTuple):
    """The number of cells in blocks of each kind. Blocks of zeros are in none."""

    small_counts: float = 0  # Whole, but low enough to be part of logged data.
    counts: float = 0
    unclear: float = 0
    logged: float = 0
    scaled: float = 0

    @classmethod
    def of(cls, block: Block) -> Census:
        values, n_cells = block.values, block.n_rows
        is_float = values.dtype.kind == "f"
        if is_float and values.min(initial=0) < 0:
            return cls(scaled=n_cells)
        largest = values.max(initial=0)
        if is_float and any((part != np.rint(part)).any() for part in (values[:_GLANCE], values)):
            return cls(logged=n_cells) if largest <= _LARGEST_LOGARITHM else cls(unclear=n_cells)
        if largest > _LARGEST_LOGARITHM:
            return cls(counts=n_cells)
        return cls(small_counts=n_cells if largest else 0)

    @property
    def kind(self) -> Kind:
        """Of all the values together."""
        if self.scaled:
            return "scaled"
        if self.unclear or (self.counts and self.logged):
            return "unclear"
        return "logged" if self.logged else "counts"

    def refuse_mixture(self) -> None:
        """Stacked files may be at different stages of preprocessing."""
        stages = {
            "counts": self.counts + self.unclear,
            "logged values": self.logged,
            "scaled values": self.scaled,
        }
        if len(found := [f"{name} in about {n:,.0f} cells" for name, n in stages.items() if n]) > 1:
            raise FacetError(
                f"The matrix mixes {' and '.join(found)}. If it was put together from several "
                "files, take the counts of each, with `layer` or `use_raw`. If the values are on "
                "one scale, as after batch correction, pass normalize=False."
            )
