"""Programmes from elsewhere: weights of genes, without the statistics of any cells."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.describing import describe_fit
from facet_dask._annotated.record import ModelRecord, Record
from facet_dask._annotated.request import Request
from facet_dask._annotated.storing import store
from facet_dask._core.components import Components
from facet_dask._core.types import Floats, Indices
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._kernels.products import padded_width
from facet_dask._options.table import DataOptions
from facet_dask._pipeline.fit import Fit
from facet_dask._pipeline.model import Model, unmixing_of
from facet_dask._pipeline.normalisers import LoggedCounts
from facet_dask._pipeline.prepare import prepare
from facet_dask._pipeline.scoring import Scores
from facet_dask.errors import FacetError

#: The `method` of their results.
IMPORTED = "imported"


def as_reference(weights: pd.DataFrame, source: str, *, unmixed: bool) -> AnnData:
    """Data of no cells, with a result whose loadings are `weights`: genes × programmes."""
    genes, (n_genes, count) = text(weights.index), weights.shape
    options, unknown = DataOptions(), np.full(n_genes, np.nan)
    model = ModelRecord(
        genes=genes,
        symbols=genes,
        identifiers=genes,
        repeated=weights.index.duplicated(keep=False),
        positions=np.arange(n_genes),
        n_columns=n_genes,
        loadings=_unit(weights.to_numpy(np.float64)),
        mean=unknown,
        deviation=unknown,
        regression=np.zeros((1, n_genes)),
        scale=True,
        max_value=options.max_value,
        normaliser=LoggedCounts(kind="counts", n_columns=n_genes, target_sum=options.target_sum),
        confounders=[],
        unmixed=unmixed,
    )
    params = {name: value for name, value in options.values().items() if np.isscalar(value)}
    record = Record(
        method=IMPORTED,
        params=params | {"programmes": source, "normalize": True},
        model=model,
        names=text(weights.columns),
        genes=genes,
        symbols=genes,
        n_cells=0,
        n_eligible_genes=n_genes,
        ranked=False,
        variance=np.full(count, np.nan),
        variance_ratio=np.full(count, np.nan),
        n_passes=0,
        genes_per_pass=np.zeros(0, np.intp),
        warnings=[],
    )
    reference = AnnData(var=pd.DataFrame(index=genes))
    scores = Scores(*np.zeros((2, 0, count), np.float32))
    store(reference, record, scores, pd.DataFrame(model.loadings, reference.var_names), None)
    return reference


def lacks_statistics(record: Record) -> bool:
    return record.n_cells == 0


def score_imported(
    adata: AnnData, imported: Record, columns: Indices, arguments: Mapping[str, Any]
) -> tuple[Record, Fit]:
    """Standardise the genes, which are at `columns`, among these cells, and score them.

    The record has these cells' statistics, so it scores further cells as any fit's does.
    """
    request = Request.of(adata, {**arguments, "n_top_genes": "all"}, for_activity=True)
    count = len(imported.names)

    def needs(n_genes: int) -> MemoryEstimate:
        scores = MemoryEstimate.of_scores(adata.n_obs, 2 * count)
        return MemoryEstimate(8 * n_genes * padded_width(count), 64 * n_genes * count) | scores

    rows = np.flatnonzero(columns >= 0)
    rows = rows[np.argsort(columns[rows])]
    with prepare(
        request.data, request.preprocessing, needs, request.resources, n_genes=len(rows)
    ) as ready:
        rows = rows[ready.statistics.moments[:, columns[rows]].pooled().variance() > 0]
        if not len(rows):
            raise FacetError(
                "Programmes from a file are scored against the mean of the cells that you give, "
                "and none of their genes varies among these. Give the whole data set."
            )
        genes, loadings = columns[rows], _unit(imported.model.loadings[rows])
        covariance = ready.covariance(genes)
        image = covariance.product(loadings)
        model = Model.freeze(covariance, ready.linear_transform(genes), loadings)
        scored = model.multiply(ready.engine, np.float32)
        components = Components(
            loadings=loadings,
            image=image,
            variance=(loadings * image).sum(axis=0),
            total_variance=covariance.diagonal().sum(),
            order=np.arange(count),
            flips=np.ones(count),
        )
    scored.warn_about_empty_cells()
    products = scored.take()
    # Clipping leaves the standardised values a mean that is not quite zero.
    centre = products[-1].mean(axis=0, dtype=np.float64, keepdims=True)
    unmixing = unmixing_of(loadings) if imported.model.unmixed else np.eye(count)
    model = replace(model, unmixing=unmixing, activity_shift=-centre @ unmixing)
    fit = Fit(
        components=components,
        model=model,
        genes=genes,
        n_eligible_genes=len(genes),
        statistics=ready.statistics,
        scores=model.finish(products, request.data.cells.design),
        genes_per_pass=ready.engine.genes_per_pass,
    )
    source = {"programmes": imported.params["programmes"]}
    record = describe_fit(fit, request, source, method=IMPORTED, warnings=[])
    frozen = replace(record.model, unmixed=imported.model.unmixed)
    return replace(record, names=imported.names, model=frozen), fit


def _unit(weights: Floats) -> Floats:
    norms = np.linalg.norm(weights, axis=0)
    return weights / np.where(norms > 0, norms, 1)
