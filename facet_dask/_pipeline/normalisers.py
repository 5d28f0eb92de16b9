"""How stored values become expression: in a fit, and again for cells that are scored later."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import isclose
from typing import Any, ClassVar

import numpy as np

from facet_dask._kernels.expression import Curve, Expression
from facet_dask._kernels.scales import Relog, Scale
from facet_dask._options.table import DataOptions, Normalize
from facet_dask._pipeline.value_kinds import FEW_CELLS, LINEAR_KINDS, Kind, ValueKinds
from facet_dask.errors import FacetError, warn

# Data with more genes have lost only rare ones to filtering, and so few of their counts.
_WHOLE_TRANSCRIPTOME = 5_000
# Logged cells that sum to less than this share of their total have lost genes since.
_CUT = 0.8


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
    typical_total: float = 0  # What they summed to once unlogged, over the genes that were left.
    may_be_logged: bool = False  # Whether the values that it gives could be logged counts.
    relog: Relog | None = None  # What brings the values at hand to that base and total.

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
        chosen.refuse(found)
        normaliser = chosen(kind=found.kind, **settings)
        if not found.scales:
            return replace(normaliser, log_base=found.base or np.e)
        base, total = min(found.scales, key=lambda scale: scale.total != normaliser.target_sum)
        typical = total if len(found.scales) > 1 else found.typical_total
        return replace(normaliser, log_base=base, depth=total, typical_total=typical)._from(found)

    @classmethod
    def refuse(cls, found: ValueKinds) -> None:
        if cls.takes_counts and (found.kind == "scaled" or found.has_logged_cells):
            stage = "scaled" if found.kind == "scaled" else "logged"
            in_doubt = stage == "logged" and not found.shows_logarithms
            raise FacetError(
                f"normalize={cls.keyword!r} needs counts, but "
                f"{'some of ' * (found.kind == 'unclear')}these values are already {stage}. "
                "Choose the counts with `layer` or `use_raw`, or pass normalize=False."
                + " If they only look logged, multiply them by 100 first."
                * in_doubt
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
        target_sum = float(self.target_sum) if self.takes_counts else 0.0
        return found | {"typical_total": self.typical_total, "target_sum": target_sum}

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
            typical_total=model.get("typical_total", depth),
            may_be_logged=bool(chosen is LoggedCounts or kind == "logged" or shifted),
        )

    def for_new_cells(self, normalize: Normalize) -> Normaliser:
        """The normaliser that the option asks for, before any new value has been seen."""
        if normalize in ("auto", self.keyword):
            return self
        if normalize is not False and not (normalize is True and self.may_be_logged):
            raise FacetError(
                f"The model was fitted on {self.kind} values, and normalize={normalize!r} cannot "
                "repeat how they were made. Prepare the new cells alike, or fit on counts."
            )
        return self._as(NORMALISERS[normalize])

    def for_new_values(
        self, new: ValueKinds, n_columns: int, normalize: Normalize
    ) -> tuple[Normaliser, str | None]:
        """What brings new values to this scale, and any doubt to warn of."""
        applied = self.for_new_cells(normalize)
        if normalize == "auto":
            new.refuse_mixture()
        else:
            applied.refuse(new)
        if mismatch := self._other_kind(new, applied):
            remedy = self._remedy()
        elif applied.takes_counts:
            mismatch = self.other_genes(n_columns)
            remedy = (
                "Keep all genes on both sides and select with `mask_var`, or cut both down to the "
                "same genes. normalize=True scores the cells all the same."
            )
        else:
            new = new.given(new.base or self.scale.base)
            mismatch = self._other_scale(new, n_columns, is_vouched_for=normalize is False)
            remedy = self._remedy()
        if mismatch and normalize == "auto":
            raise FacetError(f"{mismatch}. {remedy}")
        doubt = mismatch and f"{mismatch}, and normalize={normalize} overrules that."
        applied, ours = applied._from(new), self.scale.total
        others = [
            total for _, total in new.scales if total and not isclose(total, ours, rel_tol=0.1)
        ]
        if applied.relog and ours and others and normalize == "auto":
            doubt = (
                f"The new values were logged at {others[0]:,.0f} counts per cell, and have been "
                f"converted to the fit's {ours:,.0f}. That is exact, but TPM still differ "
                "by gene length. normalize=False converts them without this warning."
            )
        return applied, doubt

    def for_same_cells(self, found: ValueKinds, scored_with: Normalize) -> Normaliser:
        """The normaliser for cells that were scored, and that scanpy may have changed since."""
        if found.kind not in LINEAR_KINDS or (self.kind in LINEAR_KINDS and not scored_with):
            return self._as(AsGiven)._from(found.given(found.base or self.scale.base))
        return self._as(LoggedCounts)

    @property
    def scale(self) -> Scale:
        """That of the values that the model was fitted on, if they are logarithms."""
        if self.kind in LINEAR_KINDS:
            return Scale(np.e, float(self.target_sum))
        return Scale(self.log_base, self.depth)

    def other_genes(self, n_columns: int) -> str | None:
        """Why totals over so many genes cannot stand for the fit's, if they cannot."""
        if self._was_cut and n_columns > 1.1 * self.n_columns:
            return None
        fewer, more = sorted([n_columns, self.n_columns])
        surely_cut = self._was_cut and self.typical_total > 0
        if fewer > _WHOLE_TRANSCRIPTOME or (2 * fewer > more and not surely_cut):
            return None
        theirs = "counted more" if surely_cut else f"had {self.n_columns:,}"
        return (
            f"Cell totals count {n_columns:,} genes here, and the fit {theirs}, which shifts "
            "the values"
        )

    @property
    def _gives_logarithms(self) -> bool:
        # A model of counts takes values as they are given only if they have been logged already.
        return self.kind == "logged" or (self.kind in LINEAR_KINDS and self.may_be_logged)

    @property
    def _was_cut(self) -> bool:
        """Whether the fit's genes may be far fewer than those that its totals counted."""
        total = self.depth or self.target_sum
        return self.kind not in LINEAR_KINDS and self.typical_total < _CUT * total

    def _as(self, chosen: type[Normaliser]) -> Normaliser:
        is_stated = self.target_sum != DataOptions().target_sum
        if chosen.takes_counts and not (self.scale.total or is_stated):
            unknown = "The model's values came logged, at a total that they do not show"
            if self.typical_total:
                raise FacetError(
                    f"{unknown}, so counts cannot be brought to their scale. Log the counts as "
                    "they were logged, or fit on counts."
                )
            warn(f"{unknown}. Assuming {self.target_sum:g}; the fit's `target_sum` sets it.")
        return chosen(**vars(self))

    def _from(self, new: ValueKinds) -> Normaliser:
        """This normaliser for logged values that may be in another base, or at other totals."""
        to, scales = self.scale, new.scales
        # Without a typical total, the fit's scale was never measured, and its base is a guess.
        is_measured = self.typical_total or self.kind in LINEAR_KINDS
        if self.takes_counts or not (self._gives_logarithms and is_measured):
            return self
        agree = all(
            base == to.base and (not total * to.total or isclose(total, to.total, rel_tol=1e-4))
            for base, total in scales
        )
        return replace(self, relog=None if agree else Relog(scales, to))

    def _other_kind(self, new: ValueKinds, applied: Normaliser) -> str | None:
        if applied.takes_counts:
            accepted = set(LINEAR_KINDS)
            found: set[str] = {"logged" if new.has_logged_cells else new.kind}
        else:
            accepted = set() if self.takes_counts else {self.kind}
            accepted |= {"logged"} if self.may_be_logged else set()
            found = new.possible_kinds
        if new.is_empty or accepted & found:
            return None
        return f"The model was fitted on {self.kind} values, but the new ones are {new.kind}"

    def _other_scale(self, new: ValueKinds, n_columns: int, *, is_vouched_for: bool) -> str | None:
        """Why logged values cannot be converted exactly, unless they seem to need no more."""
        ours = self.scale.total if self.takes_counts else self.typical_total
        if new.kind != "logged" or not ours:
            return None
        if not new.scales or (len(new.scales) > 1 and not self.scale.total):
            return "The new cells are not all logged at one total"
        total, theirs = new.scales[0].total, new.typical_total
        if total and self.scale.total:
            if len(new.scales) > 1 or theirs > _CUT * total:
                return self.other_genes(n_columns)
            if self._was_cut or self.n_columns > min(_WHOLE_TRANSCRIPTOME, 1.1 * n_columns):
                return None
            return f"The fit's cell totals count {self.n_columns:,} genes, and these counted more"
        fewer, more = sorted([n_columns, self.n_columns])
        is_whole = fewer > _WHOLE_TRANSCRIPTOME
        if not is_whole and fewer < 0.85 * more:
            unknown = "The new values and the fit's do not both show the total of their counts"
            return None if is_vouched_for else unknown
        # Without a total that all cells share, sums differ by the kind of cell.
        leeway = (1.25 if is_whole else 2) * (2.5 if new.n_fractional < FEW_CELLS else 1)
        leeway = 1.15 if ours > 0.98 * self.scale.total > 0 else leeway
        if ours / leeway <= theirs <= ours * leeway:
            return None
        return (
            f"The model was fitted at about {ours:,.0f} counts per cell, but the new values were "
            f"logged at about {theirs:,.0f}"
        )

    def _remedy(self) -> str:
        remedy = "normalize=False for values that are already on the fit's scale"
        if self.may_be_logged and self.scale.total:
            remedy = f"normalize=True for counts, or {remedy}: {_spelled(self.scale)}"
        return f"Choose the matching matrix with `layer` or `use_raw`. Or pass {remedy}."


class LoggedCounts(Normaliser):
    keyword, takes_counts = True, True

    @property
    def expression(self) -> Expression:
        if self.scale.base != np.e:
            return Expression(relog=Relog((), Scale(self.scale.base, float(self.target_sum))))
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
        return Expression(relog=self.relog)

    @property
    def linear(self) -> Expression:
        if not self._gives_logarithms:
            return Expression()
        return Expression(Curve.EXPM1, gain=float(np.log(self.scale.base)), relog=self.relog)

    def describe(self) -> str:
        if self.relog:
            return f"The values came logged on several scales, and became {_spelled(self.scale)}."
        stage = f"came {self.kind}, and " * (self.kind not in LINEAR_KINDS)
        return f"The values {stage}were used as they were."


def _spelled(scale: Scale) -> str:
    base = "" if scale.base == np.e else f", to base {scale.base:g}"
    return f"log1p of counts per {scale.total:,.6g}{base}"


NORMALISERS: dict[Any, type[Normaliser]] = {
    kind.keyword: kind for kind in Normaliser.__subclasses__()
}
