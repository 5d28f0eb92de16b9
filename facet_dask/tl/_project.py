"""Scoring new cells with a frozen model."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.results import Result
from facet_dask._annotated.scales import Scale
from facet_dask._annotated.storing import check_key, store
from facet_dask._core.types import Floats, Mask
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._engine.plan import Resources
from facet_dask._pipeline.fit import empty_cells
from facet_dask._pipeline.preprocess import Normalize, peek
from facet_dask.errors import FacetError, format_list, logger, warn

if TYPE_CHECKING:
    from distributed import Client

_LOW_COVERAGE = 0.9
_TOO_LITTLE_COVERAGE = 0.25


def project(
    adata: AnnData,
    reference: AnnData,
    *,
    key: str = "facet",
    layer: str | None = None,
    use_raw: bool = False,
    normalize: Normalize = "auto",
    client: Client | None = None,
    memory_limit: str | float | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Score cells with the programmes of another fit, using only its statistics.

    Genes are matched by name, symbol or identifier, in any letter case. A missing gene, or an
    unseen batch, takes the training mean.

    Parameters
    ----------
    adata
        The new cells.
    reference
        Data that hold a result, such as a file written by :func:`facet_dask.write`.
    key
        The result's key in `reference.uns`.
    layer, use_raw
        The matrix of the new cells. The default is `X`, whatever the fit read.
    normalize
        `"auto"` treats the values as the fit did, and refuses values of another kind. True says
        that they are counts, to be logged as the fit's values were. False says that they are
        already on the fit's scale.
    client, memory_limit, key_added, copy
        As in :func:`facet`. The default key is the reference's.

    Returns
    -------
    The copy, if `copy` is set. The slots are those of :func:`facet`. `uns[key]` also has
    `coverage`, the share of each programme's squared loading on genes that the new cells have,
    and `missing_genes`.
    """
    result, matrix = Result.of(reference, key), Matrix.choose(adata, layer, use_raw)
    method = str(result.entries["method"])
    if key_added is None and result.entries["scores_key"] == key:
        key_added = key
    check_key(adata, method, key_added)
    columns = result.columns_in(matrix.var)
    columns[~matrix.is_gene[columns]] = -1
    coverage, concerns = _coverage(result, columns >= 0)
    scale, n_columns = Scale.of(result), matrix.source.shape[1]
    expression = scale.expression(normalize)
    normalised = expression.target_sum > 0
    model = result.model.aligned(columns, n_columns)
    model = replace(model, transform=replace(model.transform, expression=expression))
    terms = tuple(confounder.term(adata.obs) for confounder in result.confounders)
    concerns += [said for confounder in result.confounders for said in confounder.unseen(adata.obs)]
    data = matrix.dataset(adata, Cells(design=Design(terms)))
    demand = MemoryEstimate.of_scores(adata.n_obs, len(coverage))
    with data.engine(replace(demand, once=True), Resources(client, memory_limit)) as engine:
        scale.check(peek(engine, for_counts=normalised), normalize)
        scores, n_empty, census = model.score(engine, np.float32)
    scale.check(census, normalize)  # The first block may not have shown everything.
    concerns += scale.concerns(census, n_columns, normalised=normalised)
    read = {"layer": layer, "use_raw": use_raw, "normalize": normalised}
    as_before = not concerns and all(result.reading.get(k) == v for k, v in read.items())
    concerns += empty_cells(n_empty)
    for concern in concerns:
        warn(concern)

    entries = deepcopy(dict(result.entries))
    entries |= {"coverage": coverage, "missing_genes": text(result.labels("genes")[columns < 0])}
    if not (reference is adata and as_before):  # Such cells only get their scores back.
        entries["projection"] = {name: value for name, value in read.items() if value is not None}
        entries["warnings"] = {str(i): concern for i, concern in enumerate(concerns)}
    loadings = pd.DataFrame(model.wide_loadings(), index=matrix.var.index)
    return store(adata, entries, scores, loadings, method=method, key_added=key_added, copy=copy)


def _coverage(result: Result, present: Mask) -> tuple[Floats, list[str]]:
    squares = result.loadings**2
    coverage = np.clip(1 - squares[~present].sum(axis=0), 0, 1)
    missing = result.labels("symbols")[~present][np.argsort(-squares[~present].max(axis=1))]
    if squares[present].sum() < _TOO_LITTLE_COVERAGE * squares.sum():
        raise FacetError(
            f"Too few genes in common: the new cells have {present.sum()} of the model's "
            f"{len(present)}, and lack {format_list(missing)}. "
            "Check the species and the gene names."
        )
    summary = f"{len(missing)} of the model's genes are missing ({format_list(missing)})"
    if low := [
        f"{n} ({c:.0%})" for n, c in zip(result.names, coverage, strict=True) if c < _LOW_COVERAGE
    ]:
        return coverage, [f"{summary}. Low coverage weakens the scores of {format_list(low, 10)}."]
    if len(missing):
        logger.warning("%s; they take the training mean.", summary)
    return coverage, []
