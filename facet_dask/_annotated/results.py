"""A stored result, read back from `obsm`, `varm` and `uns`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated import genes
from facet_dask._annotated.columns import text
from facet_dask._annotated.confounders import Confounder
from facet_dask._core.types import Floats, Indices
from facet_dask._kernels.expression import Curve, Expression, Transform
from facet_dask._pipeline.model import Model
from facet_dask.errors import FacetError, format_list

FORMAT_VERSION = 1


def ranked_rows(loadings: Floats) -> Indices:
    """The rows of one component's genes, strongest first."""
    return np.argsort(-np.abs(loadings), kind="stable")[: np.count_nonzero(loadings)]


@dataclass(frozen=True)
class Result:
    """The result whose `entries` are `adata.uns[key]`."""

    adata: AnnData
    entries: Mapping[str, Any]

    @classmethod
    def of(cls, adata: AnnData, key: str = "facet") -> Result:
        keys = result_keys(adata)
        if key not in keys:
            remedy = (
                f"Its results are under {format_list(keys)}: set `key`."
                if keys
                else "Run `fd.tl.facet`."
            )
            raise FacetError(f"The data hold no result under {key!r}. {remedy}")
        entries = _in_memory(adata.uns[key])
        if entries["format_version"] > FORMAT_VERSION:
            raise FacetError(
                f"This result has format version {entries['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade facet-dask."
            )
        if "loadings" not in entries["model"] or "names" not in entries:
            raise FacetError(
                f"uns[{key!r}] is incomplete, as after concatenating data with different fits. Fit "
                "the whole, or score it with `fd.tl.project`."
            )
        return cls(adata, entries)

    @property
    def names(self) -> pd.Index:
        return pd.Index(text(self.entries["names"]), name="programme")

    def components(self, chosen: int | str | Iterable[int | str] | None) -> list[int]:
        """Component numbers, from numbers or names. None means all."""
        names = list(self.names)
        if chosen is None:
            return list(range(len(names)))
        wanted = [chosen] if isinstance(chosen, str | int | np.integer) else list(chosen)
        if not wanted:
            raise FacetError("The list of programmes is empty. Name some, or pass None for all.")
        if unknown := [repr(c) for c in wanted if c not in names and c not in range(len(names))]:
            raise FacetError(
                f"There is no programme {format_list(unknown)}. "
                f"Give a number below {len(names)}, or "
                f"one of: {format_list(names, 50)}."
            )
        return [names.index(c) if isinstance(c, str) else int(c) for c in wanted]

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.entries["params"])

    @property
    def reading(self) -> Mapping[str, Any]:
        """The `layer`, `use_raw` and `normalize` with which these cells were scored."""
        return dict(self.entries.get("projection", self.params))

    @property
    def warnings(self) -> list[str]:
        return [str(self.entries["warnings"][k]) for k in sorted(self.entries["warnings"], key=int)]

    @property
    def scores(self) -> NDArray[Any]:
        return slot_of(self.adata, "obsm", self.entries["scores_key"])

    @property
    def loadings(self) -> Floats:
        """A row for each gene that some programme uses."""
        return np.asarray(self.entries["model"]["loadings"])

    def labels(self, kind: str) -> NDArray[np.object_]:
        """The "genes", "symbols" or "identifiers" of the rows of `loadings`."""
        return text(self.entries["model"][kind])

    @property
    def confounders(self) -> list[Confounder]:
        stored = self.entries["model"]["confounders"]
        return [Confounder.from_stored(stored[number]) for number in sorted(stored, key=int)]

    @property
    def model(self) -> Model:
        stored = self.entries["model"]
        target_sum = float(stored["target_sum"])
        transform = Transform(
            Expression(Curve.LOG1P if target_sum else Curve.IDENTITY, target_sum),
            int(stored["n_columns"]),
            genes=np.asarray(stored["positions"]),
            mean=np.asarray(stored["mean"]),
            deviation=np.asarray(stored["deviation"]),
            scale=bool(stored["scale"]),
            max_value=float(stored["max_value"]),
        )
        return Model(transform, self.loadings, np.asarray(stored["regression"]))

    def columns_in(self, var: Any) -> Indices:
        """Where the model's genes are in another `var`, or -1."""
        labellings = [self.labels(kind).tolist() for kind in ("identifiers", "genes", "symbols")]
        repeated = self.labels("genes")[np.asarray(self.entries["model"]["repeated"])]
        return genes.match(labellings, set(repeated), var)


def slot_of(adata: AnnData, slot: str, key: str) -> NDArray[Any]:
    """A result's array in `obsm` or `varm`, in memory."""
    if key not in getattr(adata, slot):
        raise FacetError(
            f"{slot}[{key!r}] is gone. Get it back with `fd.tl.project`, with these data as the "
            "reference too."
        )
    return np.asarray(getattr(adata, slot)[key])


def result_keys(adata: AnnData) -> list[str]:
    return [
        k
        for k, v in adata.uns.items()
        if isinstance(v, dict) and {"format_version", "model"} <= v.keys()
    ]


def _in_memory(entry: Any) -> Any:
    """`read_lazy` leaves even the arrays of `uns` on disk."""
    if isinstance(entry, dict):
        entry.update({name: _in_memory(value) for name, value in entry.items()})
        return entry
    if hasattr(entry, "__dask_graph__"):
        return entry.compute(scheduler="synchronous")[()]
    return entry
