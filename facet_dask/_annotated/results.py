"""A result in an AnnData: its record in `uns`, with its arrays in `obsm` and `varm`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated import genes
from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.provenance import has_foreign_rows
from facet_dask._annotated.record import Record, is_record
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._engine.design import Design
from facet_dask.errors import FacetError, format_list


def ranked_rows(loadings: Floats) -> Indices:
    """The rows of one component's genes, strongest first."""
    return np.argsort(-np.abs(loadings), kind="stable")[: np.count_nonzero(loadings)]


def result_keys(adata: AnnData) -> list[str]:
    return [key for key, entry in adata.uns.items() if is_record(entry)]


@dataclass(frozen=True, kw_only=True)
class Result(Record):
    """The result that `adata` holds under `key`."""

    adata: AnnData = field(repr=False)
    key: str

    @classmethod
    def of(cls, adata: AnnData, key: str = "facet") -> Result:
        if key not in (keys := result_keys(adata)):
            listed = f"Its results are under {format_list(keys)}: set `key`."
            remedy = listed if keys else "Run `fd.tl.facet`."
            raise FacetError(f"The data hold no result under {key!r}. {remedy}")
        return cls.from_uns(adata.uns[key], adata=adata, key=key)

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
                f"There is no programme {format_list(unknown)}. Give a number below "
                f"{len(names)}, or one of: {format_list(names, 50)}."
            )
        return [names.index(c) if isinstance(c, str) else int(c) for c in wanted]

    @property
    def reading(self) -> dict[str, Any]:
        """The `layer`, `use_raw` and `normalize` with which these cells were scored."""
        return self.projection or self.params

    @property
    def embedding(self) -> NDArray[Any]:
        return self._array("obsm", self.scores_key)

    @cached_property
    def scores(self) -> NDArray[Any]:
        """The activity, which every table and plot shows."""
        if self.activity_key is None:
            return self.model.thaw().finish([self.embedding], Design()).activity
        activity = self._array("obsm", self.activity_key)
        if activity.shape[1] != len(self.names) or has_foreign_rows(activity, self.model.loadings):
            raise FacetError(
                f"obsm[{self.activity_key!r}] holds the scores of another fit than "
                f"uns[{self.key!r}], as after concatenating data that were fitted apart. Fit the "
                "whole, or score it with `fd.tl.project`."
            )
        return activity

    @property
    def above_noise(self) -> Mask:
        """Where this was not measured, no programme is held to be noise."""
        if self.strength is None or self.noise_strength is None:
            return np.ones(len(self.names), bool)
        return self.strength > self.noise_strength

    def slots(self) -> dict[str, dict[str, Any]]:
        """All that it consists of, in memory, by slot of the AnnData and by key."""
        per_cell = filter(None, (self.scores_key, self.activity_key))
        return {
            "obsm": {key: self._array("obsm", key) for key in per_cell},
            "varm": {self.key: self._array("varm", self.key)},
            "uns": {self.key: self.adata.uns[self.key]},
        }

    def columns_in(self, var: Any) -> Indices:
        """Where the model's genes are in another `var`, or -1."""
        return genes.find(GeneLabels.of_model(self.model), GeneLabels.of(var))

    def _array(self, slot: str, key: str) -> NDArray[Any]:
        if key not in getattr(self.adata, slot):
            raise FacetError(
                f"{slot}[{key!r}] is gone. Get it back with `fd.tl.project`, with these data as "
                "the reference too."
            )
        return np.asarray(getattr(self.adata, slot)[key])
