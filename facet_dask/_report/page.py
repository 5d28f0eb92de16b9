"""Gathering the parts of the page, and filling in its template."""

from __future__ import annotations

import re
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from facet_dask._annotated.columns import is_numeric
from facet_dask._annotated.results import Result
from facet_dask._core.components import STABLE
from facet_dask._process.progress import track
from facet_dask._report.columns import MARKING_AUROC, Annotation, annotation_values, choose_columns
from facet_dask._report.comparisons import SIGNIFICANT, Contrast
from facet_dask._report.grids import PALETTE, Grid
from facet_dask._report.maps import maps_of
from facet_dask._report.measuring import untried_measures
from facet_dask._report.methods import is_joint, is_projected, methods_of
from facet_dask._report.programmes import Programme, programmes_of
from facet_dask.get._associations import associate, explain
from facet_dask.pl._layout import alike_together, along_diagonal, correlations_of, of_scored_cells

if TYPE_CHECKING:
    from jinja2 import Template

# Beyond this many programmes, their correlations would take pages.
_MOST_CORRELATED = 60


@track("writing the report")
def render(result: Result, title: str, groupby: list[str]) -> str:
    n_rows, result = result.adata.n_obs, of_scored_cells(result)
    columns, left_out = (groupby, {}) if groupby else choose_columns(result)
    values = {name: annotation_values(result, name) for name in columns}
    associations = associate(result, values) if columns else pd.DataFrame()
    explained = explain(associations) if columns else pd.DataFrame()
    programmes = programmes_of(result, explained)
    methods, references = methods_of(result, has_suggestions=any(p.best_match for p in programmes))
    return _template().render(
        title=title,
        result=result,
        n_rows=n_rows,
        n_cells=result.adata.n_obs,
        is_projected=is_projected(result),
        is_joint=is_joint(result),
        untried=untried_measures(result),
        programmes=programmes,
        index=_search_index(programmes),
        shares=_shares(explained, list(values)) if columns else None,
        annotations=[
            Annotation.of(name, labels, associations[associations["column"] == name])
            for name, labels in values.items()
            if not is_numeric(labels)
        ],
        left_out=left_out,
        contrasts=[Contrast.of(found, result.names) for found in result.comparisons],
        recurrence=_recurrence(result),
        correlations=_correlations(result),
        maps=maps_of(result),
        methods=methods,
        references=references,
    )


@cache
def _template() -> Template:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = lambda number: f"{int(number):,}"
    environment.filters["figure"] = lambda number, style: format(number, style).replace("-", "−")
    environment.filters["breakable"] = _breakable
    environment.globals.update(
        palette=[f"#{bytes(colour).hex()}" for colour in PALETTE],
        stable=STABLE,
        significant=SIGNIFICANT,
        marking_auroc=MARKING_AUROC,
    )
    return environment.get_template("page.html")


def _breakable(name: str) -> Markup:
    """Lines may break after a name's plus signs and underscores, sooner than within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[+_])", name))


def _search_index(programmes: list[Programme]) -> list[dict[str, Any]]:
    """Each programme's name and lists. Identifiers that only repeat the symbols are left out."""
    return [
        {
            "name": programme.name,
            "lists": [
                vars(found) | ({"identifiers": []} if found.identifiers == found.symbols else {})
                for found in programme.lists
            ],
        }
        for programme in programmes
    ]


def _shares(explained: pd.DataFrame, columns: list[str]) -> Grid:
    shares = explained[[f"r2_{name}" for name in columns]].to_numpy(np.float64)
    return Grid(shares, columns, along_diagonal(shares), 1)


def _recurrence(result: Result) -> Grid | None:
    if (found := result.recurrence) is None:
        return None
    samples, order = alike_together(found.similarity), np.argsort(-found.n_samples, kind="stable")
    return Grid(found.similarity[samples].T, list(found.samples[samples]), order, 1)


def _correlations(result: Result) -> Grid | None:
    if not 1 < len(result.names) <= _MOST_CORRELATED:
        return None
    values = correlations_of(result.scores)
    order = alike_together(values)
    return Grid(values[:, order], list(map(str, order)), order, 1)
