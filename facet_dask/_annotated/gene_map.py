"""A user's table of which gene is which: orthologues, or old and new symbols."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd

from facet_dask._annotated.columns import text
from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.gene_matching import Pairing, pair
from facet_dask._annotated.gene_spelling import Spelling
from facet_dask._core.types import Indices
from facet_dask._storage.location import Location
from facet_dask._storage.text import open_rows
from facet_dask.errors import FacetError, format_list, warn

GeneMap: TypeAlias = (
    Mapping[str, str | Iterable[str]] | pd.Series | pd.DataFrame | str | os.PathLike[str]
)


def pair_by_map(model: GeneLabels, data: GeneLabels, gene_map: GeneMap) -> Pairing:
    """Match the genes that the table names by it, and the others by identical names alone."""
    table = _two_columns(gene_map)

    def n_known(columns: tuple[np.ndarray, np.ndarray]) -> int:
        sides = zip((data, model), columns, strict=True)
        return sum(len(_look_up(genes, names, Spelling.UNPUNCTUATED)[0]) for genes, names in sides)

    in_data, in_model = max([table, table[::-1]], key=n_known)
    links = pd.merge(
        *(
            pd.DataFrame(dict(zip(("line", side), _look_up(genes, names), strict=True)))
            for side, genes, names in (("row", data, in_data), ("gene", model, in_model))
        ),
        how="left",
    )
    if links.empty:
        raise FacetError(
            f"`gene_map` names none of the data's genes. It has {format_list(in_data, 3)}, and "
            f"they have {format_list(data.symbols, 3)}."
        )
    unnamed = ~np.isin(np.arange(len(data)), links["row"])
    links = links.dropna()[["row", "gene"]].astype(np.intp).drop_duplicates()
    several = links["row"].duplicated(keep=False) | links["gene"].duplicated(keep=False)
    if several.any():
        names = text(model.symbols)[links["gene"][several].unique()]
        warn(
            f"`gene_map` does not pair these genes one to one, so they count as missing: "
            f"{format_list(names)}. Keep one partner for each."
        )
    unlinked = ~np.isin(np.arange(len(model)), links["gene"])
    rest = pair(model.only(unlinked), data.only(unnamed), Spelling.UNPUNCTUATED)
    rest.rows[links["gene"][~several]] = links["row"][~several]
    return rest


def _look_up(
    genes: GeneLabels, names: Iterable[str], loosest: Spelling = Spelling.ANY_CASE
) -> tuple[Indices, Indices]:
    return genes.look_up(names, row_numbers=not genes.are_named, loosest=loosest)


def _two_columns(gene_map: GeneMap) -> tuple[np.ndarray, np.ndarray]:
    """A file's header stays among the names, where it matches nothing."""
    if isinstance(gene_map, str | os.PathLike):
        gene_map = read_gene_map(Location.of(gene_map))
    if isinstance(gene_map, Mapping):
        gene_map = pd.Series(dict(gene_map), dtype=object).explode()
    if isinstance(gene_map, pd.Series) or np.shape(gene_map)[1:] == (1,):
        gene_map = pd.DataFrame(gene_map).reset_index()
    if not isinstance(gene_map, pd.DataFrame) or gene_map.shape[1] != 2:
        raise FacetError(
            "`gene_map` must be a dictionary, or a table of two columns: the names that the data "
            "use, and those that the programmes use. Leave out any other columns."
        )
    # With a gap among them, pandas holds Entrez identifiers as decimals.
    names = gene_map.replace("", None).dropna().convert_dtypes()
    return text(names.iloc[:, 0]), text(names.iloc[:, 1])


def read_gene_map(location: Location) -> pd.DataFrame:
    def read() -> list[list[str]]:
        with open_rows(location, or_spaces=True) as rows:
            return [row.fields for row in rows]

    table = pd.DataFrame(location.attempt(read))
    # R and pandas write row numbers before the columns.
    is_numbered = table.shape[1] == 3 and table[0][1:].str.isdigit().all()
    return table.iloc[1:, 1:] if is_numbered else table
