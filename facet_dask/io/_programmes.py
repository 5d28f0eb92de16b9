"""Published programmes and gene sets as a model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from facet_dask._annotated.gene_sets import SHIPPED, GeneSets, read_gene_sets
from facet_dask._annotated.imported import as_reference
from facet_dask._core.method import MAX_COMPONENTS
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list
from facet_dask.io._programmes_table import read_spectra

_GMT_SUFFIX = re.compile(r"\.gmt(\.txt)?(\.gz|\.bz2)?$", re.I)
_TABLE_SUFFIX = re.compile(r"\.(txt|tsv|csv)(\.gz|\.bz2)?$", re.I)


@documented
def read_programmes(
    path: GeneSets,
    names: str | Iterable[str] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> AnnData:
    """Make a model from gene sets, or from the spectra of cNMF or starCAT.

    :func:`facet_dask.tl.project` scores cells with it, and :func:`facet_dask.get.match` compares
    it with a fit. It knows nothing of the cells that it came from, so each gene is standardised
    among the cells that you score. Gene sets are scored each on its own, and spectra together, by
    least squares.

    Parameters
    ----------
    path
        A `.gmt` file, in which a gene may have a weight, as in `CD4,0.5`; a table of programmes by
        genes, such as cNMF's `starcat_spectra`; genes by the name of their set; or `"hallmark"` or
        `"3ca"`, the collections that ship with the package.
    names
        The programmes to take. The default is all.

    Returns
    -------
    An AnnData of no cells, with the programmes as its result. Their weights, scaled to unit length,
    are in `varm["facet"]`: genes × programmes. A slash in a name becomes an underscore.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> model = fd.read_programmes({"first": adata.var.query("programme == 0").index})
    >>> fd.tl.project(adata, model)
    >>> fd.get.scores(adata).shape
    (500, 1)
    """
    source, is_spectra = path if isinstance(path, str) else "a dictionary", False
    if isinstance(path, str | os.PathLike) and path not in SHIPPED:
        location = Location.of(path, storage_options)
        source, is_spectra = location.name, not _GMT_SUFFIX.search(location.name)
    if is_spectra:
        if not _TABLE_SUFFIX.search(source):
            raise FacetError(
                f"{location} is neither a .gmt file nor a .txt, .tsv or .csv table of spectra. "
                f"Open a stored result with `fd.read`. The shipped sets are {format_list(SHIPPED)}."
            )
        weights = read_spectra(location)
        weights = weights.loc[:, _chosen(weights.columns, names)]
    else:
        sets = read_gene_sets(path, storage_options)
        chosen = _chosen(pd.Index(sets["gene_set"].unique()), names)
        sets = _in_one_case(sets[sets["gene_set"].isin(chosen)])
        weights = sets.pivot(index="gene", columns="gene_set", values="weight")
        weights = weights.loc[sets["gene"].unique(), chosen].fillna(0)
    # Names become `obs` columns, in which h5ad forbids a slash.
    weights = weights[weights.any(axis=1)].rename(columns=lambda name: name.replace("/", "_"))
    if len(repeated := weights.columns[weights.columns.duplicated()]):
        raise FacetError(f"Several programmes are called {format_list(repeated)}. Rename them.")
    if weights.empty:
        raise FacetError("All weights of the programmes are zero. Give genes with weights.")
    return as_reference(weights, source, unmixed=is_spectra)


def names_programmes(path: str) -> bool:
    """Whether a path is one for `read_programmes`, and not that of a stored result."""
    name = Location.of(path).name
    return path in SHIPPED or bool(_GMT_SUFFIX.search(name) or _TABLE_SUFFIX.search(name))


def _in_one_case(sets: pd.DataFrame) -> pd.DataFrame:
    """Sets from several sources may have both C1ORF43 and C1orf43. The fly's B and b stay apart."""
    capitals = sets["gene"].str.upper()
    is_twin = capitals.isin(sets["gene"]) & (capitals.str.len() > 2)
    return sets.assign(gene=capitals.where(is_twin, sets["gene"])).drop_duplicates(
        ["gene_set", "gene"]
    )


def _chosen(present: pd.Index, names: str | Iterable[str] | None) -> list[str]:
    chosen = list(present) if names is None else as_names(names)
    if unknown := [repr(name) for name in chosen if name not in present]:
        raise FacetError(
            f"There is no programme {format_list(unknown)}. There are: {format_list(present, 50)}."
        )
    if not 0 < len(chosen) <= MAX_COMPONENTS:
        raise FacetError(
            f"A model has 1 to {MAX_COMPONENTS:,} programmes, and these are {len(chosen):,}. "
            "Choose some with `names`."
        )
    return chosen
