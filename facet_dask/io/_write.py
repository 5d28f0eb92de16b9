"""Writing results: to a file of their own, or into the file that holds the counts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import anndata as ad

from facet_dask._annotated.results import result_keys
from facet_dask._process.progress import track
from facet_dask._sources.dispatch import files_behind
from facet_dask._storage.atomic import check_writable, is_occupied, refuse_overlap, staged
from facet_dask._storage.failures import InUseError
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._inplace import add_results
from facet_dask.io._storable import storable_annotations
from facet_dask.io._stores import new_store

_INPLACE_HINT = " `run` and `fd.write` can also add results to it, with `inplace`."


def write(
    adata: ad.AnnData,
    path: str | os.PathLike[str],
    *,
    inplace: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write results and annotations, without the matrix, to a file that plain anndata opens.

    The file appears whole or not at all. An earlier result at that path is replaced. An
    annotation that no file can hold as it is, such as a column of dates, is written as text, or
    under another name, with a warning.

    Parameters
    ----------
    adata
        Data with results. Its `obs`, `var`, `obsm`, `varm`, `obsp`, `varp` and `uns` are
        written, so the file has shape `(n_obs, n_vars)`, but no `X`, `layers` or `raw`.
    path
        A path or an fsspec URL that ends in `.h5ad` or `.zarr`.
    inplace
        Add the results to the existing local file at `path`, which holds the same cells and
        genes. Nothing else in it is rewritten.
    overwrite
        Replace a file even if it is not an earlier result, and so lose any matrix in it. A file
        from which `adata` still reads its matrix is never replaced.
    storage_options
        Passed to fsspec for a URL.

    Returns
    -------
    Nothing. It writes the file.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> fd.write(adata, "result.h5ad")
    >>> fd.read("result.h5ad").obsm["X_facet"].shape
    (500, 4)
    """
    target = Location.of(path, storage_options)
    if inplace:
        add_results(adata, result_keys(adata) or ["facet"], target)
        return
    check_output(target, inputs_of(adata), overwrite=overwrite)
    with track("writing"):
        slots = storable_annotations(adata, zarr=target.is_zarr)
        with staged(target) as draft, new_store(draft) as store:
            store.write_slots(slots)


def check_output(target: Location, inputs: Iterable[Location], *, overwrite: bool) -> None:
    """Refuse an output that cannot be written, or whose writing would lose data."""
    refuse_overlap(target, inputs, _INPLACE_HINT)
    if not target.name.lower().endswith((".h5ad", ".zarr")):
        raise FacetError(f"The output {target} must end in .h5ad or .zarr.")
    check_writable(target)
    if not overwrite and is_occupied(target) and not _is_result(target):
        raise FacetError(
            f"{target} exists, and is not an earlier result that could be replaced. Choose "
            f"another path, or discard what it holds with `overwrite`.{_INPLACE_HINT}"
        )


def _is_result(target: Location) -> bool:
    try:
        with target.open() as root:
            has_matrix = "X" in root or "raw/X" in root or any(True for _ in root.get("layers", ()))
            return not has_matrix and any(
                f"uns/{k}/format_version" in root for k in root.get("uns", ())
            )
    except InUseError:
        raise
    except FacetError:
        return False


def inputs_of(adata: ad.AnnData) -> list[Location]:
    """The files that the matrices are read from."""
    if adata.filename is not None:
        return [Location.of(adata.filename)]
    matrices = [adata.X, *adata.layers.values(), None if adata.raw is None else adata.raw.X]
    lazy = [matrix for matrix in matrices if hasattr(matrix, "__dask_graph__")]
    return [location for matrix in lazy for location in files_behind(matrix)]
