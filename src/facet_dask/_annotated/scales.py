"""Bringing a matrix to the scale of a stored fit, and saying where that cannot be done."""

from __future__ import annotations

from dataclasses import dataclass
from math import isclose
from typing import TYPE_CHECKING

from facet_dask._blocks.expression import Curve, Expression
from facet_dask.errors import FacetError
from facet_dask.preprocess import Preprocessing

if TYPE_CHECKING:
    from facet_dask._annotated.results import Result
    from facet_dask._blocks.census import Census
    from facet_dask.preprocess import Normalize

# Data with more genes have lost only rare ones to filtering, and so few of their counts.
_WHOLE_TRANSCRIPTOME = 5_000


@dataclass(frozen=True)
class Scale:
    """What a fit read, and what it made of that."""

    kind: str
    n_columns: int
    normalised: bool
    target_sum: float  # Its own, or that which logged values showed, or else the keyword.
    is_known: bool  # Whether its values are known to be log1p of counts per `target_sum`.

    @classmethod
    def of(cls, result: Result) -> Scale:
        model, stated = result.entries["model"], float(result.params["target_sum"])
        normalised, depth = bool(model["target_sum"]), float(model.get("depth", 0))
        # A measured depth is a little low if genes were filtered out after normalising.
        target_sum = depth if depth and not isclose(depth, stated, rel_tol=0.02) else stated
        is_known = normalised or depth > 0
        return cls(str(model["input"]), int(model["n_columns"]), normalised, target_sum, is_known)

    @property
    def logarithm(self) -> Expression:
        return Expression(Curve.LOG1P, self.target_sum)

    def expression(self, new: Census, normalize: Normalize) -> Expression:
        """What to do with new values, or an error if they contradict the fit or the option."""
        stated = Preprocessing(normalize=normalize, target_sum=self.target_sum)
        if normalize is True and not (self.normalised or self.kind == "logged"):
            raise FacetError(
                f"The model was fitted on {self.kind} values, and normalize=True cannot repeat "
                "how they were made. Prepare the new cells in the same way, or fit on counts."
            )
        if normalize != "auto":
            return stated.expression(new.kind)
        new.refuse_mixture()
        if mismatch := self._mismatch(new, normalised=self.normalised):
            logged = f"log1p of counts per {self.target_sum:.5g}"
            raise FacetError(
                f"{mismatch}. Choose the matching matrix with `layer` or `use_raw`. Or pass "
                + "normalize=True for counts, or " * self.is_known
                + "normalize=False for values that are already "
                + (f"{logged}." if self.is_known else "on the fit's scale.")
            )
        return self.logarithm if self.normalised else Expression()

    def concerns(self, new: Census, n_columns: int, *, normalised: bool) -> list[str]:
        """What a user must hear about scores of values that were `normalised`, or not."""
        if not normalised:
            mismatch = self._mismatch(new, normalised=False)
            return [f"{mismatch}, and normalize=False uses them as they are."] if mismatch else []
        assumption = (
            "The model's values came logged, at a depth that they do not show. Assuming "
            f"{self.target_sum:g} counts per cell; the fit's `target_sum` sets it."
        )
        return self.totals_concerns(n_columns) + [assumption] * (not self.is_known)

    def totals_concerns(self, n_columns: int) -> list[str]:
        """For counts that are normalised over so many genes."""
        fewer, more = sorted([n_columns, self.n_columns])
        # Logged values may have been cut down to a few genes after their totals were taken.
        cut_later = not self.normalised and n_columns == more
        if cut_later or fewer > min(_WHOLE_TRANSCRIPTOME, more / 2):
            return []
        return [
            f"Cell totals count {n_columns:,} genes here, and the fit had {self.n_columns:,}, "
            "which shifts the values. Keep all genes on both sides, and select with `mask_var`."
        ]

    def _mismatch(self, new: Census, *, normalised: bool) -> str | None:
        """How new values differ from the fit's, if they are to be `normalised` or not."""
        as_they_are = {"logged" if self.normalised else self.kind}
        if any(new) and new.kind not in ({"counts", "unclear"} if normalised else as_they_are):
            return f"The model was fitted on {self.kind} values, but the new ones are {new.kind}"
        if self.is_known and new.depth and not isclose(new.depth, self.target_sum, rel_tol=0.1):
            return (
                f"The model was fitted at {self.target_sum:.5g} counts per cell, but the new "
                f"values were logged at {new.depth:.5g}"
            )
        return None
