"""Fitting an AnnData's samples with the arguments of a call, and storing what recurs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from facet_dask._annotated.columns import column
from facet_dask._annotated.describing import describe_fit
from facet_dask._annotated.fitting import store_fit
from facet_dask._annotated.record import Names
from facet_dask._annotated.request import Request
from facet_dask._annotated.samples import levels_of
from facet_dask._annotated.storing import check_key
from facet_dask._annotated.studies import Recurrence
from facet_dask._core.types import Indices
from facet_dask._options.option import check_count, check_positive
from facet_dask._pipeline.recurrent import Recurring, fit_recurrent
from facet_dask.errors import FacetError, collected_warnings, format_list, warn


def add_recurrent(adata: AnnData, arguments: Mapping[str, Any]) -> AnnData | None:
    for name in ("min_samples", "min_cells", "genes_per_comp"):
        if arguments[name] is not None:
            check_count(name, arguments[name])
    with collected_warnings() as warnings:
        request = Request.of(adata, arguments, for_activity=True)
        check_key(adata, "recurrent", arguments["key_added"])
        method, sample = request.method(arguments), arguments["sample"]
        codes, names = _samples(request, sample, max(arguments["min_cells"] or 0, 2))
        rule = _rule(arguments["min_samples"], arguments["min_similarity"], len(names))
        fit, similarity = fit_recurrent(
            request.data, request.preprocessing, method, request.resources, codes, rule
        )
    sizes = np.bincount(codes[codes >= 0])
    found = Recurrence(sample=sample, samples=names, n_cells=sizes, similarity=similarity)
    params = {name: value for name, value in method.as_given().items() if name in arguments}
    params |= {"sample": sample, "min_cells": arguments["min_cells"], **rule._asdict()}
    record = describe_fit(
        fit, request, params, method="recurrent", warnings=warnings, recurrence=found
    )
    return store_fit(adata, record, fit, request, arguments)


def _samples(request: Request, sample: str, min_cells: int) -> tuple[Indices, Names]:
    """The samples that are fitted, and each cell's number among them, or -1."""
    codes, names = levels_of(column(request.adata.obs, sample, "sample"))
    codes = codes if request.kept is None else codes[request.kept]
    if (chosen := request.data.cells.mask) is not None:
        codes = np.where(chosen, codes, -1)
    sizes = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
    if (is_fitted := sizes >= min_cells).sum() < 2:
        raise FacetError(
            f"Recurrence needs two samples of at least {min_cells} cells, and {sample!r} has "
            f"{is_fitted.sum()}. Choose another `sample`, or lower `min_cells`."
        )
    if len(small := names[~is_fitted & (sizes > 0)]):
        listed = format_list(small, 10)
        warn(f"Samples of under {min_cells} cells are scored, not fitted: {listed}.", routine=True)
    numbers = np.where(is_fitted, np.cumsum(is_fitted) - 1, -1)
    return np.append(numbers, -1)[codes], names[is_fitted]


def _rule(min_samples: int | None, min_similarity: float, n_samples: int) -> Recurring:
    check_positive("min_similarity", min_similarity)
    if min_similarity >= 1:
        raise FacetError(
            f"`min_similarity` is a cosine, and must be below 1, not {min_similarity}."
        )
    if min_samples is not None and not 2 <= min_samples <= n_samples:
        raise FacetError(
            f"`min_samples` must be from 2 to {n_samples}, the samples that have enough cells."
        )
    return Recurring(min_samples or int(np.clip(n_samples // 5, 2, 5)), float(min_similarity))
