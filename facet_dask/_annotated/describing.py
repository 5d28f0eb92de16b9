"""A fit as the entries of `uns`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from facet_dask._annotated import genes
from facet_dask._annotated.columns import text
from facet_dask._annotated.request import Request
from facet_dask._annotated.results import FORMAT_VERSION, ranked_rows
from facet_dask._core.decompose import Decomposition
from facet_dask._core.types import Floats
from facet_dask._pipeline.fit import Fit
from facet_dask._version import __version__

_GENES_IN_A_NAME = 3


def describe_fit(fit: Fit, request: Request, params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `uns` that every method has."""
    var, transform, kind = request.matrix.var, fit.model.transform, fit.census.kind
    used, eligible = transform.genes, request.data.eligible | request.data.forced
    in_model = var.iloc[used]
    model = {
        "genes": text(in_model.index),
        "symbols": text(genes.symbols(in_model)),
        "identifiers": text(genes.identifiers(in_model)),
        "positions": used,
        "n_columns": transform.n_columns,
        "repeated": var.index.duplicated(keep=False)[used],
        "loadings": fit.model.loadings,
        "mean": transform.mean,
        "deviation": transform.deviation,
        "regression": fit.model.regression,
        "input": kind,
        "depth": fit.census.depth,
        "target_sum": transform.expression.target_sum,
        "scale": bool(transform.scale),
        "max_value": transform.max_value,
        "confounders": {str(i): c.to_stored() for i, c in enumerate(request.confounders)},
    }
    return {
        "format_version": FORMAT_VERSION,
        "version": __version__,
        "params": {**params, "normalize": transform.expression.target_sum > 0},
        "n_cells": request.data.n_cells,
        "n_eligible_genes": int(eligible.sum()),
        "ranked": request.preprocessing.n_genes(int(eligible.sum()), kind) < eligible.sum(),
        "genes": text(var.index[fit.genes]),
        "symbols": text(genes.symbols(var.iloc[fit.genes])),
        "names": _default_names(model["symbols"], fit.model.loadings),
        "variance": fit.components.variance,
        "variance_ratio": fit.components.variance_ratio,
        "n_passes": len(fit.genes_per_pass),
        "genes_per_pass": np.array(fit.genes_per_pass),
        "warnings": {str(i): concern for i, concern in enumerate(fit.concerns)},
        "model": model,
    }


def describe_ascent(result: Decomposition) -> dict[str, Any]:
    """The entries of `uns` that FACET adds."""
    refit = {} if result.refit_objective is None else {"refit_objective": result.refit_objective}
    return {
        "objective": result.objective,
        "converged": result.converged,
        "n_iter": result.n_iter,
        "trace": result.trace,
        "identified_at": result.identified_at,
        "order": result.components.order,
        "margins": result.margins,
        **refit,
    }


def _default_names(symbols: Any, loadings: Floats) -> NDArray[np.object_]:
    names: list[str] = []
    for number, component in enumerate(loadings.T):
        # Names become `obs` columns, in which h5ad forbids a slash.
        name = "+".join(symbols[ranked_rows(component)[:_GENES_IN_A_NAME]]).replace("/", "_")
        names.append(name if name and name not in names else f"{name or 'empty'} ({number})")
    return text(names)
