"""Scoring new cells with a frozen model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import check_key, store
from facet_dask._core.types import Floats, Mask
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice
from facet_dask._options.table import Normalize, Resources
from facet_dask._pipeline.statistics import peek
from facet_dask.errors import FacetError, collected_warnings, format_list, warn

if TYPE_CHECKING:
    from distributed import Client

_LOW_COVERAGE = 0.9
_TOO_LITTLE_COVERAGE = 0.25


@documented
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
        The new cells. Their `X` is read unless you choose otherwise, whatever the fit read.
    reference
        Data that hold a result, such as a file written by :func:`facet_dask.write`.
    key
        The result's key in `reference.uns`.
    normalize
        `"auto"` treats the values as the fit did, and refuses values of another kind. True says
        that they are counts, to be logged as the fit's values were. False says that they are
        already on the fit's scale.
    key_added
        Store the scores under this key. The default is the reference's.

    Returns
    -------
    The copy, if `copy` is set. The slots are those of :func:`facet`. `uns[key]` also has
    `coverage`, the share of each programme's squared loading on genes that the new cells have,
    and `missing_genes`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> new_cells = adata[:10].copy()
    >>> fd.tl.project(new_cells, adata)
    >>> new_cells.obsm["X_facet"].shape
    (10, 4)
    """
    check_choice("normalize", normalize, Normalize)
    result = Result.of(reference, key)
    if key_added is None and result.scores_key == key:
        key_added = key
    with collected_warnings() as warnings:
        matrix = Matrix.choose(adata, layer, use_raw)
        check_key(adata, result.method, key_added)
        columns, n_columns = result.columns_in(matrix.var), matrix.source.shape[1]
        columns[~matrix.is_gene[columns]] = -1
        coverage, fitted = _coverage(result, columns >= 0), result.model.normaliser
        applied = fitted.for_new_cells(normalize)
        model = result.model.thaw().aligned(columns, n_columns, applied.expression, applied.linear)
        terms = tuple(found.term(adata.obs, are_new=True) for found in result.model.confounders)
        data = matrix.dataset(adata, Cells(design=Design(terms)))
        needs = replace(MemoryEstimate.of_scores(adata.n_obs, 2 * len(coverage)), once=True)
        with data.engine(needs, Resources(client=client, memory_limit=memory_limit)) as engine:
            fitted.check(peek(engine, for_counts=applied.takes_counts), normalize)
            scored = model.multiply(engine, np.float32, judge_values=True)
        fitted.check(scored.kinds, normalize)  # The first block may not have shown everything.
        fitted.warn_about(scored.kinds, n_columns, applied)
        scored.warn_about_empty_cells()

    read = {"layer": layer, "use_raw": use_raw, "normalize": applied.keyword}
    as_before = all(result.reading.get(name) == value for name, value in read.items())
    record = replace(result, coverage=coverage, missing_genes=result.model.genes[columns < 0])
    # Fitted cells that are read as before only get their scores back.
    if not (reference is adata and as_before and set(warnings) <= set(result.warnings)):
        record = replace(record, projection=read, warnings=warnings, comparisons=[])
    loadings = pd.DataFrame(model.wide_loadings(), index=matrix.var.index)
    scores = model.finish(scored.take(), data.cells.design)
    return store(adata, record, scores, loadings, key_added, var=matrix.var, copy=copy)


def _coverage(result: Result, present: Mask) -> Floats:
    squares = result.model.loadings**2
    coverage = np.clip(1 - squares[~present].sum(axis=0), 0, 1)
    missing = result.model.symbols[~present][np.argsort(-squares[~present].max(axis=1))]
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
        warn(f"{summary}. Low coverage weakens the scores of {format_list(low, 10)}.")
    elif len(missing):
        warn(f"{summary}; they take the training mean.", routine=True)
    return coverage
