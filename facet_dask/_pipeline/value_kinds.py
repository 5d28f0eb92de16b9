"""What kind of values a matrix holds, and on what scale, from a tally of its cells."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from facet_dask._core.types import Floats
from facet_dask._kernels.scales import BASES, LINEAR, POWERS_OF_TEN, TALLY_SHAPE, Row, Scale, Sign
from facet_dask._pipeline.totals import Totals
from facet_dask.errors import FacetError, format_list

Kind: TypeAlias = Literal["counts", "logged", "scaled", "unclear"]

LINEAR_KINDS = frozenset({"counts", "unclear"})
#: With fewer cells, the spread of their totals says nothing.
FEW_CELLS = 20

# This share of the cells may show a wrong base by coincidence.
_STRAY = 1e-4
_TAKE_THE_COUNTS = (
    "If it was put together from several files, take the counts of each, with `layer` or `use_raw`."
)


@dataclass(frozen=True, eq=False)
class ValueKinds:
    """The verdict on some cells. It depends neither on their order nor on the edges of blocks."""

    tally: Floats = field(default_factory=lambda: np.zeros(TALLY_SHAPE))
    #: The base in `uns["log1p"]`, if there is such an entry. The values have the last word.
    stated_base: float | None = None

    def given(self, stated_base: float | None) -> ValueKinds:
        return replace(self, stated_base=stated_base)

    @property
    def is_empty(self) -> bool:
        return not self.tally[Row.SIGNS].any()

    @property
    def n_fractional(self) -> float:
        """The number of cells whose values could be logarithms."""
        return self._count(Sign.SMALL_FRACTIONS)

    @cached_property
    def kind(self) -> Kind:
        """Of all the values together."""
        if self._count(Sign.CENTRED, Sign.SHIFTED):
            return "scaled"
        if self._count(Sign.LARGE_FRACTIONS):
            return "unclear"
        if not self.n_fractional:
            return "counts"
        return "unclear" if self._n_counts or self._looks_linear else "logged"

    @property
    def possible_kinds(self) -> set[str]:
        """A few cells, such as those of a projection, may belong to either of two kinds."""
        if self.kind == "scaled" and not self._is_centred:
            return {"logged", "scaled"}
        if self.kind == "logged" and not self.shows_logarithms:
            return {"logged", "unclear"} | (set() if self._count(Sign.SPARSE) else {"scaled"})
        return {self.kind}

    @property
    def shows_logarithms(self) -> bool:
        """Whether some cells are logged for certain."""
        return bool(set(self._shown_bases) - {LINEAR})

    @property
    def has_logged_cells(self) -> bool:
        """Whether some are logged for certain, or look it with nothing to say otherwise."""
        many = self.n_fractional >= FEW_CELLS and not self._count(Sign.LARGE_FRACTIONS)
        return self.shows_logarithms or self.kind == "logged" or (many and not self._looks_linear)

    @property
    def base(self) -> float | None:
        """That of logged values, as most of them show it or else as it is stated."""
        shown = (base for base in self._shown_bases if base != LINEAR)
        return next(shown, self.stated_base)

    @cached_property
    def scales(self) -> tuple[Scale, ...]:
        """The scales of logged values, commonest first. There are none if they cannot be told.

        Several are given only if each cell is on one of them, with a known total.
        """
        if self.kind != "logged":
            return ()
        base, totals = self.base or np.e, self._totals(self.base or np.e)
        if len(self._peaks) == 1 or self._n_unnormalised > 0.9 * self._n_voters:
            return self._peaks if len(self._peaks) == 1 else (Scale(base, 0.0),)
        if self._peaks and not self._is_partly_unnormalised:
            return self._peaks
        if len(self._shown_bases) > 1 or len(self._powers) > 1 or self._is_partly_unnormalised:
            return ()
        total = self._powers[0] if self._powers else totals.shared_by_most
        # Cells at a lower total would have left fewer to show this one.
        is_shown_by_all = self._powers and self._power_votes.max() > 0.36 * self._n_voters
        # Dropping genes can only lower a cell's sum.
        if totals.quantile(1) > 1.1 * total > 0 or (totals.has_groups and not is_shown_by_all):
            return ()
        return (Scale(base, total),)

    @property
    def typical_total(self) -> float:
        """The median of what logged cells sum to now, once unlogged; 0 for other values."""
        return self._totals(self.base or np.e).quantile(0.5) if self.kind == "logged" else 0.0

    @property
    def sizes(self) -> Totals:
        """The fitted cells' total counts or, where those are lost, their numbers of genes."""
        return Totals(self.tally[Row.SIZES])

    def refuse_mixture(self) -> None:
        """Stacked files may be at different stages of preprocessing, or on different scales."""
        negative, fractional = self._count(Sign.CENTRED, Sign.SHIFTED), self.n_fractional
        linear = self._n_counts + self._count(Sign.LARGE_FRACTIONS)
        if LINEAR in self._shown_bases and self.shows_logarithms:
            linear, fractional = linear + self._votes[0], fractional - self._votes[0]
        elif self._looks_linear or (self._count(Sign.LARGE_FRACTIONS) and not self._shown_bases):
            linear, fractional = linear + fractional, 0
        elif self._is_centred and not self.shows_logarithms:
            fractional = self._count(Sign.SPARSE)  # A scaled cell can be high in every gene.
        stages = {
            "counts": linear,
            "logged values": fractional + (0 if self._is_centred else negative),
            "scaled values": negative if self._is_centred else 0,
        }
        if len(found := [f"{name} in about {n:,.0f} cells" for name, n in stages.items() if n]) > 1:
            raise FacetError(
                f"The matrix mixes {' and '.join(found)}. {_TAKE_THE_COUNTS} Pass normalize=True "
                "if all are counts, with fractions, or normalize=False if all are on one log scale."
            )
        if self.kind == "logged" and not self.scales:
            raise FacetError(
                f"The cells were logged {self._differences}, and cannot be brought to one scale "
                f"exactly, as happens once genes have been dropped. {_TAKE_THE_COUNTS} Pass "
                "normalize=False if all are on one log scale."
            )

    @property
    def _differences(self) -> str:
        if len(self._shown_bases) > 1:
            return f"in different bases ({format_list([f'{b:.3g}' for b in self._shown_bases])})"
        totals = self._totals(self.base or np.e)
        low, high = totals.quantile(0.005), totals.quantile(0.995)
        return f"at different totals (from about {low:,.0f} to {high:,.0f})"

    def _count(self, *signs: Sign) -> float:
        return float(self.tally[Row.SIGNS, list(signs)].sum())

    def _totals(self, base: float) -> Totals:
        if base not in BASES:
            return Totals(np.zeros(TALLY_SHAPE[1]))
        number = BASES.index(base)
        return Totals(self.tally[Row.CELLS + number], self.tally[Row.TOTALS + number])

    @property
    def _is_centred(self) -> bool:
        """Batch correction leaves a few cells that look centred, and scaling a few that do not."""
        return self._count(Sign.CENTRED) > self._count(Sign.SHIFTED)

    @property
    def _n_unnormalised(self) -> float:
        return self._count(Sign.UNNORMALISED)

    @property
    def _is_partly_unnormalised(self) -> bool:
        return self._n_unnormalised > max(0.05 * self._n_voters, 4)

    @property
    def _n_counts(self) -> float:
        low = self._count(Sign.LOW_COUNTS)
        # To base 2, counts of 1, 3 and 7 are logged as 1, 2 and 3.
        if (
            self.base not in (None, np.e)
            and self._count(Sign.ONE_TWO_THREE) <= self._n_unnormalised
        ):
            low = 0
        return self._count(Sign.HIGH_COUNTS) + low

    @cached_property
    def _votes(self) -> Floats:
        votes = self.tally[Row.SIGNS, Sign.BASE : Sign.BASE + len(BASES)].copy()
        votes[0] *= votes[0] > self._n_unnormalised  # As in `_n_counts`.
        return votes * (votes > _STRAY * self.n_fractional)

    @property
    def _n_voters(self) -> float:
        return float(self._votes[1:].sum())

    @property
    def _power_votes(self) -> Floats:
        return self.tally[Row.SIGNS, Sign.POWER : Sign.POWER + len(POWERS_OF_TEN)]

    @property
    def _powers(self) -> list[float]:
        """Two in five cells vote for their own total, and up to one in seven for a wrong one."""
        votes, needed = self._power_votes, max(0.15 * self._n_voters, 4)
        if not (votes > max(0.25 * self._n_voters, 4)).any() and (votes > needed).sum() < 2:
            return []
        return [power for power, count in zip(POWERS_OF_TEN, votes, strict=True) if count > needed]

    @cached_property
    def _shown_bases(self) -> list[float]:
        """Commonest first. Cells show a base by their least values, or by sharing a total."""
        if self._votes.any():
            return [BASES[n] for n in np.argsort(-self._votes, kind="stable") if self._votes[n]]
        # Values near zero are their own logarithms, so several bases may fit.
        for base in sorted(BASES, key=lambda base: base != self.stated_base):
            if self._totals(base).shared_by_most:
                return [base]
        with_peak = [base for base in BASES if self._totals(base).has_peak]
        return [] if LINEAR in with_peak else with_peak

    @cached_property
    def _peaks(self) -> tuple[Scale, ...]:
        """Totals that cells share exactly, if every cell has one of them."""
        peaks = [
            (count, Scale(base, total))
            for base in self._shown_bases
            for count, total in self._totals(base).peaks
        ]
        scales, left = [], self.n_fractional
        for count, scale in sorted(peaks, key=lambda peak: -peak[0]):
            if left > 0:
                scales.append(scale)
                left -= count
        return () if left > 0 else tuple(scales)

    @cached_property
    def _looks_linear(self) -> bool:
        """Whether the cells of small fractions have not been logged."""
        if self._shown_bases or not self.n_fractional:
            return self._shown_bases == [LINEAR]
        if self.stated_base or self.n_fractional < FEW_CELLS:
            return False
        # Undoing a logarithm that was never taken leaves a total at the mercy of the top gene.
        is_erratic = self._totals(2.0).spread > max(1.5 * self._totals(LINEAR).spread, 1.5)
        return (
            is_erratic or max(map(self._count, (Sign.TINY, Sign.DECIMAL))) > 0.5 * self.n_fractional
        )
