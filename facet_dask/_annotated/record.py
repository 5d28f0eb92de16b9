"""The schema of a result's entry in `uns`. Only this module knows how it is stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from facet_dask._annotated.confounders import Confounder
from facet_dask._annotated.studies import Comparison, Recurrence
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._kernels.expression import Transform
from facet_dask._pipeline.model import MAX_LINEAR_VALUE, Model, unmixing_of
from facet_dask._pipeline.normalisers import Normaliser
from facet_dask._version import __version__
from facet_dask.errors import FacetError

FORMAT_VERSION = 2

# Format 1 lacks these, and all that is optional below. Its activity comes from its embedding.
_MISSING_IN_FORMAT_1 = {"depth": 0.0, "log_base": np.e}

Names = NDArray[np.object_]


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """All that scores a cell. Arrays have a row for each gene that some programme uses."""

    genes: Names
    symbols: Names
    identifiers: Names
    repeated: Mask
    positions: Indices
    n_columns: int
    loadings: Floats
    mean: Floats
    deviation: Floats
    regression: Floats
    scale: bool
    max_value: float
    normaliser: Normaliser
    confounders: list[Confounder]
    linear_mean: Floats | None = None
    linear_deviation: Floats | None = None
    embedding_shift: Floats | None = None
    activity_shift: Floats | None = None
    unmixed: bool = True
    left_out: Names | None = None
    zero_filled: Names | None = None

    def thaw(self) -> Model:
        """The model as the pipeline applies it."""
        places, linear = (self.n_columns, self.positions), None
        moments = self.mean, self.deviation
        transform = Transform(
            self.normaliser.expression, *places, *moments, self.scale, self.max_value
        )
        if self.linear_mean is not None and self.linear_deviation is not None:
            moments = self.linear_mean, self.linear_deviation
            linear = Transform(self.normaliser.linear, *places, *moments, True, MAX_LINEAR_VALUE)
        unmixing = unmixing_of(self.loadings) if self.unmixed else None
        shifts = self.embedding_shift, self.activity_shift
        return Model(transform, self.loadings, self.regression, linear, unmixing, *shifts)


@dataclass(frozen=True, kw_only=True)
class Members:
    """A row for each gene of each programme, as :func:`facet_dask.get.members` shows them."""

    component: Indices
    gene: Names
    symbol: Names
    effect: Floats
    statistic: Floats
    fdr: Floats


@dataclass(frozen=True, kw_only=True)
class Record:
    """Each field is an entry of `uns[key]`, which docs/results.md explains. None is left out."""

    method: str
    scores_key: str = ""
    activity_key: str | None = None
    version: str = __version__
    libraries: dict[str, str] | None = None
    params: dict[str, Any]
    model: ModelRecord
    names: Names
    genes: Names
    symbols: Names
    detected_symbols: Names | None = None
    detected_identifiers: Names | None = None
    n_cells: int
    n_eligible_genes: int
    ranked: bool
    variance: Floats
    variance_ratio: Floats
    n_passes: int
    genes_per_pass: Indices
    warnings: list[str]
    # From the solver.
    objective: float | None = None
    refit_objective: float | None = None
    converged: bool | None = None
    n_iter: int | None = None
    route: str | None = None
    order: Indices | None = None
    trace: dict[str, Floats] | None = None
    identified_at: int | None = None
    margins: Floats | None = None
    n_candidates: int | None = None
    strength: Floats | None = None
    noise_strength: Floats | None = None
    depth_share: Floats | None = None
    # From `tl.members`.
    members: Members | None = None
    # From `tl.aspca`.
    noise_variance: float | None = None
    # From `tl.stability`.
    stability: Floats | None = None
    gene_frequency: Floats | None = None
    n_refits: int | None = None
    stability_by: str | None = None  # The column whose groups were kept whole, or "".
    # The column of samples, once it is known, and the one that carries each programme, or "".
    sample: str | None = None
    carried_by: Names | None = None
    # From `tl.compare`, about these very cells, and from `tl.recurrent`.
    comparisons: list[Comparison] = field(default_factory=list)
    recurrence: Recurrence | None = None
    # From `tl.project`.
    coverage: Floats | None = None
    missing_genes: Names | None = None
    projection: dict[str, Any] | None = None
    # From the commands `run` and `batch`.
    input: str | None = None
    signature: str | None = None

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any], **further: Any) -> Self:
        entries = _loaded(stored)
        if entries["format_version"] > FORMAT_VERSION:
            raise FacetError(
                f"This result has format version {entries['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade facet-dask."
            )
        try:
            model = _MISSING_IN_FORMAT_1 | entries["model"]
            model["normaliser"] = Normaliser.from_stored(model, entries["params"])
            model["confounders"] = list(map(Confounder.from_stored, _listed(model, "confounders")))
            entries["model"] = ModelRecord(**_fields_of(ModelRecord, model))
            entries["warnings"] = _listed(entries, "warnings")
            compared = _listed(entries, "comparisons")
            entries["comparisons"] = [Comparison(**found) for found in compared]
            if "members" in entries:
                entries["members"] = Members(**entries["members"])
            if "recurrence" in entries:
                entries["recurrence"] = Recurrence(**entries["recurrence"])
            return cls(**_fields_of(Record, entries), **further)
        except (KeyError, TypeError):
            raise FacetError(
                "The result in `uns` is incomplete, as after concatenating data with different "
                "fits. Fit the whole, or score it with `fd.tl.project`."
            ) from None

    def to_uns(self) -> dict[str, Any]:
        model = _fields_of(ModelRecord, vars(self.model))
        model |= model.pop("normaliser").to_stored()
        model["confounders"] = [confounder.to_stored() for confounder in self.model.confounders]
        entries = _fields_of(Record, vars(self)) | {"model": model}
        entries["comparisons"] = [vars(found) for found in self.comparisons] or None
        entries["members"] = self.members and vars(self.members)
        entries["recurrence"] = self.recurrence and vars(self.recurrence)
        return _storable({"format_version": FORMAT_VERSION, **entries})


def is_record(entry: Any) -> bool:
    return isinstance(entry, dict) and {"format_version", "model"} <= entry.keys()


def keys_in_obsm(entry: Mapping[str, Any]) -> set[str]:
    """Where a stored record has its scores, even if the rest of it cannot be read."""
    return {str(entry[name]) for name in ("scores_key", "activity_key") if name in entry}


def _fields_of(kind: type, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: entries[f.name] for f in fields(kind) if f.name in entries}


def _listed(entries: Mapping[str, Any], name: str) -> list[Any]:
    numbered = entries.get(name, {})  # `ad.concat` drops it if it is empty.
    return [numbered[number] for number in sorted(numbered, key=int)]


def _storable(entry: Any) -> Any:
    """A copy that h5ad and Zarr can hold: lists become dictionaries by number."""
    if isinstance(entry, list):
        entry = {str(number): item for number, item in enumerate(entry)}
    if isinstance(entry, dict):
        return {name: _storable(value) for name, value in entry.items() if value is not None}
    return entry.copy() if isinstance(entry, np.ndarray) else entry


def _loaded(entry: Any) -> Any:
    """Plain Python and NumPy values, whichever reader made the entry."""
    if isinstance(entry, dict):
        # `read_lazy` leaves even these arrays on disk. They are loaded once, for good.
        for name in [name for name, value in entry.items() if hasattr(value, "__dask_graph__")]:
            entry[name] = entry[name].compute(scheduler="synchronous")[()]
        return {name: _loaded(value) for name, value in entry.items()}
    if np.isscalar(entry):
        return entry.item() if isinstance(entry, np.generic) else entry
    array = np.asarray(entry)
    return (
        array.item()
        if array.ndim == 0
        else array.astype(object, copy=False)
        if array.dtype.kind in "OUT"
        else array
    )
