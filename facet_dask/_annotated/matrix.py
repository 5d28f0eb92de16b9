"""Choosing among an AnnData's matrices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from facet_dask._annotated import genes
from facet_dask._core.types import Mask
from facet_dask._engine.job import Cells
from facet_dask._pipeline.dataset import Dataset
from facet_dask._sources.anndata_internals import view_origin
from facet_dask._sources.derived import Remapped
from facet_dask._sources.dispatch import as_source, lazy_matrix
from facet_dask._sources.source import Source
from facet_dask.errors import FacetError, format_list


@dataclass(frozen=True)
class Matrix:
    """One of an AnnData's matrices, with the `var` that labels it."""

    source: Source
    var: Any
    is_gene: Mask

    @classmethod
    def choose(cls, adata: AnnData, layer: str | None, use_raw: bool) -> Matrix:
        if not isinstance(adata, AnnData):
            raise FacetError(
                f"Expected an AnnData, not {type(adata).__name__}. Open a file with `fd.read`; "
                "for a plain matrix, use `fd.Facet`."
            )
        if use_raw and layer is not None:
            raise FacetError("`layer` and `use_raw` both choose the matrix. Give one.")
        holder: Any = adata.raw if use_raw else adata
        try:
            if layer is not None:
                matrix = adata.layers[layer]
            elif holder is None:
                matrix = None
            elif adata.isbacked and adata.is_view:
                matrix = lazy_x(adata, raw=use_raw)
            else:
                matrix = holder.X
        except KeyError:  # Also how a backed file says that it has no X.
            matrix = None
        if matrix is None:
            wanted = "raw.X" if use_raw else "X" if layer is None else f"layer {layer!r}"
            raise FacetError(f"The data have no {wanted}. {_choices(adata)}")
        source, is_gene = as_source(matrix), genes.expression_features(holder.var)
        if is_gene is None:
            return cls(source, holder.var, np.ones(source.shape[1], dtype=bool))
        # Other features are dropped on reading, so that they stay out of the cell totals too.
        targets = np.where(is_gene, np.arange(len(is_gene)), -1)
        return cls(Remapped(source, targets, len(targets)), holder.var, is_gene)

    def dataset(self, adata: AnnData, cells: Cells) -> Dataset:
        forced = np.zeros_like(self.is_gene)
        return Dataset(self.source, self.is_gene, forced, cells, adata.obs_names, self.var.index)


def lazy_x(adata: AnnData, *, raw: bool = False) -> Any:
    """`X` or `raw.X` of backed data as a Dask array. Of a view, anndata would load all of it."""
    if not adata.is_view:
        return lazy_matrix(as_source(adata.raw.X if raw else adata.X))
    parent, cells, genes = view_origin(adata)
    rows = lazy_x(parent, raw=raw)[cells]
    return rows if raw else rows[:, genes]


def _choices(adata: AnnData) -> str:
    choices = [f"layer={name!r}" for name in adata.layers if name is not None]
    choices += ["use_raw=True"] * (adata.raw is not None)
    if choices:
        return f"Choose a matrix with one of: {format_list(choices, 20)}."
    return "They have no `layer` or `raw` to choose instead. Use the file that holds the counts."
