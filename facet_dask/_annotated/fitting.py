"""Fitting an AnnData with the arguments of a call, and storing the result in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.describing import describe_ascent, describe_fit
from facet_dask._annotated.record import Record
from facet_dask._annotated.request import Request
from facet_dask._annotated.storing import check_key, store
from facet_dask._core.aspca import sparse_axes
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._pipeline.fit import Fit, fit_facet, needs_of
from facet_dask._pipeline.prepare import prepare
from facet_dask.errors import collected_warnings


def add_facet(adata: AnnData, arguments: Mapping[str, Any]) -> AnnData | None:
    with collected_warnings() as warnings:
        request = Request.of(adata, arguments, for_activity=True)
        check_key(adata, "facet", arguments["key_added"])
        data, method = request.data, request.method(arguments)
        with prepare(
            data, request.preprocessing, needs_of(data, method), request.resources
        ) as ready:
            fit, solution, evidence = fit_facet(ready, method)
    entries = {
        "method": "facet",
        "warnings": warnings,
        **describe_ascent(solution),
        **vars(evidence),
    }
    record = describe_fit(fit, request, method.as_given(), **entries)
    return store_fit(adata, record, fit, request, arguments)


def add_aspca(adata: AnnData, arguments: Mapping[str, Any]) -> AnnData | None:
    with collected_warnings() as warnings:
        request = Request.of(adata, arguments, for_activity=True)
        check_key(adata, "aspca", arguments["key_added"])
        data, count, denoise = request.data, request.method(arguments).n_comps, arguments["denoise"]

        def needs(n_genes: int) -> MemoryEstimate:
            return MemoryEstimate.of_gram(n_genes) | MemoryEstimate.of_scores(
                data.shape[0], 2 * count
            )

        with prepare(data, request.preprocessing, needs, request.resources) as ready:
            covariance = ready.covariance(ready.select_genes())
            dense = covariance.materialise()
            noise = float(np.median(dense.diagonal()))
            axes = sparse_axes(dense, count, noise * denoise, data.n_cells)
            fit = Fit.score(ready, covariance, axes)
    params = {"n_comps": count, "denoise": denoise}
    record = describe_fit(
        fit, request, params, method="aspca", warnings=warnings, noise_variance=noise
    )
    return store_fit(adata, record, fit, request, arguments)


def store_fit(
    adata: AnnData, record: Record, fit: Fit, request: Request, arguments: Mapping[str, Any]
) -> AnnData | None:
    loadings = pd.DataFrame(fit.model.wide_loadings(), index=request.matrix.var.index)
    return store(
        adata,
        record,
        request.for_every_cell(fit.scores),
        loadings,
        arguments["key_added"],
        var=request.matrix.var,
        copy=arguments["copy"],
    )
