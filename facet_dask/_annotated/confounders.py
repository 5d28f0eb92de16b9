"""`obs` columns as terms of the design matrix, in a form that a stored result keeps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from facet_dask._annotated.columns import column, is_numeric
from facet_dask._core.types import Floats, Mask
from facet_dask._engine.design import Term
from facet_dask.errors import FacetError, format_list, warn

MAX_LEVELS = 5_000
_ROUNDING = 1e-14
_FEW_VALUES = 50
_MEANINGS = ("labels", "numbers")
_MISSING = "(missing)"


def labels(values: pd.Series) -> tuple[NDArray[np.int32], pd.Index]:
    """Each cell's level, and the levels as sorted text. Missing labels are one more level."""
    codes, found = pd.factorize(values, use_na_sentinel=False)
    text = [
        _MISSING if pd.isna(v) else str(int(v) if isinstance(v, float) and v.is_integer() else v)
        for v in found
    ]
    levels, merged = np.unique(np.array(text, dtype=object), return_inverse=True)
    return merged.astype(np.int32)[codes], pd.Index(levels, dtype=object)


@dataclass(frozen=True)
class Confounder:
    """One column as the fit saw it: the share of each level, or a number's mean and deviation."""

    name: str
    levels: pd.Index | None
    mean: Floats
    deviation: float = 1.0

    @classmethod
    def learn(cls, obs: Any, name: str, chosen: Mask | None, *, option: str) -> Confounder:
        stem, _, meaning = name.rpartition(":")
        name, meaning = (
            (stem, meaning) if meaning in _MEANINGS and name not in obs.columns else (name, "")
        )
        values = column(obs, name, option)
        values = values if chosen is None else values[chosen]
        if meaning == "numbers" and not is_numeric(values):
            raise FacetError(f"The column {name!r} does not hold numbers. Drop the ':numbers'.")
        if option == "covariates" and is_numeric(values) and meaning != "labels":
            numbers = _numbers(values)
            if not np.isfinite(numbers).all():
                raise FacetError(
                    f"The covariate {name!r} is missing or infinite in some cells. Fill those "
                    "values in, or leave the cells out with `mask_obs`."
                )
            if not meaning:
                _refuse_ambiguous(name, numbers)
            if np.ptp(numbers) <= _ROUNDING * np.abs(numbers).max():
                return cls(name, None, numbers[:1], np.inf)  # Every cell then counts as average.
            return cls(name, None, numbers.mean(keepdims=True), float(numbers.std()))
        codes, levels = labels(values)
        if len(levels) > min(MAX_LEVELS, max(len(values) // 2, 1)):
            raise FacetError(
                f"`{option}` names {name!r}, which has {len(levels):,} levels in {len(values):,} "
                f"cells. The limit is {MAX_LEVELS:,} levels, and one for every two cells. Choose "
                "a coarser column; a continuous one belongs in `covariates`, as numbers."
            )
        return cls(name, levels, np.bincount(codes) / len(codes))

    def term(self, obs: Any, *, are_new: bool = False) -> Term:
        """The term for any cells. What the fit never saw takes the training mean."""
        if self.name not in obs.columns:
            warn(f"The new cells have no column {self.name!r}, so they take its training mean.")
            unseen = np.full(len(obs.index), -1, np.int32)
            return Term(unseen * 0.0) if self.levels is None else Term(unseen, self.mean)
        values = column(obs, self.name, "covariates")
        if self.levels is None:
            if not is_numeric(values):
                raise FacetError(f"The covariate {self.name!r} must be numeric, as in the fit.")
            standard = (_numbers(values) - self.mean) / self.deviation
            return Term(np.where(np.isfinite(standard), standard, 0))
        codes, levels = labels(values)
        places = self.levels.get_indexer(levels).astype(np.int32)
        if are_new and len(new := levels[places < 0]):
            warn(f"The fit never saw {self.name} {format_list(new)}: using the training mean.")
        return Term(places[codes], self.mean)

    @property
    def spelled_out(self) -> str:
        """Its name in `covariates`, with how it is to be read."""
        return f"{self.name}:{'numbers' if self.levels is None else 'labels'}"

    def matches(self, other: Confounder) -> bool:
        """Whether both could be one column in the same cells."""
        ours, theirs = (np.sort(confounder.mean) for confounder in (self, other))
        return len(ours) == len(theirs) and np.allclose(ours, theirs)

    def to_stored(self) -> dict[str, Any]:
        levels = {} if self.levels is None else {"levels": self.levels.to_numpy(dtype=object)}
        return {"name": self.name, "mean": self.mean, "deviation": self.deviation, **levels}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Confounder:
        levels = pd.Index(stored["levels"], dtype=object) if "levels" in stored else None
        return cls(stored["name"], levels, stored["mean"], stored["deviation"])


def _refuse_ambiguous(name: str, numbers: Floats) -> None:
    """Two values give the same fit either way, and many are a measurement."""
    if (numbers % 1 == 0).all() and 2 < (count := len(pd.unique(numbers))) <= _FEW_VALUES:
        raise FacetError(
            f"The covariate {name!r} has {count} whole values, so it could be labels, such as "
            f"clusters, or a quantity, such as a dose. Say which in `covariates`: '{name}:labels' "
            f"or '{name}:numbers'."
        )


def _numbers(values: pd.Series) -> Floats:
    return np.asarray(values.to_numpy(dtype=np.float64, na_value=np.nan))
