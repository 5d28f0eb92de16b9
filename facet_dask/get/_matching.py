"""Programmes beside those of other fits and other tools."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.gene_map import GeneMap
from facet_dask._annotated.gene_matching import pair
from facet_dask._annotated.genes import find
from facet_dask._annotated.imported import IMPORTED
from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._core.types import Floats, Indices
from facet_dask._options.docstrings import documented
from facet_dask.errors import FacetError


@documented
def network(adata: AnnData, *, key: str = "facet") -> pd.DataFrame:
    """The long table that decoupler takes: `source` (programme), `target` (gene), `weight`.

    Genes are named as in `var_names`, where decoupler looks for them; or as in `raw.var_names`, if
    `raw` was read.

    Returns
    -------
    A row for each gene of each programme.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.get.network(adata)["source"].nunique()
    4
    """
    result = Result.of(adata, key)
    model = result.model
    if key in adata.varm and not result.reading.get("use_raw"):
        names, loadings = text(adata.var_names), np.asarray(adata.varm[key])
    else:
        var = adata.raw.var if result.reading.get("use_raw") and adata.raw else adata.var
        rows = pair(GeneLabels.of_model(model), GeneLabels.of(var)).rows
        names, loadings = model.genes.copy(), model.loadings
        names[rows >= 0] = var.index[rows[rows >= 0]]
    links = [
        (source, names[row], column[row])
        for source, column in zip(result.names, loadings.T, strict=True)
        for row in ranked_rows(column)
    ]
    long = pd.DataFrame(links, columns=["source", "target", "weight"])
    return long.drop_duplicates(["source", "target"], ignore_index=True)


@documented
def match(
    first: AnnData,
    second: AnnData,
    *,
    min_cosine: float = 0.3,
    gene_map: GeneMap | None = None,
    key: str = "facet",
    second_key: str | None = None,
) -> pd.DataFrame:
    """Pair the programmes of two fits one to one, by the cosine of their loadings.

    Genes are matched by name, as in :func:`facet_dask.tl.project`. A programme without a good
    partner stays unmatched, and has no row.

    Parameters
    ----------
    first, second
        Data with a result.
    min_cosine
        The least cosine, of either sign, that makes a pair. With 0, all that can be are paired.
    gene_map
        Which gene of `second` is which of `first`, such as a table of orthologues.
    second_key
        The key of the second result, if it is not `key`.

    Returns
    -------
    A row per pair: `component`, `name`, `second_component`, `second_name`, `cosine` and
    `shared_genes`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.get.match(adata, adata)["second_component"].tolist()
    [0, 1, 2, 3]
    """
    ours, theirs = Result.of(first, key), Result.of(second, second_key or key)
    if not 0 <= min_cosine <= 1:
        raise FacetError(f"`min_cosine` must be between 0 and 1, not {min_cosine!r}.")
    own, other = GeneLabels.of_model(ours.model), GeneLabels.of_model(theirs.model)
    if first is second and not (own.are_named or other.are_named):
        places = pd.Index(other.names).get_indexer(own.names)  # Rows of the very same table.
    else:
        places = find(own, other, gene_map, strict=IMPORTED not in (ours.method, theirs.method))
    if places.max() < 0:
        raise FacetError("The fits have no gene in common. Check the species and the gene names.")
    left, right = ours.model.loadings[places >= 0], theirs.model.loadings[places[places >= 0]]
    rows, columns, cosines = _good_pairs(left.T @ right, min_cosine)
    return pd.DataFrame(
        {
            "component": rows,
            "name": list(ours.names[rows]),
            "second_component": columns,
            "second_name": list(theirs.names[columns]),
            "cosine": cosines,
            "shared_genes": np.count_nonzero(left[:, rows] * right[:, columns], axis=0),
        }
    )


def _good_pairs(cosines: Floats, least: float) -> tuple[Indices, Indices, Floats]:
    """Poor pairs count for nothing, so that two of them never displace a good one."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    is_good = np.abs(cosines) >= least
    rows, columns = linear_sum_assignment(np.abs(cosines) * is_good, maximize=True)
    rows, columns = rows[is_good[rows, columns]], columns[is_good[rows, columns]]
    return rows, columns, cosines[rows, columns]
