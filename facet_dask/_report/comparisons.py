"""The comparisons that a result has kept, as the page shows them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from facet_dask._annotated.record import Names
from facet_dask._annotated.studies import Comparison
from facet_dask._report.grids import Grid
from facet_dask.pl._layout import alike_together, heat_limit

SIGNIFICANT = 0.05
_MOST_ROWS, _MOST_COLUMNS, _ROWS_IF_NONE = 20, 60, 5


@dataclass(frozen=True)
class Contrast:
    """The surest rows of a comparison and, if it has several groups or levels, their heat map."""

    asked: Comparison
    n_tests: int
    n_significant: int
    surest: pd.DataFrame
    grid: Grid | None

    @classmethod
    def of(cls, asked: Comparison, names: Names) -> Contrast:
        table = asked.table(names)
        n_significant = int((table["fdr"] < SIGNIFICANT).sum())
        n_rows = min(n_significant, _MOST_ROWS) or _ROWS_IF_NONE
        surest = table.dropna(subset="p_value").nsmallest(n_rows, "p_value")
        return cls(asked, table["fdr"].count(), n_significant, surest, _grid(asked, table))


def _grid(asked: Comparison, table: pd.DataFrame) -> Grid | None:
    if len(asked.levels) == 1:
        return None
    effect, fdr = (table[c].to_numpy().reshape(-1, len(asked.levels)) for c in ("effect", "fdr"))
    shown = np.sort(np.argsort(np.fmin.reduce(fdr, axis=0), kind="stable")[:_MOST_COLUMNS])
    effect, fdr = np.where(np.isnan(fdr), np.nan, effect)[:, shown], fdr[:, shown]
    parts = [part[shown] for part in (asked.groups, asked.levels) if len(set(part)) > 1]
    known = np.nan_to_num(effect)
    columns = [", ".join(names) for names in zip(*parts, strict=True)]
    return Grid(effect, columns, alike_together(known), heat_limit(known), fdr < SIGNIFICANT)
