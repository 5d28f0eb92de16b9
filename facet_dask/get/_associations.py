"""How programmes relate to what is known of the cells."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import special

from facet_dask._annotated.columns import column, is_numeric
from facet_dask._annotated.rereading import scored_cells
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask.errors import FacetError

# A column explains a programme if, beyond chance, it accounts for this share of its variance, or
# one of its groups stands this far from the other cells in AUROC.
_EXPLAINED_SHARE, _DISTINCT_AUROC, _CHANCE = 0.05, 0.3, 1e-3
# Where some groups are high, the rest are below average. That alone is not a programme shut down.
_FALL_OVER_RISE = 1.5


@documented
def associations(adata: AnnData, obs: str | Iterable[str], *, key: str = "facet") -> pd.DataFrame:
    """Describe each programme's activity by `obs` columns, less missing and infinite values.

    It describes these cells, and tests nothing. To ask whether a condition changes a programme
    across donors, use :func:`facet_dask.tl.compare`.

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
    order = ["component", "name", "column", "group", "n_cells", "mean_score", "auroc", "r2"]
    return association_table(Result.of(adata, key), as_names(obs)).reindex(columns=order)


def explanations(result: Result, columns: list[str]) -> pd.DataFrame:
    return explain(association_table(result, columns))


def explain(associations: pd.DataFrame) -> pd.DataFrame:
    """A row for each programme, with each column's `r2_<column>`, and what explains it best.

    That is `explained_by`, its `top_group`, the `direction` ("up" or "down") of that group or of a
    numeric column, and the group's `auroc`. They are empty if no column explains the programme.
    """
    rows = []
    for _, found in associations.groupby("component"):
        by_column = dict(list(found.groupby("column", sort=False)))
        row = {f"r2_{name}": groups["r2"].iloc[0] for name, groups in by_column.items()}
        row |= {"explained_by": "", "top_group": "", "direction": "", "auroc": np.nan}
        candidates = filter(None, map(_explanation, by_column.values()))
        rows.append(row | max(candidates, key=lambda pair: pair[0], default=(0, {}))[1])
    return pd.DataFrame(rows).rename_axis("component")


def _explanation(groups: pd.DataFrame) -> tuple[float, dict[str, Any]] | None:
    """The share of one programme that one column explains beyond chance, and how it does so."""
    sizes, shifts, r2 = groups["n_cells"].to_numpy(), groups["shift"].to_numpy(), groups["r2"].max()
    terms = max(len(groups) - 1, 1)
    if (free := sizes.sum() - terms - 1) < 1 or r2 == 0:
        return None
    share = r2 - (1 - r2) * terms / free
    # A small group's mean strays by chance, so each is taken at the least that it is likely to be.
    chance, others = -special.ndtri(_CHANCE / len(groups)), 1 - sizes / sizes.sum()
    certain = np.abs(shifts) - chance * np.sqrt((1 - share) * others / sizes)
    certain = np.where(shifts < 0, certain / _FALL_OVER_RISE, certain)
    # One extreme cell can move a mean, but not a group's ranks.
    distance = np.abs(groups["auroc"].to_numpy() - 0.5)
    stands_out = distance * np.sqrt(12 * sizes * others) > chance
    best = np.lexsort((certain, stands_out))[-1]
    is_broad = share >= _EXPLAINED_SHARE and special.betainc(free / 2, terms / 2, 1 - r2) < _CHANCE
    if not is_broad and not (stands_out[best] and distance[best] >= _DISTINCT_AUROC):
        return None
    top = groups.iloc[best]
    return share, {
        "explained_by": top["column"],
        "top_group": top["group"],
        "direction": "up" if top["shift"] > 0 else "down",
        "auroc": top["auroc"],
    }


def association_table(result: Result, columns: list[str]) -> pd.DataFrame:
    if not columns:
        raise FacetError("`obs` must name at least one column.")
    return associate(result, {name: column(result.adata.obs, name, "obs") for name in columns})


def associate(result: Result, columns: dict[str, pd.Series]) -> pd.DataFrame:
    """The table of `associations`, with each group's `shift` from the mean, in deviations."""
    scored = scored_cells(result)
    annotations = {name: _known_values(name, values, scored) for name, values in columns.items()}
    tables: dict[str, list[pd.DataFrame]] = {name: [] for name in annotations}
    for component, programme in enumerate(result.names):
        scores = result.scores[:, component].astype(np.float64)
        order = np.argsort(scores)  # Sorting is most of the work, so all columns share it.
        all_ranks = _ranks(scores, order, np.ones(len(scores), bool))
        for name, (known, values) in annotations.items():
            if is_numeric(values):
                found = _with_numbers(scores[known], values)
            elif known.all():
                found = _with_groups(scores, all_ranks, values)
            else:
                found = _with_groups(scores[known], _ranks(scores, order, known), values)
            tables[name].append(found.assign(component=component, name=programme, column=name))
    return pd.concat([table for own in tables.values() for table in own], ignore_index=True)


def _known_values(name: str, values: pd.Series, scored: Mask | None) -> tuple[Mask, pd.Series]:
    known = (values.notna() & ~values.isin([np.inf, -np.inf])).to_numpy()
    known = known if scored is None else known & scored
    if not known.any():
        raise FacetError(f"The column {name!r} has no values. Choose another.")
    if is_numeric(values := values[known]):
        return known, values
    return known, values.astype("category").cat.remove_unused_categories()


def _ranks(scores: Floats, order: Indices, known: Mask) -> Floats:
    """The ranks among the known cells, from 1. Ties share their mean rank."""
    order, ranks = order[known[order]], np.empty(len(scores))
    edges = np.flatnonzero(np.diff(scores[order], prepend=np.nan, append=np.nan))
    ranks[order] = np.repeat((edges[:-1] + edges[1:] + 1) / 2, np.diff(edges))
    return ranks[known]


def _with_numbers(scores: Floats, values: pd.Series) -> pd.DataFrame:
    (score_variance, shared), (_, variance) = np.cov(scores, values.to_numpy(np.float64), ddof=0)
    correlation = shared / np.sqrt(score_variance * variance or np.inf)
    row = {"n_cells": len(scores), "shift": correlation, "auroc": np.nan, "r2": correlation**2}
    return pd.DataFrame({"group": [""], **row})


def _with_groups(scores: Floats, ranks: Floats, labels: pd.Series) -> pd.DataFrame:
    codes = labels.cat.codes.to_numpy()
    sizes = np.bincount(codes)
    means = np.bincount(codes, scores) / sizes
    shifts = (means - scores.mean()) / (scores.std() or np.inf)
    # The Mann-Whitney statistic, from one ranking for all groups.
    mean_ranks = np.bincount(codes, ranks) / sizes
    others = np.where(sizes < len(scores), len(scores) - sizes, np.nan)
    return pd.DataFrame(
        {
            "group": labels.cat.categories.astype(str),
            "n_cells": sizes,
            "mean_score": means,
            "auroc": (mean_ranks - (sizes + 1) / 2) / others,
            "shift": shifts,
            "r2": min(sizes @ shifts**2 / len(scores), 1),
        }
    )
