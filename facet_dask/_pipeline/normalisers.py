"""How stored values become expression: in a fit, and again for cells that are scored later."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import isclose
from typing import Any, ClassVar

import numpy as np

from facet_dask._kernels.expression import Curve, Expression
from facet_dask._options.table import Normalize
from facet_dask._pipeline.value_kinds import LINEAR_KINDS, Kind, ValueKinds
from facet_dask.errors import FacetError, warn

# Data with more genes have lost only rare ones to filtering, and so few of their counts.
_WHOLE_TRANSCRIPTOME = 5_000


@dataclass(frozen=True, kw_only=True)
class Normaliser(ABC):
    """The kind of values that a model was fitted on, and how they were normalised."""

    #: The value of the option `normalize` that asks for it.
    keyword: ClassVar[Any]
    #: Whether it starts from counts, and so from each cell's total.
    takes_counts: ClassVar[bool]

    kind: Kind
    n_columns: int
    target_sum: float
    depth: float = 0  # The total per cell that logged values showed, if they showed one.
    log_base: float = np.e  # That of values that came logged.
    may_be_logged: bool = False  # Whether the values that it gives could be logged counts.

    @staticmethod
    def choose(found: ValueKinds, normalize: Normalize, **settings: Any) -> Normaliser:
        """The normaliser for such values, or an error if the option contradicts them."""
        if normalize == "auto" and found.kind == "unclear":
            raise FacetError(
                "The values are neither whole counts nor on a log scale; they may be TPM or "
                "corrected counts. Pass normalize=True to normalise and take logarithms, or "
                "normalize=False to use them as they are."
            )
        chosen = NORMALISERS[found.kind == "counts" if normalize == "auto" else normalize]
        chosen.refuse(found.kind)
        return chosen(kind=found.kind, depth=found.depth, **settings)

    @classmethod
    def refuse(cls, kind: Kind) -> None:
        if cls.takes_counts and kind not in LINEAR_KINDS:
            raise FacetError(
                f"normalize={cls.keyword!r} needs counts, but these values are already {kind}. "
                "Choose the counts with `layer` or `use_raw`, or pass normalize=False."
            )

    @property
    @abstractmethod
    def expression(self) -> Expression:
        """What the kernels do to each value."""

    @property
    @abstractmethod
    def linear(self) -> Expression:
        """What the kernels do to have each value normalised, but not logged."""

    @abstractmethod
    def describe(self) -> str:
        """A sentence for the log, and for a methods section."""

    def to_stored(self) -> dict[str, Any]:
        found = {"input": self.kind, "depth": self.depth, "log_base": self.log_base}
        return found | {"target_sum": self.expression.target_sum}

    @staticmethod
    def from_stored(model: Mapping[str, Any], params: Mapping[str, Any]) -> Normaliser:
        chosen, kind = NORMALISERS[params["normalize"]], model["input"]
        stated, depth = params["target_sum"], model["depth"]
        # Batch correction leaves negative values too, but it does not centre the genes.
        shifted = kind == "scaled" and np.mean(model["mean"] > 0.01 * model["deviation"]) > 0.9
        return chosen(
            kind=kind,
            n_columns=model["n_columns"],
            target_sum=depth if depth and not isclose(depth, stated, rel_tol=2e-3) else stated,
            depth=depth,
            log_base=model["log_base"],
            may_be_logged=bool(chosen is LoggedCounts or kind == "logged" or shifted),
        )

    def for_new_cells(self, normalize: Normalize) -> Normaliser:
        """The normaliser that brings new values to this one's scale."""
        if normalize in ("auto", self.keyword):
            return self
        if normalize is not False and not (normalize is True and self.may_be_logged):
            raise FacetError(
                f"The model was fitted on {self.kind} values, and normalize={normalize!r} cannot "
                "repeat how they were made. Prepare the new cells alike, or fit on counts."
            )
        return NORMALISERS[normalize](**asdict(self))

    def for_same_cells(self, kind: Kind, scored_with: Normalize) -> Normaliser:
        """The normaliser for cells that were scored, and that scanpy may have changed since."""
        if kind not in LINEAR_KINDS or (self.kind in LINEAR_KINDS and not scored_with):
            return AsGiven(**asdict(self))
        return self if self.takes_counts else LoggedCounts(**asdict(self))

    def check(self, new: ValueKinds, normalize: Normalize) -> None:
        """Refuse new values that contradict the option or, without one, the fit."""
        if normalize != "auto":
            NORMALISERS[normalize].refuse(new.kind)
            return
        new.refuse_mixture()
        if mismatch := self._mismatch(new, self):
            remedy = "normalize=False for values that are already on the fit's scale"
            if self._total_is_known:
                logged = f"log1p of counts per {self.target_sum:.5g}"
                remedy = f"normalize=True for counts, or {remedy}: {logged}"
            raise FacetError(
                f"{mismatch}. Choose the matching matrix with `layer` or `use_raw`. "
                f"Or pass {remedy}."
            )

    def warn_about(self, new: ValueKinds, n_columns: int, applied: Normaliser) -> None:
        """Say what may shift the scores of new values, to which `applied` was applied."""
        if not applied.takes_counts:
            if mismatch := self._mismatch(new, applied):
                warn(f"{mismatch}, and normalize=False uses them as they are.")
            return
        fewer, more = sorted([n_columns, self.n_columns])
        # Logged values may have been cut down to a few genes after their totals were taken.
        cut_later = not self.takes_counts and n_columns == more
        if not cut_later and fewer <= min(_WHOLE_TRANSCRIPTOME, more / 2):
            warn(
                f"Cell totals count {n_columns:,} genes here, and the fit had {self.n_columns:,}, "
                "which shifts the values. Keep all genes on both sides, and select with `mask_var`."
            )
        if not self._total_is_known:
            warn(
                "The model's values came logged, at a depth that they do not show. Assuming "
                f"{self.target_sum:g} counts per cell; the fit's `target_sum` sets it."
            )

    @property
    def _total_is_known(self) -> bool:
        return self.takes_counts or self.depth > 0

    def _mismatch(self, new: ValueKinds, applied: Normaliser) -> str | None:
        if applied.takes_counts:
            accepted = set(LINEAR_KINDS)
        else:
            accepted = set() if self.takes_counts else {self.kind}
            accepted |= {"logged"} if self.may_be_logged else set()
        if any(new) and not accepted & new.possible_kinds:
            return f"The model was fitted on {self.kind} values, but the new ones are {new.kind}"
        other_depth = new.depth and not isclose(new.depth, self.target_sum, rel_tol=0.1)
        if self._total_is_known and other_depth:
            return (
                f"The model was fitted at {self.target_sum:.5g} counts per cell, but the new "
                f"values were logged at {new.depth:.5g}"
            )
        return None


class LoggedCounts(Normaliser):
    keyword, takes_counts = True, True

    @property
    def expression(self) -> Expression:
        return Expression(Curve.LOG1P, float(self.target_sum))

    @property
    def linear(self) -> Expression:
        return Expression(Curve.IDENTITY, float(self.target_sum))

    def describe(self) -> str:
        return f"Counts were normalised to {self.target_sum:,.10g} per cell and log1p-transformed."


class AsGiven(Normaliser):
    keyword, takes_counts = False, False

    @property
    def expression(self) -> Expression:
        return Expression()

    @property
    def linear(self) -> Expression:
        # A model of counts takes values as they are given only if they have been logged already.
        is_logged = self.kind == "logged" or (self.kind in LINEAR_KINDS and self.may_be_logged)
        gain = float(np.log(self.log_base if self.kind == "logged" else np.e))
        return Expression(Curve.EXPM1, gain=gain) if is_logged else Expression()

    def describe(self) -> str:
        stage = f"came {self.kind}, and " * (self.kind not in LINEAR_KINDS)
        return f"The values {stage}were used as they were."


NORMALISERS: dict[Any, type[Normaliser]] = {
    kind.keyword: kind for kind in Normaliser.__subclasses__()
}
