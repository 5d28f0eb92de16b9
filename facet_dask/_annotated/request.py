"""From an AnnData and the arguments of a call to the inputs of the pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated import genes
from facet_dask._annotated.columns import column, mask
from facet_dask._annotated.confounders import Confounder
from facet_dask._annotated.matrix import Matrix
from facet_dask._core.method import Method
from facet_dask._core.types import Mask
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._options.option import as_names
from facet_dask._options.table import DataOptions, Resources
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.droplets import cells_with
from facet_dask._pipeline.fit import count_components
from facet_dask._pipeline.prepare import expected_genes
from facet_dask._pipeline.scoring import Scores
from facet_dask._pipeline.statistics import Preprocessing
from facet_dask._sources.derived import SomeRows
from facet_dask.errors import FacetError, format_list, warn

# The numbers of spots on Visium's slides, whose raw matrices come without positions.
_SLIDES = (4_992, 14_336)


@dataclass(frozen=True)
class Request:
    """A call's options, checked against the data. Masks that are not columns are arrays here."""

    adata: AnnData
    options: DataOptions
    resources: Resources
    matrix: Matrix
    data: Dataset
    preprocessing: Preprocessing
    confounders: list[Confounder]
    #: The cells that `min_counts` keeps, if it is given. `data` has only these.
    kept: Mask | None = None

    @classmethod
    def of(
        cls,
        adata: AnnData,
        arguments: Mapping[str, Any],
        *,
        for_activity: bool = False,
        kept: Mask | None = None,
    ) -> Request:
        """`min_counts` costs a pass over the matrix, unless the cells that it `kept` are known."""
        options, resources = DataOptions.among(arguments), Resources.among(arguments)
        matrix = Matrix.choose(adata, options.layer, options.use_raw)
        chosen = mask(adata.obs, options.mask_obs, "mask_obs")
        allowed = mask(matrix.var, options.mask_var, "mask_var")
        options = replace(
            options,
            mask_obs=options.mask_obs if isinstance(options.mask_obs, str) else chosen,
            mask_var=options.mask_var if isinstance(options.mask_var, str) else allowed,
        )
        eligible, forced = _candidates(matrix, options, allowed)
        data, obs = matrix.dataset(adata, Cells()), adata.obs
        if options.min_counts and kept is None:
            kept = cells_with(options.min_counts, data, resources)
        if kept is not None:
            data = replace(data, source=SomeRows(data.source, kept))
            obs, chosen = obs.iloc[np.flatnonzero(kept)], None if chosen is None else chosen[kept]
        cells, confounders = _cells(obs, options, chosen)
        preprocessing = Preprocessing.among(
            options.values(),
            log_base=stated_base(adata, options.layer),
            is_spatial=_is_spatial(adata),
            for_activity=for_activity,
        )
        marked = _highly_variable(matrix) if options.n_top_genes == "auto" else None
        if marked is not None and allowed is not None and not (allowed & ~marked).any():
            preprocessing = replace(preprocessing, n_top_genes="all")  # They are chosen already.
        if not (eligible | forced).any() and len(eligible):
            raise FacetError("No gene is left by `mask_var` and `exclude_genes`. Loosen them.")
        data = replace(data, cells=cells, eligible=eligible, forced=forced, marked=marked)
        data = replace(data, may_pool_batches=options.selection != "dispersion")
        return cls(adata, options, resources, matrix, data, preprocessing, confounders, kept)

    def of_kept_cells(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a row for each cell of `adata` to one for each cell of `data`."""
        return values if self.kept is None else values[self.kept]

    def for_every_cell(self, scores: Scores) -> Scores:
        """The way back. Cells that were left out get zeros."""
        if self.kept is None:
            return scores
        padded = Scores(*(np.zeros((len(self.kept), s.shape[1]), s.dtype) for s in scores))
        padded.embedding[self.kept], padded.activity[self.kept] = scores
        return padded

    def method(self, arguments: Mapping[str, Any]) -> Method:
        """The data choose the number and the sizes, unless the arguments give or imply them."""
        count, sizes = arguments.get("n_comps"), arguments.get("genes_per_comp")
        sizes = None if isinstance(sizes, str) and sizes == "auto" else sizes
        each: list[Any] = [sizes, arguments.get("gamma"), arguments.get("weights")]
        lists = [values for values in each if np.ndim(values)]
        count = len(lists[0]) if count is None and lists else count
        n_genes = expected_genes(self.data, self.preprocessing)
        settled = {
            "n_comps": count_components(count, self.data.n_cells, n_genes),
            "genes_per_comp": sizes,
        }
        chooses_sizes = sizes is None and arguments.get("gamma") is None
        return Method.among(
            {**arguments, **settled}, chooses_number=count is None, chooses_sizes=chooses_sizes
        )


def _highly_variable(matrix: Matrix) -> Mask | None:
    """scanpy's selection. Saving a concatenation can turn it into text."""
    if "highly_variable" not in matrix.var.columns:
        return None
    values = column(matrix.var, "highly_variable", "var").astype(str).str.lower()
    return np.asarray(values.isin(["true", "1", "1.0"]))


def _cells(obs: Any, options: DataOptions, chosen: Mask | None) -> tuple[Cells, list[Confounder]]:
    if chosen is not None and chosen.sum() < 2:
        raise FacetError(f"`mask_obs` leaves {chosen.sum()} cells, and a fit needs two.")
    named = [(name, "batch_key") for name in as_names(options.batch_key)]
    if len(named) > 1:
        raise FacetError("`batch_key` takes one column. Give the others as `covariates`.")
    named += [(name, "covariates") for name in options.covariates]
    confounders = [Confounder.learn(obs, n, chosen, option=option) for n, option in named]
    terms = tuple(confounder.term(obs) for confounder in confounders)
    cells = Cells(mask=chosen, design=Design(terms))
    if options.batch_key is not None:
        cells = replace(cells, batches=terms[0].values, n_batches=terms[0].width)
    return cells, confounders


def _candidates(matrix: Matrix, options: DataOptions, allowed: Mask | None) -> tuple[Mask, Mask]:
    """The genes that may be selected, and those that must be."""
    excluded, unknown = genes.listed(matrix.var, options.exclude_genes)
    if unknown:
        warn(f"`exclude_genes` names genes that the data lack: {format_list(unknown)}.")
    forced, unknown = genes.listed(matrix.var, options.include_genes)
    if unknown:
        raise FacetError(f"`include_genes` names genes that the data lack: {format_list(unknown)}.")
    eligible = matrix.is_gene & ~excluded
    return eligible if allowed is None else eligible & allowed, forced & matrix.is_gene


def _is_spatial(adata: AnnData) -> bool:
    return "spatial" in adata.obsm or "in_tissue" in adata.obs.columns or adata.n_obs in _SLIDES


def stated_base(adata: AnnData, layer: str | None) -> float | None:
    """As scanpy's `log1p` records it. The record does not say that any layer is logged."""
    record = adata.uns.get("log1p")
    if not isinstance(record, dict):
        return None
    if (base := record.get("base")) is None:
        return np.e if layer is None else None
    return float(base)
