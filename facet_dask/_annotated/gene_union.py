"""The genes of several files as one table, and what joining them did to each file."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata.utils import make_index_unique

from facet_dask._annotated.columns import text
from facet_dask._annotated.gene_labels import GeneLabels, identifiers, symbols
from facet_dask._annotated.gene_matching import pair
from facet_dask._annotated.genes import require_names
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.record import Names
from facet_dask._core.types import Indices
from facet_dask.errors import FacetError, format_list, warn

_SPECIES = re.compile(r"ENS[A-Z]*G(?=\d{11})")
# Below this share of a file's genes, those that it has in common with others are accidents.
_LEAST_SHARED = 0.01
_REMEDY = "Check that they are of one species, and name their genes in one way."


@dataclass(frozen=True)
class GeneUnion:
    """The genes of several files, in the files' order.

    `targets` gives the row in `var`, or -1, for each column of each file. `left_out` names the
    genes that an inner join dropped, as their files do, and `zero_filled` those in `var` that
    some file lacks.
    """

    var: pd.DataFrame
    targets: dict[str, Indices]
    left_out: Names
    zero_filled: Names

    @classmethod
    def of(cls, matrices: Mapping[str, Matrix], *, inner: bool) -> GeneUnion:
        # Most files of a study have the same genes, which are then matched and held only once.
        first_with: dict[bytes, str] = {}
        like = {name: first_with.setdefault(_digest(m), name) for name, m in matrices.items()}
        tables = {name: matrices[name].var[matrices[name].is_gene] for name in first_with.values()}
        var, rows = _unite(tables)
        in_all = np.bincount(np.concatenate(list(rows.values()))) == len(tables)
        kept = in_all if inner else np.ones_like(in_all)
        if 2 * kept.sum() < min(map(len, tables.values())):
            raise FacetError(f"The files have only {kept.sum():,} genes in common. {_REMEDY}")
        if not kept.all():
            message = f"Using the {kept.sum():,} genes that all files have, of {len(var):,}."
            warn(message, routine=True)
        targets: dict[str, Indices] = {}
        left_out: set[str] = set()
        for name, table in tables.items():
            targets[name] = np.full(len(matrices[name].is_gene), -1, np.intp)
            places = np.where(kept, np.cumsum(kept) - 1, -1)[rows[name]]
            targets[name][matrices[name].is_gene] = places
            left_out |= set(stable_names(table)[places < 0])
        targets = {name: targets[like[name]] for name in matrices}
        return cls(var[kept], targets, text(sorted(left_out)), text(var.index[kept & ~in_all]))


def stable_names(var: Any) -> Names:
    """One name for each gene, by which the same table is recognised later."""
    return text(_labels(_label_table(GeneLabels.of(var))).identifiers)


def _digest(matrix: Matrix) -> bytes:
    labels = GeneLabels.of(matrix.var)
    lines = [*map(str, matrix.var.columns), *labels.identifiers, *labels.names, *labels.symbols]
    return hashlib.sha256("\n".join(lines).encode() + matrix.is_gene.tobytes()).digest()


def _unite(tables: Mapping[str, pd.DataFrame]) -> tuple[pd.DataFrame, dict[str, Indices]]:
    """A table with every gene once, and the rows in it of each table's genes."""
    labels = {name: GeneLabels.of(table) for name, table in tables.items()}
    _refuse_several_species(labels)
    known, rows = pd.DataFrame(), {}
    # A file with both identifiers and symbols connects those that have only one of them.
    for name in sorted(labels, key=lambda name: _has_one_label(labels[name])):
        genes = replace(labels[name])  # A copy, so that its spellings are freed afterwards.
        own = _label_table(genes)
        rows[name] = _rows_among(known, own, name, genes)
        known = _filled(known, own.set_axis(rows[name]))
    order = pd.Index(pd.unique(np.concatenate([rows[name] for name in tables])))
    rows = {name: order.get_indexer(rows[name]) for name in tables}
    var, names = pd.DataFrame(), pd.DataFrame()
    for name, table in tables.items():
        var = _filled(var, table.set_axis(rows[name]))
        names = _filled(names, _label_table(replace(labels[name]))[["name"]].set_axis(rows[name]))
    var = var.set_axis(make_index_unique(pd.Index(text(names["name"]), dtype=object)))
    return _with_labels(var, _labels(known.loc[order])), rows


def _has_one_label(genes: GeneLabels) -> bool:
    return bool(_label_table(replace(genes))["symbol"].isna().all())


def _label_table(genes: GeneLabels) -> pd.DataFrame:
    """A name for each gene that is not its row number, and its other labels where it has them."""
    ids, names, shown = map(text, (genes.identifiers, genes.names, genes.symbols))
    if genes.by_name.may_be_rows:
        better = np.where(ids == names, shown, ids)
        ids, shown = (np.where(labels == names, better, labels) for labels in (ids, shown))
        names = better
    table = pd.DataFrame({"identifier": ids, "name": names, "symbol": shown}, dtype=object)
    # A file's only label says nothing of which kind it is.
    table.loc[ids == shown, ["identifier", "symbol"]] = None
    return table


def _labels(table: pd.DataFrame) -> GeneLabels:
    ids, shown = (table[c].where(table[c].notna(), table["name"]) for c in ("identifier", "symbol"))
    return GeneLabels(ids.tolist(), table["name"].tolist(), shown.tolist())


def _rows_among(known: pd.DataFrame, own: pd.DataFrame, file: str, genes: GeneLabels) -> Indices:
    """The rows of a file's genes among those of the files before it. New genes get new rows."""
    require_names(genes, file)
    if (repeated := own.duplicated(["identifier", "name"])).any():
        raise FacetError(
            f"Genes cannot be aligned by name, because {file} repeats "
            f"{format_list(own['name'][repeated].unique(), 10)}. "
            "Call `var_names_make_unique()` on it."
        )
    if known.empty:
        return np.arange(len(own))
    rows = pair(genes, _labels(known)).rows
    if (n_shared := (rows >= 0).sum()) < _LEAST_SHARED * min(len(own), len(known)):
        raise FacetError(
            f"{file} has only {n_shared} genes in common with the other files: it has "
            f"{format_list(own['name'][:3])}, and they have {format_list(known['name'][:3])}. "
            f"{_REMEDY}"
        )
    rows[rows < 0] = len(known) + np.arange((rows < 0).sum())
    return rows


def _filled(table: pd.DataFrame, further: pd.DataFrame) -> pd.DataFrame:
    """The rows of both, by number. Where both have an entry, the first stands."""
    return (further if not len(table) else pd.concat([table, further])).groupby(level=0).first()


def _with_labels(var: pd.DataFrame, genes: GeneLabels) -> pd.DataFrame:
    """Keep the identifiers and symbols that only some files had, or had in another column."""
    for name, read, labels in (
        ("gene_ids", identifiers, genes.identifiers),
        ("feature_name", symbols, genes.symbols),
    ):
        if genes.identifiers != genes.symbols and read(var).tolist() != labels:
            var = var.assign(**{name: labels})
    return var


def _refuse_several_species(labels: Mapping[str, GeneLabels]) -> None:
    """Symbols match in any letter case, which would join a mouse's genes to a human's."""
    species = {}
    for name, genes in labels.items():
        if found := set(_SPECIES.findall("\n".join(genes.identifiers))):
            species[name] = found
    if species and not set.intersection(*species.values()):
        kinds = format_list([f"{min(found)} in {name}" for name, found in species.items()])
        raise FacetError(f"The files have no genes in common: they have {kinds}. {_REMEDY}")
