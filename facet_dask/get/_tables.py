"""Tables of a result's genes, programmes and scores."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from facet_dask._annotated.rereading import scored_cells
from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._annotated.samples import carriers
from facet_dask._core.components import effective_genes
from facet_dask._core.types import Floats, Mask
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask.errors import FacetError
from facet_dask.get._associations import explanations
from facet_dask.get._enrichment import best_matches
from facet_dask.get._flags import flags

_FEW_CELLS = 5
_FEW_CELLS_SHARE = 0.5
_CELLS_AT_ONCE = 2**14


@documented
def genes(adata: AnnData, *, key: str = "facet") -> pd.DataFrame:
    """Each programme's genes, strongest first.

    Returns
    -------
    The columns `component` (from 0), `rank` (from 1), `gene`, `symbol` and `loading`. After
    :func:`facet_dask.tl.stability`, also `frequency`: the share of refits that chose the gene.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.get.genes(adata).columns.tolist()
    ['component', 'rank', 'gene', 'symbol', 'loading']
    """
    result = Result.of(adata, key)
    ranked = [ranked_rows(column) for column in result.model.loadings.T]
    rows, components = np.concatenate(ranked), np.repeat(range(len(ranked)), list(map(len, ranked)))
    table = pd.DataFrame(
        {
            "component": components,
            "rank": np.concatenate([np.arange(len(found)) + 1 for found in ranked]),
            "gene": result.model.genes[rows],
            "symbol": result.model.symbols[rows],
            "loading": result.model.loadings[rows, components],
        }
    )
    if result.gene_frequency is not None:
        table["frequency"] = result.gene_frequency[rows, components]
    return table


@documented
def members(adata: AnnData, *, key: str = "facet") -> pd.DataFrame:
    """All genes that belong to each programme, from :func:`facet_dask.tl.members`.

    Returns
    -------
    A row for each member, surest first: `component` (from 0), `rank` (from 1), `gene`, `symbol`,
    `effect` (how many standard deviations the gene's logged expression rises for one of the
    activity), `statistic` (its t) and `fdr`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.tl.members(adata)
    >>> fd.get.members(adata)["component"].nunique()
    4
    """
    if (found := Result.of(adata, key).members) is None:
        raise FacetError("The result has no members yet. Run `fd.tl.members`.")
    table = pd.DataFrame(vars(found))
    table.insert(1, "rank", table.groupby("component").cumcount() + 1)
    return table


@documented
def scores(adata: AnnData, *, key: str = "facet") -> pd.DataFrame:
    """How active each programme is in each cell, with named columns.

    Zero is the average of the fitted cells. Unlike the embedding, the activity gives a shared gene
    only to the programme that is on, and does not follow a cell's depth.

    Returns
    -------
    A table of cells × programmes.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.get.scores(adata).shape
    (500, 4)
    """
    result = Result.of(adata, key)
    return pd.DataFrame(
        result.scores, index=adata.obs_names, columns=pd.Index(result.names, name="programme")
    )


@documented
def programmes(
    adata: AnnData,
    obs: str | Iterable[str] | None = None,
    *,
    sample: str | None = None,
    n_genes: int = 10,
    key: str = "facet",
) -> pd.DataFrame:
    """One row per programme.

    Parameters
    ----------
    obs
        Columns to compare the scores with. A programme that the cell type explains is an
        identity, and one that a condition explains is a response.
    sample
        The `obs` column of samples, to flag the programmes that one of them carries. The default
        is the `groupby` of :func:`facet_dask.tl.stability`.
    n_genes
        How many genes `top_genes` lists.

    Returns
    -------
    A table with these columns:

    `name`, `top_genes`, `n_genes`, `effective_genes`
        The last is the number of equal loadings that would be as concentrated.
    `best_match`
        A gene set that ships with the package, where the evidence for it is strong.
    `flags`
        Reasons for doubt: `not above noise`, `few cells`, `follows depth`, `mitochondrial`,
        `ribosomal`, `one sample`, and, once stability has been measured, `unstable`.
    `variance`, `variance_ratio`
        What it explains beyond the programmes before it.
    `stability`
        From :func:`facet_dask.tl.stability`, and NaN until then.
    `neighbour`, `neighbour_correlation`
        The programme whose activity is most like its own.
    `top5_share`, `few_cells`
        The share of its activity's variance in five cells, and whether that is over half.
    `carried_by`
        If the samples are known, the one that holds nearly all of the most active cells, if any.
    `n_samples`
        For :func:`facet_dask.tl.recurrent`, the samples in which it was found.
    `r2_<column>`, `explained_by`, `top_group`, `direction`, `auroc`
        With `obs`: the share of its variance that each column explains, the best column, the group
        that stands out most, and whether it is `up` or `down` there. The last four are empty if
        nothing explains it.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> set(fd.get.programmes(adata, "cell_type")["explained_by"])
    {'cell_type'}
    """
    result = Result.of(adata, key)
    if sample is not None:
        result = replace(result, carried_by=carriers(result, sample))
    symbols, loadings = result.model.symbols, result.model.loadings
    products, largest = _second_moments(result.scores, scored_cells(result))
    squares = np.where(products.diagonal() > 0, products.diagonal(), np.inf)
    correlations = products / np.sqrt(np.outer(squares, squares))
    np.fill_diagonal(correlations, 0)
    nearest = np.abs(correlations).argmax(axis=0)
    share = largest / squares
    table = pd.DataFrame(
        {
            "name": list(result.names),
            "top_genes": [", ".join(symbols[ranked_rows(c)[:n_genes]]) for c in loadings.T],
            "best_match": best_matches(result),
            "flags": flags(result, few_cells=share > _FEW_CELLS_SHARE),
            "n_genes": np.count_nonzero(loadings, axis=0),
            "effective_genes": effective_genes(loadings),
            "variance": result.variance,
            "variance_ratio": result.variance_ratio,
            "stability": np.nan if result.stability is None else result.stability,
            "neighbour": np.where(correlations.any(axis=0), result.names[nearest], ""),
            "neighbour_correlation": correlations[nearest, np.arange(len(nearest))],
            "top5_share": share,
            "few_cells": share > _FEW_CELLS_SHARE,
        }
    ).rename_axis("component")
    if result.carried_by is not None:
        table["carried_by"] = list(result.carried_by)
    if result.recurrence:
        table["n_samples"] = result.recurrence.n_samples
    if not (columns := as_names(obs)):
        return table
    return table.join(explanations(result, columns))


def _second_moments(scores: NDArray[Any], kept: Mask | None) -> tuple[Floats, Floats]:
    """The centred scores' products, and the sum of each programme's few largest squares."""
    scores = scores if kept is None else scores[kept]
    mean, count = scores.sum(axis=0, dtype=np.float64) / max(len(scores), 1), scores.shape[1]
    products, largest = np.zeros((count, count)), np.zeros((_FEW_CELLS, count))
    # By block: double-precision copies of an atlas's scores would take more memory than its fit.
    for start in range(0, len(scores), _CELLS_AT_ONCE):
        block = scores[start : start + _CELLS_AT_ONCE] - mean
        products += block.T @ block
        largest = np.partition(np.vstack([largest, block**2]), -_FEW_CELLS, axis=0)[-_FEW_CELLS:]
    return products, largest.sum(axis=0)
