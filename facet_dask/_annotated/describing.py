"""A fit as the record that is stored."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np

from facet_dask._annotated import genes
from facet_dask._annotated.columns import text
from facet_dask._annotated.record import ModelRecord, Names, Record
from facet_dask._annotated.request import Request
from facet_dask._annotated.results import ranked_rows
from facet_dask._core.decompose import Decomposition
from facet_dask._core.types import Floats
from facet_dask._pipeline.fit import Fit

_GENES_IN_A_NAME = 3


def describe_fit(fit: Fit, request: Request, params: Mapping[str, Any], **entries: Any) -> Record:
    """`params` are the method's own options, and `entries` the fields that the fit cannot fill."""
    var, transform, linear = request.matrix.var, fit.model.transform, fit.model.linear
    normaliser, n_eligible = fit.statistics.normaliser, fit.n_eligible_genes
    symbols, identifiers = genes.symbols(var), genes.identifiers(var)
    detected = np.flatnonzero(fit.statistics.moments.detected.any(axis=0))
    joined = request.adata.uns.get("joined_genes", {})
    model = ModelRecord(
        genes=text(var.index[transform.genes]),
        symbols=text(symbols[transform.genes]),
        identifiers=text(identifiers[transform.genes]),
        left_out=text(joined["left_out"]) if "left_out" in joined else None,
        zero_filled=text(joined["zero_filled"]) if "zero_filled" in joined else None,
        repeated=var.index.duplicated(keep=False)[transform.genes],
        positions=transform.genes,
        n_columns=transform.n_columns,
        loadings=fit.model.loadings,
        mean=transform.mean,
        deviation=transform.deviation,
        regression=fit.model.regression,
        linear_mean=None if linear is None else linear.mean,
        linear_deviation=None if linear is None else linear.deviation,
        embedding_shift=fit.model.embedding_shift,
        activity_shift=fit.model.activity_shift,
        scale=transform.scale,
        max_value=transform.max_value,
        normaliser=normaliser,
        confounders=request.confounders,
    )
    params = {**request.options.values(), **params, "normalize": normaliser.keyword}
    return Record(
        params={name: _as_array(value) for name, value in params.items() if np.size(value)},
        libraries=_library_versions(),
        model=model,
        names=_default_names(model.symbols, model.loadings),
        genes=text(var.index[fit.genes]),
        symbols=text(symbols[fit.genes]),
        detected_symbols=text(symbols[detected]),
        detected_identifiers=None if identifiers.equals(symbols) else text(identifiers[detected]),
        n_cells=request.data.n_cells,
        n_eligible_genes=n_eligible,
        ranked=fit.statistics.n_genes(n_eligible) < n_eligible,
        variance=fit.components.variance,
        variance_ratio=fit.components.variance_ratio,
        n_passes=len(fit.genes_per_pass),
        genes_per_pass=np.array(fit.genes_per_pass),
        **entries,
    )


def describe_ascent(result: Decomposition) -> dict[str, Any]:
    """The fields that FACET's solver fills."""
    shared = "objective refit_objective converged n_iter trace identified_at margins"
    own = {
        "route": result.method.route,
        "order": result.components.order,
        "n_candidates": result.method.n_comps,
    }
    return {name: getattr(result, name) for name in shared.split()} | own


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("anndata", "dask", "numba", "numpy", "scipy")}


def _as_array(value: Any) -> Any:
    if not np.ndim(value):
        return value
    return text(value) if isinstance(next(iter(value)), str) else np.asarray(value)


def _default_names(symbols: Names, loadings: Floats) -> Names:
    names: list[str] = []
    for number, component in enumerate(loadings.T):
        # Names become `obs` columns, in which h5ad forbids a slash.
        name = "+".join(symbols[ranked_rows(component)[:_GENES_IN_A_NAME]]).replace("/", "_")
        names.append(name if name and name not in names else f"{name or 'empty'} ({number})")
    return text(names)
