"""Over-representation of gene sets in programmes, and the names that it suggests."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import comb
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from facet_dask._annotated.gene_labels import GeneLabels
from facet_dask._annotated.gene_sets import GeneSets, read_gene_sets
from facet_dask._annotated.imported import lacks_statistics
from facet_dask._annotated.record import Names
from facet_dask._annotated.results import Result, ranked_rows
from facet_dask._core.types import Indices
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_count
from facet_dask.errors import FacetError, format_list

# A set names a programme if it holds this many of its leading genes, with this share of their
# squared loadings, and chance would give as many this seldom.
_LEADING_GENES = 50
_LEAST_OVERLAP = 5
_LEAST_SHARE = 1 / 3
_LARGEST_P_VALUE = 1e-4
# Shipped sets that their authors only numbered, such as MAC1 or Endo3.
_SAYS_NOTHING = re.compile(r"(Unassigned|Endo|Epi|CAF|MAC|B-cells)\d* |\w+-related")


@documented
def enrichment(
    adata: AnnData,
    gene_sets: GeneSets | None = None,
    *,
    min_size: int = 3,
    key: str = "facet",
    storage_options: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Test each programme against each gene set, with a one-sided hypergeometric test.

    A programme's genes are its members if :func:`facet_dask.tl.members` has been run, and otherwise
    the genes that it lists. The background is all genes that were detected in the cells.

    Parameters
    ----------
    gene_sets
        A GMT file, or genes by the name of their set. The default is both collections that ship
        with the package; `"hallmark"` or `"3ca"` chooses one.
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
    from scipy.stats import false_discovery_control, hypergeom  # Slow to import.

    check_count("min_size", min_size)
    result = Result.of(adata, key)
    symbols, identifiers = _detected(result)
    given = read_gene_sets(gene_sets, storage_options, known=symbols)
    sets = _Sets.among(given, symbols, identifiers)
    if not (is_tested := sets.sizes >= min_size).any():
        raise FacetError(_why_none_is_tested(given, result, min_size, gene_sets is None))
    tables = []
    for component, members in enumerate(_members(result)):
        rows = sets.rows_of(members)
        overlaps = sets.overlaps(rows)
        p_values = hypergeom.sf(overlaps - 1, len(sets.symbols), sets.sizes, len(rows)).clip(0, 1)
        table = {
            "component": component,
            "name": result.names[component],
            "gene_set": sets.names,
            "set_size": sets.sizes,
            "overlap": overlaps,
            "fold_enrichment": overlaps * len(sets.symbols) / np.maximum(sets.sizes * len(rows), 1),
            "p_value": p_values,
            "fdr": np.nan,
            "genes": sets.shared(rows),
        }
        tables.append(pd.DataFrame(table)[is_tested])
    found = pd.concat(tables)
    found["fdr"] = false_discovery_control(found["p_value"])
    return found.sort_values(["component", "p_value"], ignore_index=True)


def best_matches(result: Result) -> list[str]:
    """For each programme, the shipped set that fits its leading genes well, or "".

    The background is the selected genes. Against all genes, any few of them would be enriched for
    whatever varies in the tissue.
    """
    sets = _Sets.among(read_gene_sets(None), result.symbols, result.genes)
    is_telling = np.array([not _SAYS_NOTHING.match(name) for name in sets.names])
    suggestions = []
    for loadings in result.model.loadings.T:
        leading = ranked_rows(np.maximum(loadings, 0))[:_LEADING_GENES]
        weights = pd.Series(loadings[leading] ** 2).groupby(result.model.symbols[leading]).sum()
        rows = sets.rows_of(weights.index.to_numpy())
        shares = sets.holds[:, rows] @ weights[sets.symbols[rows]].to_numpy()
        # Genes that fall as the programme rises count against any name.
        total = weights.sum() + (np.minimum(loadings, 0) ** 2).sum()
        overlaps = sets.overlaps(rows)
        fits = is_telling & (shares > _LEAST_SHARE * total) & (overlaps >= _LEAST_OVERLAP)
        chances = [
            (_chance(int(overlaps[n]), int(sets.sizes[n]), len(rows), len(sets.symbols)), name)
            for n, name in zip(np.flatnonzero(fits), sets.names[fits], strict=True)
        ]
        suggestions.append(min([(_LARGEST_P_VALUE, ""), *chances])[1])
    return suggestions


def _chance(overlap: int, size: int, n_drawn: int, n_genes: int) -> float:
    """The hypergeometric tail. SciPy's takes longer to import than a small fit takes to run."""
    ways = (comb(size, k) * comb(n_genes - size, n_drawn - k) for k in range(overlap, n_drawn + 1))
    return sum(ways) / comb(n_genes, n_drawn)


@dataclass(frozen=True)
class _Sets:
    """Gene sets within a background: `holds` is sets × `symbols`."""

    names: pd.Index
    symbols: pd.Index
    holds: sparse.csr_array

    @classmethod
    def among(cls, sets: pd.DataFrame, symbols: Names, identifiers: Names) -> _Sets:
        genes = pd.Index(sets["gene"].unique())
        places, rows = GeneLabels(identifiers, identifiers, symbols).look_up(genes)
        columns, background = pd.Index(symbols, dtype=object).factorize()
        found = sets.merge(pd.DataFrame({"gene": genes[places], "column": columns[rows]}))
        found = found.drop_duplicates(["gene_set", "column"])
        names = pd.Index(sets["gene_set"].unique())
        cells = names.get_indexer(found["gene_set"]), found["column"]
        entries = np.ones(len(found), np.intp), cells
        return cls(names, background, sparse.csr_array(entries, (len(names), len(background))))

    @property
    def sizes(self) -> Indices:
        return np.diff(self.holds.indptr).astype(np.intp)

    def rows_of(self, symbols: Names) -> Indices:
        rows = pd.unique(self.symbols.get_indexer(symbols))
        return rows[rows >= 0]

    def shared(self, rows: Indices) -> list[str]:
        """For each set, those of some genes that it holds, in their order."""
        held = self.holds[:, rows].sorted_indices()
        symbols = self.symbols.to_numpy()[rows[held.indices]]
        return [", ".join(genes) for genes in np.split(symbols, held.indptr[1:-1])]

    def overlaps(self, rows: Indices) -> Indices:
        return self.holds[:, rows].sum(axis=1)


def _detected(result: Result) -> tuple[Names, Names]:
    """The symbols and identifiers of the background."""
    if lacks_statistics(result):
        raise FacetError(
            "Programmes from a file have no detected genes to be tested against. Score your cells "
            "with `fd.tl.project`, and test those."
        )
    if result.detected_symbols is None:  # Format 1 knows only the selected genes.
        return result.symbols, result.genes
    symbols, identifiers = result.detected_symbols, result.detected_identifiers
    return symbols, symbols if identifiers is None else identifiers


def _members(result: Result) -> list[Names]:
    if (members := result.members) is not None:
        return [members.symbol[members.component == n] for n in range(len(result.names))]
    return [result.model.symbols[ranked_rows(column)] for column in result.model.loadings.T]


def _why_none_is_tested(sets: pd.DataFrame, result: Result, min_size: int, shipped: bool) -> str:
    largest = sets.groupby("gene_set").size().max()
    if largest < min_size:
        return f"No gene set has {min_size} genes: the largest has {largest}. Lower `min_size`."
    genes = sets["gene"].unique()
    places = GeneLabels.of(result.adata.var).look_up(genes)[0]
    if len(known := genes[np.unique(places)]):
        return (
            f"No gene set has {min_size} genes that were detected in the fitted cells, although "
            f"the data have {len(known):,} of their genes, such as {format_list(known, 3)}. Lower "
            "`min_size`, or give sets that suit these cells."
        )
    remedy = (
        "The shipped sets hold human symbols: give your own `gene_sets`."
        if shipped
        else "Check the species, and whether both use symbols or both identifiers."
    )
    return (
        f"No gene set has any of the data's genes. The sets were read well, and name "
        f"{format_list(genes, 3)}; the data name {format_list(result.model.symbols, 3)}. {remedy}"
    )
