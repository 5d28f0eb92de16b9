"""Choosing the reader for a path."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import anndata as ad

from facet_dask._process.scope import process_wide
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._anndata import read_anndata
from facet_dask.io._counts_table import read_counts_table
from facet_dask.io._loom import read_loom
from facet_dask.io._tenx import read_10x_h5, read_10x_mtx

TABLE_SUFFIX = re.compile(r"\.(csv|tsv|txt|tab)(\.gz|\.bz2)?$", re.I)
_MTX_SUFFIX = re.compile(r"\.(mtx|tar|tgz)(\.gz)?$", re.I)
_PACKED_SUFFIX = re.compile(r"\.((h5ad|h5|loom)\.(gz|bz2)|xz|zst|7z|rar)$", re.I)
_FOREIGN_SUFFIX = re.compile(r"\.(rds|rda|rdata|h5seurat|h5mu|xlsx?)$", re.I)


def read(
    path: str | os.PathLike[str],
    *,
    genome: str | None = None,
    genes_in: Literal["rows", "columns"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ad.AnnData:
    """Open counts, or a stored result.

    The matrices of h5ad, Zarr, 10x h5 and loom files stay on disk, as Dask arrays, and no file
    is left open. Matrix Market files and text tables are loaded, as sparse matrices.

    Parameters
    ----------
    path
        A path or an fsspec URL: h5ad; Zarr, also zipped; 10x h5; a 10x folder, its archive or
        its `.mtx` file; loom; CSV or TSV.
    genome
        The genome to take from a 10x h5 file that has several.
    genes_in
        Whether a text table has its genes in `"rows"` or in `"columns"`. It is needed unless
        the names make that plain.
    storage_options
        Passed to fsspec for a URL.

    Returns
    -------
    Cells × genes, with the file's annotations.

    Examples
    --------
    >>> import facet_dask as fd
    >>> fd.Simulation(500, 2_000, 4).to_anndata().write_h5ad("counts.h5ad")
    >>> fd.read("counts.h5ad").shape
    (500, 2000)
    """
    location = Location.of(path, storage_options)
    with _quietly():
        return location.attempt(lambda: _read(location, genome, genes_in))


@process_wide
def _quietly() -> Iterator[None]:
    """Neither an old encoding nor a repeated name is an obstacle here."""
    harmless = "names are not unique|encoding metadata|very old version|Moving element|spmatrix"
    with warnings.catch_warnings(), ad.settings.override(check_uniqueness=False):
        warnings.filterwarnings("ignore", message=f"(?s).*({harmless})")
        yield


def _read(location: Location, genome: str | None, genes_in: str | None) -> ad.AnnData:
    if foreign := _FOREIGN_SUFFIX.search(location.name):
        raise FacetError(
            f"{location} is a {foreign[0]} file. Export it as h5ad, Zarr or CSV first."
        )
    if _PACKED_SUFFIX.search(location.name):
        raise FacetError(f"{location} cannot be read while it is compressed. Unpack it first.")
    if TABLE_SUFFIX.search(location.name):
        return read_counts_table(location, genes_in)
    if _MTX_SUFFIX.search(location.name) or (location.is_folder and not location.is_zarr):
        return read_10x_mtx(location)
    with location.open() as root:
        if "obs" in root or "var" in root:
            return read_anndata(location, root)
        if "row_attrs" in root:
            return read_loom(location, root)
        return read_10x_h5(location, root, genome)
