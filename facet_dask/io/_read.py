"""Choosing the reader for a path."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import anndata as ad

from facet_dask._process.progress import track
from facet_dask._process.scope import process_wide
from facet_dask._storage.drafts import read_whole
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._anndata import read_anndata
from facet_dask.io._choices import refuse_modality
from facet_dask.io._collections import read_mudata, read_spatialdata
from facet_dask.io._counts_table import read_counts_table
from facet_dask.io._formats import TABLE_SUFFIX as TABLE_SUFFIX
from facet_dask.io._formats import Format, family_of
from facet_dask.io._h5seurat import read_h5seurat
from facet_dask.io._loom import read_loom
from facet_dask.io._matrix_market import read_matrix_market
from facet_dask.io._rds import read_rds
from facet_dask.io._tenx import read_10x_h5


def read(
    path: str | os.PathLike[str],
    *,
    modality: str | None = None,
    format: Format | None = None,
    genome: str | None = None,
    genes_in: Literal["rows", "columns"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ad.AnnData:
    """Open counts, or a stored result.

    The matrices of HDF5 files and Zarr stores stay on disk, as Dask arrays, and no file is left
    open. Matrix Market files, text tables and R's files are loaded, as sparse matrices.

    Parameters
    ----------
    path
        A path or an fsspec URL: h5ad; Zarr, also zipped; h5mu; a SpatialData store; 10x h5; loom;
        h5Seurat; a Seurat object or SingleCellExperiment in an `.rds` file; CSV or TSV; or a folder
        from Cell Ranger, STARsolo, kallisto, alevin-fry or Parse, its archive or its `.mtx` file.
    modality
        What to take from a file that holds several kinds of data: a modality of MuData, an assay
        of Seurat, an alternative experiment, a table of SpatialData, or a type of 10x features.
        The default is RNA, or the only one.
    format
        The format, if the name is misleading. By default it is told from the name, and without a
        known suffix from the content.
    genome
        The genome to take from 10x or Parse files that have several, or `"all"`. A host with the
        few genes of a virus or a construct is read whole by default.
    genes_in
        Whether a text table or a plain R matrix has its genes in `"rows"` or in `"columns"`. It is
        needed unless the names make that plain.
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
    if genes_in not in {None, "rows", "columns"}:
        raise FacetError(f"`genes_in` must be 'rows' or 'columns', not {genes_in!r}.")
    location = Location.of(path, storage_options)

    def read_once() -> ad.AnnData:
        match family_of(location, format):
            case "groups":
                with location.open() as root:
                    return _read_groups(location, root, modality, genome)
            case "matrix market":
                return read_matrix_market(location, genome, modality)
            case "r":
                return read_rds(location, modality, genes_in)
            case "table":
                refuse_modality(location, modality)
                return read_counts_table(location, genes_in)

    with _quietly(), track("reading"):
        return read_whole(location, lambda: location.attempt(read_once))


@process_wide
def _quietly() -> Iterator[None]:
    """Neither an old encoding nor a repeated name is an obstacle here."""
    harmless = "names are not unique|encoding metadata|very old version|Moving element|spmatrix"
    with warnings.catch_warnings(), ad.settings.override(check_uniqueness=False):
        warnings.filterwarnings("ignore", message=f"(?s).*({harmless})")
        yield


def _read_groups(
    location: Location, root: Any, modality: str | None, genome: str | None
) -> ad.AnnData:
    """An HDF5 file or a Zarr store, whose top groups show what wrote it."""
    if "mod" in root:
        return read_mudata(location, root, modality)
    if "obs" in root or "var" in root:
        refuse_modality(location, modality)
        return read_anndata(location, root)
    if "row_attrs" in root:
        refuse_modality(location, modality)
        return read_loom(location, root)
    if "tables" in root or "table" in root:
        return read_spatialdata(location, root, modality)
    if "assays" in root and "cell.names" in root:
        return read_h5seurat(location, root, modality)
    return read_10x_h5(location, root, genome, modality)
