"""Genes by name: lists and families, and finding a model's genes in other data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from facet_dask._annotated.columns import column, text
from facet_dask._annotated.gene_labels import GeneLabels, Labels, gene_names, identifiers, symbols
from facet_dask._annotated.gene_map import GeneMap, pair_by_map
from facet_dask._annotated.gene_matching import pair
from facet_dask._annotated.gene_spelling import Spelling
from facet_dask._core.types import Indices, Mask
from facet_dask.errors import FacetError, format_list, warn

__all__ = [
    "expression_features",
    "find",
    "gene_names",
    "identifiers",
    "listed",
    "require_names",
    "same_genes",
    "symbols",
]

# In the loosest spelling, which has lower case, and dots for all punctuation.
_FAMILIES = {
    "mito": r"mt\..+",
    "ribo": r"rp[ls]\d+[axyl]{0,2}\d?|rplp[012]|rpsa",
    "hemoglobin": r"hb[abdegmqz]\d?(\.\w+)?",
}


def expression_features(var: Any) -> Mask | None:
    """Which features are genes, if antibodies, peaks or guides stand beside them."""
    name = next((n for n in ("feature_types", "feature_type") if n in var.columns), None)
    if name is None:
        return None
    kinds = column(var, name, "var").astype(object)
    is_gene: Mask = kinds.isin(["Gene Expression", "GEX"]).to_numpy()
    if not is_gene.any():
        return None
    is_gene = is_gene | kinds.isna().to_numpy()  # Of stacked files, some may state no types.
    if is_gene.all():
        return None
    others = format_list(kinds[~is_gene].unique())
    warn(
        f"Using genes only: leaving out {(~is_gene).sum():,} features of type {others}.",
        routine=True,
    )
    return is_gene


def listed(var: Any, names: Iterable[str]) -> tuple[Mask, list[str]]:
    """The genes that are named or belong to a named family, and the names that match nothing."""
    names = list(names)
    found = np.zeros(len(var.index), dtype=bool)
    if not names:
        return found, []
    labels = GeneLabels.of(var)
    # The user took these names from this very table, so even a row number means its gene.
    places, rows = labels.look_up(names, row_numbers=True)
    found[rows], known = True, set(places)
    for place, name in enumerate(names):
        if family := _FAMILIES.get(name.casefold()):
            for labelling in labels.labellings:
                members = labelling.spelled(Spelling.ANY_CASE).str.fullmatch(family)
                found |= members
                known |= {place} if members.any() else set()
    return found, [name for place, name in enumerate(names) if place not in known]


def require_names(genes: GeneLabels, owner: str) -> None:
    if not genes.are_named:
        raise FacetError(
            f"The genes of {owner} have row numbers ({format_list(genes.names[:3])}) but no names, "
            "and genes are never matched by position. Put their symbols or identifiers in "
            "`var_names` or in var['gene_ids']."
        )


def find(
    wanted: GeneLabels, among: GeneLabels, gene_map: GeneMap | None = None, *, strict: bool = True
) -> Indices:
    """The row of each of a model's genes in other data, or -1.

    An ambiguous name is an error if `strict`, and otherwise missing.
    """
    if gene_map is None:
        require_names(wanted, "the programmes")
        require_names(among, "the data")
    found = pair(wanted, among) if gene_map is None else pair_by_map(wanted, among, gene_map)
    if strict and found.ambiguous.any():
        names = sorted(set(text(wanted.symbols)[found.ambiguous]))
        raise FacetError(
            f"Genes cannot be matched by name, because these names are not unique: "
            f"{format_list(names, 10)}. Call `var_names_make_unique()` before fitting and "
            "projecting, or give both data sets identifiers in var['gene_ids']."
        )
    return found.rows


def same_genes(var: Any, source: Any) -> Indices:
    """For each gene of `var`, its row or -1 in `source`, a table of the same data such as `raw`'s.

    Repeated names, and genes without names, go by their order among equal labels.
    """
    ours, theirs = GeneLabels.of(var), GeneLabels.of(source)
    by_label = _numbered(theirs.names).get_indexer(_numbered(ours.names))
    if not (ours.are_named and theirs.are_named):
        return by_label
    found = pair(ours, theirs)
    return np.where(found.ambiguous & (not ours.by_name.may_be_rows), by_label, found.rows)


def _numbered(names: Labels) -> pd.MultiIndex:
    labels = pd.Series(names)
    return pd.MultiIndex.from_arrays([labels, labels.groupby(labels).cumcount()])
