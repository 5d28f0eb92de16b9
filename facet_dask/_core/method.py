"""The choices that define a fit, checked once."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from facet_dask._core.penalties import Objective, SoftThreshold, TopK
from facet_dask._core.types import Floats
from facet_dask.errors import FacetError

Model: TypeAlias = Literal["nonneg", "ht", "sq", "sum"]
Solver: TypeAlias = Literal["lbfgs", "safeguarded", "polar"]
Route: TypeAlias = Literal["auto", "gram", "working_set", "stream"]
Singular: TypeAlias = Literal["complete", "raise"]

DEFAULT_COMPONENTS = 20
DEFAULT_NONZERO = 100
MAX_COMPONENTS = 1_000
MAX_DENSE_GENES = 5_000


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if not any(
        value is choice or (isinstance(value, str) and value == choice)
        for choice in get_args(choices)
    ):
        listed = ", ".join(map(repr, get_args(choices)))
        raise FacetError(f"`{name}` must be one of {listed}, not {value!r}.")


def check_count(name: str, value: Any) -> None:
    """Refuse anything but a positive whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise FacetError(f"`{name}` must be a positive whole number, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Refuse anything but a positive, finite number."""
    if not isinstance(value, int | float | np.number) or not 0 < value < np.inf:
        raise FacetError(f"`{name}` must be a positive number, not {value!r}.")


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
class Method:
    """A model and its solver. `names` holds the caller's words for `n_comps` and `n_nonzero`."""

    n_comps: int
    model: Model
    n_nonzero: ArrayLike | None = None
    gamma: ArrayLike | None = None
    weights: ArrayLike | None = None
    refit: bool = False
    solver: Solver = "lbfgs"
    route: Route = "auto"
    screening: bool = True
    singular: Singular = "complete"
    n_init: int = 1
    tol: float = 1e-6
    max_iter: int = 2_000
    seed: int = 0
    names: tuple[str, str] = ("n_comps", "genes_per_comp")

    def __post_init__(self) -> None:
        check_count(self.names[0], self.n_comps)
        if self.n_comps > MAX_COMPONENTS:
            raise FacetError(f"`{self.names[0]}` may be at most {MAX_COMPONENTS:,}.")
        check_choice("model", self.model, Model)
        check_choice("solver", self.solver, Solver)
        check_choice("route", self.route, Route)
        check_choice("singular", self.singular, Singular)
        check_count("n_init", self.n_init)
        check_count("max_iter", self.max_iter)
        check_positive("tol", self.tol)
        if self.thresholded and self.gamma is None:
            raise FacetError(f"model={self.model!r} needs a threshold: give `gamma`.")
        if self.thresholded and self.n_nonzero is not None:
            raise FacetError(f"`gamma` and `{self.names[1]}` both set the sparsity. Give one.")
        if not self.thresholded and self.gamma is not None:
            raise FacetError(
                f"model={self.model!r} takes `{self.names[1]}`, not `gamma`. "
                "For a threshold, choose model='sq' or 'sum'."
            )
        self.objective(self.n_comps)

    @property
    def thresholded(self) -> bool:
        """Whether γ sets the sparsity, and not a number of genes."""
        return self.model in {"sq", "sum"}

    @property
    def completes(self) -> bool:
        """Whether a singular polar step is completed, and not refused."""
        return self.singular == "complete"

    @property
    def genes_per_comp(self) -> ArrayLike | None:
        """k, with its default filled in. None for the models that take γ."""
        return (
            DEFAULT_NONZERO if self.n_nonzero is None and not self.thresholded else self.n_nonzero
        )

    def route_for(self, n_genes: int) -> Route:
        """The route depends on the number of genes alone, never on the machine."""
        if self.route != "auto":
            return self.route
        return "gram" if n_genes <= MAX_DENSE_GENES else "working_set"

    def objective(self, count: int) -> Objective:
        """F for the first `count` components."""
        weights = self._per_component("weights", self.weights, 1)[:count]
        if (weights == 0).any():
            raise FacetError("`weights` must be positive.")
        if self.thresholded:
            gamma = self._per_component("gamma", self.gamma, 0)[:count]
            return Objective(SoftThreshold(gamma), weights, squared=self.model == "sq")
        k = self._per_component(self.names[1], self.n_nonzero, DEFAULT_NONZERO)[:count]
        if ((k < 1) | (k % 1 != 0)).any():
            raise FacetError(f"`{self.names[1]}` must be whole numbers of at least 1.")
        return Objective(TopK(k.astype(np.intp), positive=self.model == "nonneg"), weights)

    def _per_component(self, name: str, value: ArrayLike | None, default: float) -> Floats:
        try:
            values = np.asarray(default if value is None else value, dtype=np.float64)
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
