"""Which columns of `obs` the page shows, and what each says about the programmes."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse, special

from facet_dask._annotated.columns import column, is_numeric
from facet_dask._annotated.results import Result
from facet_dask._core.types import Floats, Indices
from facet_dask._report.grids import Grid
from facet_dask.pl._layout import (
    alike_together,
    along_diagonal,
    has_own_order,
    heat_limit,
    some_cells,
)

_MOST_LABELS, _MOST_NUMBERS = 6, 3
_MOST_DRAWN, _MOST_ROWS = 60, 200
_FEW_NUMBERS = 40
_SCREENED_CELLS = 20_000
_LEAST_SHARE, _CHANCE = 0.01, 1e-4
#: From this AUROC, a group has a programme that marks it.
MARKING_AUROC = 0.7
# Ten resolutions of a clustering may each explain more than the columns that readers look for.
_SOUGHT = re.compile(
    r"(cell[ _.]?type|donor|patient|sample|condition|disease|treatment|perturbation)(.id)?", re.I
)


def annotation_values(result: Result, name: str, rows: Indices | slice = slice(None)) -> pd.Series:
    """A column of `obs`. A few whole numbers, such as clusters or doses, count as labels."""
    values = column(result.adata.obs, name, "groupby").iloc[rows]
    if not is_numeric(values):
        return values.map(str, na_action="ignore") if values.dtype == object else values
    values = values.replace([np.inf, -np.inf], np.nan)
    distinct = values.dropna().unique()
    if len(distinct) <= min(_FEW_NUMBERS, values.count() / 10) and (distinct % 1 == 0).all():
        return values.astype("Int64").astype("category")
    return values


def choose_columns(result: Result) -> tuple[list[str], dict[str, list[str]]]:
    """The columns that explain most, in that order, and the others by why they are left out."""
    rows = some_cells(result.adata.n_obs, _SCREENED_CELLS)
    scores, left_out = result.scores[rows].astype(np.float64), defaultdict(list)
    shares, numeric = {}, {}
    for name in result.adata.obs.columns:
        values = annotation_values(result, name, rows)
        numeric[name], n_values = is_numeric(values), values.nunique()
        if name in result.names:
            left_out["are programmes themselves"].append(name)
        elif n_values < 2:
            left_out["do not vary"].append(name)
        elif not numeric[name] and n_values > values.count() / 3:
            left_out["have too few cells for each label"].append(name)
        elif (found := _shares_beyond_chance(scores, values)).max() < _LEAST_SHARE:
            left_out["explain next to nothing"].append(name)
        else:
            shares[name] = found

    used = {
        result.params.get("batch_key"),
        result.sample,
        result.recurrence and result.recurrence.sample,
    }
    used |= {name for found in result.comparisons for name in (found.condition, found.within)}
    by_share = sorted(shares, key=lambda name: -shares[name].sum())
    chosen: list[str] = []
    for name in sorted(by_share, key=lambda name: not (name in used or _SOUGHT.fullmatch(name))):
        alike = [other for other in chosen if numeric[other] == numeric[name]]
        if any(np.allclose(shares[name], shares[other]) for other in alike):
            left_out["repeat a column that is shown"].append(name)
        elif len(alike) == (_MOST_NUMBERS if numeric[name] else _MOST_LABELS):
            left_out["explain less"].append(name)
        else:
            chosen.append(name)
    return [name for name in by_share if name in chosen], dict(left_out)


def _shares_beyond_chance(scores: Floats, values: pd.Series) -> Floats:
    """Each programme's adjusted R², or 0 if chance could have given it."""
    known = values.notna().to_numpy()
    centred, values = scores[known] - scores[known].mean(axis=0), values[known]
    if is_numeric(values):
        numbers = values.to_numpy(np.float64) - values.mean()
        explained, terms = (numbers @ centred) ** 2 / (numbers @ numbers), 1
    else:
        codes = pd.factorize(values)[0]
        sums = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ centred
        explained, terms = (1 / np.bincount(codes)) @ sums**2, codes.max()
    total, free = (centred**2).sum(axis=0), max(len(values) - terms - 1, 1)
    r2 = np.minimum(explained / np.where(total > 0, total, np.inf), 1)
    is_real = special.betainc(free / 2, terms / 2, 1 - r2) < _CHANCE
    return (r2 - (1 - r2) * terms / free) * is_real


@dataclass(frozen=True)
class Annotation:
    """A column of labels: its heat map, and each group's highest and lowest programme by AUROC."""

    name: str
    n_groups: int
    grid: Grid
    best: pd.DataFrame

    @classmethod
    def of(cls, name: str, values: pd.Series, associations: pd.DataFrame) -> Annotation:
        """`associations` has this column's rows. Of very many groups, the most distinct count."""
        first = associations[associations["component"] == 0]
        groups, sizes = first["group"].to_numpy(), first["n_cells"].to_numpy()
        shifts, aurocs = (
            associations[measure].fillna(neutral).to_numpy().reshape(-1, len(groups))
            for measure, neutral in (("shift", 0), ("auroc", 0.5))
        )
        most_distinct = np.argsort(-np.abs(shifts).max(axis=0) * np.sqrt(sizes))[:_MOST_ROWS]
        listed = np.sort(most_distinct)
        if not has_own_order(values):
            listed = listed[alike_together(shifts[:, listed].T)]
        drawn = listed[np.isin(listed, most_distinct[:_MOST_DRAWN])]
        means = shifts[:, drawn]
        grid = Grid(means, list(groups[drawn]), along_diagonal(means), heat_limit(means))

        high, low = aurocs.max(axis=0), aurocs.min(axis=0)
        # The AUROC of a few cells strays by chance, with a deviation of 1 / √(12 n).
        least = np.maximum(MARKING_AUROC, 0.5 + 3 / np.sqrt(12 * sizes))
        best = pd.DataFrame({"group": groups, "n_cells": sizes, "high": high, "low": low}).assign(
            highest=aurocs.argmax(axis=0),
            lowest=aurocs.argmin(axis=0),
            has_marker=high >= least,
            # In a screen, a group is often best told by the programme that it has lost.
            has_loss=1 - low > np.maximum(high + 0.05, least),
        )
        best = best.iloc[listed]
        if len(groups) > _MOST_DRAWN:
            best = best[best["has_marker"] | best["has_loss"]]
        return cls(name, len(groups), grid, best)
