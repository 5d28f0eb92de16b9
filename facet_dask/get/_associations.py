"""How programmes relate to what is known of the cells."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import column, is_numeric
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask.errors import FacetError


@documented
def associations(adata: AnnData, obs: str | Iterable[str], *, key: str = "facet") -> pd.DataFrame:
    """Compare each programme's scores with `obs` columns, less missing and infinite values.

    Parameters
    ----------
    obs
        Columns of labels or of numbers.

    Returns
    -------
    A row per programme, column and group: `component`, `name`, `column`, `group`, `n_cells`,
    `mean_score`, `auroc` (of the group against the other cells), and `r2` (the share of the score
    variance that the whole column explains). A numeric column has one row, with `r2` alone.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> len(fd.get.associations(adata, "cell_type"))  # Four programmes in four types.
    16
    """
    result, tables = Result.of(adata, key), []
    all_scores = result.scores
    for name in as_names(obs):
        values = column(adata.obs, name, "obs")
        known = (values.notna() & ~values.isin([np.inf, -np.inf])).to_numpy()
        if not known.any():
            raise FacetError(f"The column {name!r} has no values. Choose another.")
        values = values[known]
        if not is_numeric(values):
            values = values.astype("category").cat.remove_unused_categories()
        for component, programme in enumerate(result.names):
            scores = all_scores[known, component].astype(np.float64)
            found = (
                _with_numbers(scores, values)
                if is_numeric(values)
                else _with_groups(scores, values)
            )
            tables.append(found.assign(component=component, name=programme, column=name))
    if not tables:
        raise FacetError("`obs` must name at least one column.")
    order = ["component", "name", "column", "group", "n_cells", "mean_score", "auroc", "r2"]
    return pd.concat(tables, ignore_index=True).reindex(columns=order)


def _with_numbers(scores: Floats, values: pd.Series) -> pd.DataFrame:
    (score_variance, shared), (_, variance) = np.cov(scores, values.to_numpy(np.float64), ddof=0)
    r2 = shared**2 / (score_variance * variance) if score_variance * variance > 0 else 0.0
    return pd.DataFrame({"group": [""], "n_cells": len(scores), "r2": r2})


def _with_groups(scores: Floats, labels: pd.Series) -> pd.DataFrame:
    codes = labels.cat.codes.to_numpy()
    sizes = np.bincount(codes)
    means, total = np.bincount(codes, scores) / sizes, scores.var() * len(scores)
    # The Mann-Whitney statistic, from one ranking for all groups.
    mean_ranks = np.bincount(codes, pd.Series(scores).rank().to_numpy()) / sizes
    others = np.where(sizes < len(scores), len(scores) - sizes, np.nan)
    return pd.DataFrame(
        {
            "group": labels.cat.categories.astype(str),
            "n_cells": sizes,
            "mean_score": means,
            "auroc": (mean_ranks - (sizes + 1) / 2) / others,
            "r2": sizes @ (means - scores.mean()) ** 2 / total if total > 0 else 0.0,
        }
    )
