"""Bringing a matrix to the scale of a stored fit, and saying where that cannot be done."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import isclose

import numpy as np

from facet_dask._annotated.results import Result
from facet_dask._core.method import check_choice
from facet_dask._kernels.expression import Curve, Expression
from facet_dask._pipeline.preprocess import Normalize, Preprocessing
from facet_dask._pipeline.value_kinds import LINEAR_KINDS, ValueKinds
from facet_dask.errors import FacetError

# Data with more genes have lost only rare ones to filtering, and so few of their counts.
_WHOLE_TRANSCRIPTOME = 5_000


@dataclass(frozen=True, kw_only=True)
class Scale:
    """What a fit read, and what it made of that."""

    kind: str
    may_be_logged: bool  # Whether its values were log1p of normalised counts, or could have been.
    n_columns: int
    normalised: bool
    target_sum: float  # Its own, or that which logged values showed, or else the keyword.
    is_known: bool  # Whether its values are known to be log1p of counts per `target_sum`.

    @classmethod
    def of(cls, result: Result) -> Scale:
        model, stated = result.entries["model"], float(result.params["target_sum"])
        kind, normalised = str(model["input"]), bool(model["target_sum"])
        # Batch correction leaves negative values too, but it does not centre the genes.
        shifted = kind == "scaled" and np.mean(model["mean"] > 0.01 * model["deviation"]) > 0.9
        depth = float(model.get("depth", 0))
        target_sum = depth if depth and not isclose(depth, stated, rel_tol=2e-3) else stated
        return cls(
            kind=kind,
            may_be_logged=bool(normalised or kind == "logged" or shifted),
            n_columns=int(model["n_columns"]),
            normalised=normalised,
            target_sum=target_sum,
            is_known=normalised or depth > 0,
        )

    @property
    def logarithm(self) -> Expression:
        return Expression(Curve.LOG1P, self.target_sum)

    def expression(self, normalize: Normalize) -> Expression:
        """What to do with new values."""
        check_choice("normalize", normalize, Normalize)
        if normalize is True and not self.may_be_logged:
            raise FacetError(
                f"The model was fitted on {self.kind} values, and normalize=True cannot repeat "
                "how they were made. Prepare the new cells in the same way, or fit on counts."
            )
        normalises = self.normalised if normalize == "auto" else normalize
        return self.logarithm if normalises else Expression()

    def check(self, new: ValueKinds, normalize: Normalize) -> None:
        """Refuse new values that contradict the option or, without one, the fit."""
        if normalize != "auto":
            Preprocessing(normalize=normalize).expression(new.kind)
            return
        new.refuse_mixture()
        if mismatch := self._mismatch(new, normalised=self.normalised):
            remedy = "normalize=False for values that are already on the fit's scale"
            if self.is_known:
                logged = f"log1p of counts per {self.target_sum:.5g}"
                remedy = f"normalize=True for counts, or {remedy}: {logged}"
            raise FacetError(
                f"{mismatch}. Choose the matching matrix with `layer` or `use_raw`. "
                f"Or pass {remedy}."
            )

    def concerns(self, new: ValueKinds, n_columns: int, *, normalised: bool) -> Iterator[str]:
        """What a user must hear about scores of values that were `normalised`, or not."""
        if normalised:
            yield from self.totals_concerns(n_columns)
            if not self.is_known:
                yield (
                    "The model's values came logged, at a depth that they do not show. Assuming "
                    f"{self.target_sum:g} counts per cell; the fit's `target_sum` sets it."
                )
        elif mismatch := self._mismatch(new, normalised=False):
            yield f"{mismatch}, and normalize=False uses them as they are."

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

    def _mismatch(self, new: ValueKinds, *, normalised: bool) -> str | None:
        """How new values differ from the fit's, if they are to be `normalised` or not."""
        if normalised:
            accepted = set(LINEAR_KINDS)
        else:
            accepted = set() if self.normalised else {self.kind}
            accepted |= {"logged"} if self.may_be_logged else set()
        if any(new) and not accepted & new.possible_kinds:
            return f"The model was fitted on {self.kind} values, but the new ones are {new.kind}"
        if self.is_known and new.depth and not isclose(new.depth, self.target_sum, rel_tol=0.1):
            return (
                f"The model was fitted at {self.target_sum:.5g} counts per cell, but the new "
                f"values were logged at {new.depth:.5g}"
            )
        return None
