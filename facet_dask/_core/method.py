"""The choices that define a fit, checked against each other."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np

from facet_dask._core.penalties import PENALTIES, Objective, Penalty
from facet_dask._core.types import Floats
from facet_dask._options.option import check_choice
from facet_dask._options.table import (
    DEFAULT_GENES_PER_COMP,
    MAX_DENSE_GENES,
    MethodOptions,
    Route,
)
from facet_dask.errors import FacetError

Singular = Literal["complete", "raise"]

MAX_COMPONENTS = 1_000


def seed_of(rng: Any) -> int:
    """One number that repeats a fit, from a seed, a generator, or None for fresh entropy."""
    if isinstance(rng, Integral) and int(rng) >= 0:
        return int(rng)
    if isinstance(rng, np.random.RandomState):
        return int(rng.randint(2**31))
    try:
        return int(np.random.default_rng(rng).integers(2**31))
    except (TypeError, ValueError):
        raise FacetError(f"The seed must be a whole number of 0 or more, not {rng!r}.") from None


@dataclass(frozen=True, kw_only=True)
class Method(MethodOptions):
    """The options of a fit, with the number of components given and the defaults filled in."""

    singular: Singular = "complete"
    #: Whether the data choose these. If so, `n_comps` and `genes_per_comp` are only a start.
    chooses_number: bool = False
    chooses_sizes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rng", seed_of(self.rng))
        object.__setattr__(self, "model", self.model or ("nonneg" if self.gamma is None else "sq"))
        check_choice("singular", self.singular, Singular)
        if self.n_comps > MAX_COMPONENTS:
            raise FacetError(f"`n_comps` may be at most {MAX_COMPONENTS:,}.")
        if self.penalty.option == "gamma":
            if self.gamma is None:
                raise FacetError(f"model={self.model!r} needs a threshold: give `gamma`.")
            if self.genes_per_comp is not None:
                raise FacetError("`gamma` and `genes_per_comp` both set the sparsity. Give one.")
        elif self.gamma is not None:
            raise FacetError(
                f"model={self.model!r} takes `genes_per_comp`, not `gamma`. "
                "For a threshold, choose model='sq' or 'sum'."
            )
        elif self.genes_per_comp is None:
            object.__setattr__(self, "genes_per_comp", DEFAULT_GENES_PER_COMP)
        self.objective(self.n_comps)

    def as_given(self) -> dict[str, Any]:
        """The options that repeat it."""
        chosen = {"n_comps": self.chooses_number, "genes_per_comp": self.chooses_sizes}
        return {name: value for name, value in self.values().items() if not chosen.get(name)}

    @property
    def penalty(self) -> type[Penalty]:
        return PENALTIES[self.model]

    @property
    def completes(self) -> bool:
        """Whether a singular polar step is completed, and not refused."""
        return self.singular == "complete"

    def route_for(self, n_genes: int) -> Route:
        """The route depends on the number of genes alone, never on the machine."""
        if self.route != "auto":
            return self.route
        return "gram" if n_genes <= MAX_DENSE_GENES else "working_set"

    def objective(self, count: int) -> Objective:
        """F for the first `count` components."""
        weights = np.ones(count) if self.weights is None else self._each("weights")[:count]
        if (weights == 0).any():
            raise FacetError("`weights` must be positive.")
        return Objective(self.penalty.of(self._each(self.penalty.option)[:count]), weights)

    def _each(self, name: str) -> Floats:
        """An option's value for each component."""
        value = getattr(self, name)
        try:
            values = np.asarray(value, dtype=np.float64)
        except (TypeError, ValueError):
            raise FacetError(f"`{name}` must be a number or a list of numbers.") from None
        if values.shape not in {(), (self.n_comps,)}:
            raise FacetError(
                f"`{name}` has {values.size} values for {self.n_comps} components. "
                "Give one number, or one per component."
            )
        if not np.isfinite(values).all() or (values < 0).any():
            raise FacetError(f"`{name}` must be finite and not negative, but is {value!r}.")
        return np.full(self.n_comps, values)
