"""Genes by name: symbols, lists and families, and matching one data set's genes to another's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from facet_dask._annotated.columns import column, text
from facet_dask._core.types import Indices, Mask
from facet_dask.errors import FacetError, format_list, warn

_SYMBOL_COLUMNS = (
    "feature_name",
    "gene_symbols",
    "gene_symbol",
    "gene_name",
    "gene_names",
    "symbol",
)
_ID_COLUMNS = ("gene_ids", "gene_id", "feature_id", "ensembl_id", "ensembl", "Accession")
_FAMILIES = {
    "mito": r"mt[-:].+",
    "ribo": r"rp[ls]\d+[axyl]{0,2}\d?|rplp[012]|rpsa",
    "hemoglobin": r"hb[abdegmqz]\d?(-\w+)?",
}


def gene_names(var: Any) -> pd.Index:
    """The index as text. `astype(str)` would keep a missing name as NaN."""
    return pd.Index(text(var.index.tolist()), dtype=object)


def symbols(var: Any) -> pd.Index:
    """Names for people to read: a symbol column if there is one, else the index."""
    return _first_column(var, _SYMBOL_COLUMNS)


def identifiers(var: Any) -> pd.Index:
    """Stable identifiers: a column of them if there is one, else the index."""
    return _first_column(var, _ID_COLUMNS)


def _first_column(var: Any, names: Sequence[str]) -> pd.Index:
    index = gene_names(var)
    name = next((name for name in names if name in var.columns), None)
    if name is None:
        return index
    values = column(var, name, "var").astype(object)
    return pd.Index(
        np.where(values.isna() | (values == ""), index, values.astype(str)), dtype=object
    )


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
    labels = [gene_names(var), symbols(var), identifiers(var)]
    folded = [label.str.casefold() for label in labels]
    wanted = {name.casefold() for name in names}
    known = wanted & set().union(*folded)
    for label in folded:
        found |= label.isin(wanted)
    for family in wanted & _FAMILIES.keys():
        members = np.asarray(folded[1].str.fullmatch(_FAMILIES[family]), dtype=bool)
        found |= members
        known |= {family} if members.any() else set()
    return found, [name for name in names if name.casefold() not in known]


def match(labellings: Sequence[Sequence[str]], repeated: Collection[str], var: Any) -> Indices:
    """Where in `var` each of a model's genes is, or -1.

    Either side may go by its identifiers, its index or its symbols. The pair that matches most
    genes is used, and of equals the first. `repeated` holds the names that were not unique when
    the model was fitted.
    """
    wanted = {name.casefold() for names in labellings for name in names}
    labels = identifiers(var), gene_names(var), symbols(var)
    tables = [_positions(label.tolist(), wanted) for label in labels]
    attempts = [
        _Attempt(names, [exact.get(n) or folded.get(n.casefold(), []) for n in names], repeated)
        for names in labellings
        for exact, folded in tables
    ]
    best = max(attempts, key=_Attempt.merit)
    # Numbers may be Entrez identifiers, or mere row numbers, which words then contradict.
    in_words = [attempt for attempt in attempts if not all(map(str.isdigit, attempt.names))]
    if in_words and (worded := max(in_words, key=_Attempt.merit)).contradicts(best):
        best = worded
    if ambiguous := best.clashes():
        raise FacetError(
            f"Genes cannot be matched by name, because these names are not unique: "
            f"{format_list(ambiguous, 10)}. Call `var_names_make_unique()` before fitting and "
            "projecting, or give both data sets identifiers in var['gene_ids']."
        )
    return best.columns


class _Attempt:
    """One labelling of a model's genes, looked up in one labelling of other data."""

    def __init__(
        self, names: Sequence[str], places: list[list[int]], repeated: Collection[str]
    ) -> None:
        self.names, self._places, self._repeated = names, places, repeated
        self.columns = np.array([place[0] if place else -1 for place in places], dtype=np.intp)

    def merit(self) -> tuple[int, int]:
        return int((self.columns >= 0).sum()), -len(self.clashes())

    def clashes(self) -> list[str]:
        shared = pd.Index(self.columns).duplicated(keep=False)
        found = zip(self.names, self._places, shared, strict=True)
        return sorted({n for n, p, s in found if p and (s or p[1:] or n in self._repeated)})

    def contradicts(self, other: _Attempt) -> bool:
        both = (self.columns >= 0) & (other.columns >= 0)
        return bool(2 * (self.columns != other.columns)[both].sum() > both.sum())


def _positions(
    names: Iterable[str], wanted: set[str]
) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
    """The positions of each wanted name: as written, and in any letter case."""
    exact, folded = defaultdict(list), defaultdict(list)
    for position, name in enumerate(names):
        if (plain := name.casefold()) in wanted:
            exact[name].append(position)
            folded[plain].append(position)
    return exact, folded
