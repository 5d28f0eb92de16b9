"""Over-representation of gene sets in programmes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

import pandas as pd
from anndata import AnnData

from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask._storage.location import Location
from facet_dask._storage.text import open_text
from facet_dask.errors import FacetError, format_list, warn


@documented
def enrichment(
    adata: AnnData,
    gene_sets: str | os.PathLike[str] | Mapping[str, Iterable[str]],
    *,
    min_size: int = 3,
    key: str = "facet",
) -> pd.DataFrame:
    """Test each programme against each gene set, with a one-sided hypergeometric test.

    The background is the genes that the fit selected, as only they could enter a programme.
    Symbols are compared in any letter case.

    Parameters
    ----------
    gene_sets
        A GMT file, or gene symbols by the name of their set.
    min_size
        Sets with fewer genes in the background are not tested.

    Returns
    -------
    A row per programme and set, best first within a programme: `component`, `name`, `gene_set`,
    `set_size`, `overlap`, `fold_enrichment`, `p_value`, `fdr` (Benjamini-Hochberg over all rows)
    and `genes`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> planted = {"first": adata.var.query("programme == 0").index}
    >>> int((fd.get.enrichment(adata, planted)["fdr"] < 1e-6).sum())
    1
    """
    from scipy.stats import false_discovery_control, hypergeom

    result = Result.of(adata, key)
    background = {str(symbol).casefold() for symbol in result.symbols}
    if not isinstance(gene_sets, Mapping):
        location = Location.of(gene_sets)
        gene_sets = dict(location.attempt(lambda: _read_gmt(location, background)))
    sets = {
        name: background & {gene.casefold() for gene in as_names(listed)}
        for name, listed in gene_sets.items()
    }
    sets = {name: members for name, members in sets.items() if len(members) >= min_size}
    if not sets:
        raise FacetError(
            f"No gene set has {min_size} of the fitted genes. Check that the sets use symbols such "
            f"as {result.model.symbols[0]!r}, separated by tabs."
        )
    rows, symbols = [], result.model.symbols
    for component, name in enumerate(result.names):
        ours = {s.casefold(): s for s in symbols[ranked_rows(result.model.loadings[:, component])]}
        for gene_set, members in sets.items():
            shared = [symbol for folded, symbol in ours.items() if folded in members]
            rows.append(
                (component, name, gene_set, len(members), len(shared), len(ours), ", ".join(shared))
            )
    columns = ["component", "name", "gene_set", "set_size", "overlap", "drawn", "genes"]
    table = pd.DataFrame(rows, columns=columns)
    drawn, listed = table.pop("drawn"), table.pop("genes")
    table["fold_enrichment"] = (
        table["overlap"] * len(background) / (table["set_size"] * drawn)
    ).fillna(0)
    table["p_value"] = hypergeom.sf(table["overlap"] - 1, len(background), table["set_size"], drawn)
    table["fdr"] = false_discovery_control(table["p_value"].clip(0, 1))
    return table.assign(genes=listed).sort_values(["component", "p_value"], ignore_index=True)


def _read_gmt(location: Location, background: set[str]) -> dict[str, list[str]]:
    gene_sets: dict[str, list[str]] = {}
    misplaced = []
    with open_text(location) as lines:
        for line in lines:
            name, *rest = (field.strip().strip('"') for field in line.split("\t"))
            gene_sets.setdefault(name, []).extend(rest[1:])
            misplaced += [
                text for text in rest[:1] if text.casefold() in background and text != name
            ]
    if misplaced:
        warn(
            f"{location} has genes where a description belongs, and they are not counted: "
            f"{format_list(misplaced)}. "
            "Give each set a line: its name, a description, and its genes."
        )
    return gene_sets
