"""Programmes beside those of other fits and other tools."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.results import Result
from facet_dask._core.components import pair_up
from facet_dask._options.docstrings import documented
from facet_dask.errors import FacetError
from facet_dask.get._tables import genes


@documented
def network(adata: AnnData, *, key: str = "facet") -> pd.DataFrame:
    """The long table that decoupler takes: `source` (programme), `target` (symbol), `weight`.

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
    table = genes(adata, key=key)
    sources = Result.of(adata, key).names[table["component"]]
    long = pd.DataFrame(
        {"source": list(sources), "target": table["symbol"], "weight": table["loading"]}
    )
    return long.drop_duplicates(["source", "target"], ignore_index=True)


@documented
def match(
    first: AnnData, second: AnnData, *, key: str = "facet", second_key: str | None = None
) -> pd.DataFrame:
    """Pair the programmes of two fits one to one, by the cosine of their loadings.

    Genes are matched by name, as in :func:`facet_dask.tl.project`.

    Parameters
    ----------
    first, second
        Data with a result.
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
    labels = {"symbol": theirs.model.symbols, "gene_ids": theirs.model.identifiers}
    places = ours.columns_in(pd.DataFrame(labels, index=theirs.model.genes))
    if places.max() < 0:
        raise FacetError("The fits have no gene in common. Check the species and the gene names.")
    left, right = ours.model.loadings[places >= 0], theirs.model.loadings[places[places >= 0]]
    rows, columns, cosines = pair_up(left, right)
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
