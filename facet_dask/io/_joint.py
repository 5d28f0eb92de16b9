"""Several files as one data set, without concatenating their matrices."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any, Literal

import anndata as ad
import pandas as pd

from facet_dask._annotated.matrix import Matrix
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice
from facet_dask._options.table import ReadOptions
from facet_dask._sources.derived import Remapped, Stacked
from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list, warn
from facet_dask.io._names import distinct_names
from facet_dask.io._read import read

Join = Literal["inner", "outer"]


@documented
def read_joint(
    paths: Iterable[str | os.PathLike[str]],
    *,
    join: Join = "inner",
    layer: str | None = None,
    use_raw: bool = False,
    genome: str | None = None,
    genes_in: Literal["rows", "columns"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ad.AnnData:
    """Open several files as one lazy data set, with genes aligned by name.

    Parameters
    ----------
    paths
        The files. `obs["file"]` says which one each cell is from, and can serve as `batch_key`. A
        file's own column of that name becomes `own_file`. Features other than genes are left out.
    join
        Keep the genes that all files have (`"inner"`), or that any has (`"outer"`, with zeros).
    layer, use_raw
        Which matrix of each file becomes `X`.

    Returns
    -------
    An AnnData of all cells, whose `X` stays in the files.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.convert(adata[:200], "a.zarr")
    >>> fd.convert(adata[200:], "b.zarr")
    >>> fd.read_joint(["a.zarr", "b.zarr"]).shape
    (500, 2000)
    """
    options = ReadOptions.among(locals()).values()
    paths = list(paths)
    names = distinct_names([Location.of(path) for path in paths])
    parts = {
        name: read(path, **options, storage_options=storage_options)
        for name, path in zip(names, paths, strict=True)
    }
    return stack(parts, join=join, layer=layer, use_raw=use_raw)


def stack(
    parts: Mapping[str, ad.AnnData], *, join: Join, layer: str | None = None, use_raw: bool = False
) -> ad.AnnData:
    check_choice("join", join, Join)
    if not parts:
        raise FacetError("No input was given.")
    matrices = {}
    for name, part in parts.items():
        try:
            matrices[name] = Matrix.choose(part, layer, use_raw)
        except FacetError as error:
            raise FacetError(f"{name}: {error}") from None
    tables = [matrix.var[matrix.is_gene] for matrix in matrices.values()]
    for name, table in zip(parts, tables, strict=True):
        if len(repeated := table.index[table.index.duplicated()].unique()):
            raise FacetError(
                f"Genes cannot be aligned by name, because {name} repeats "
                f"{format_list(repeated, 10)}. "
                "Call `var_names_make_unique()` on it."
            )
    var = pd.concat(tables).groupby(level=0, sort=False).first()
    # One file's own selection says nothing of the others.
    var = var.drop(columns="highly_variable", errors="ignore")
    if join == "inner":
        shared = reduce(lambda kept, table: kept[kept.isin(table.index)], tables, var.index)
        if 2 * len(shared) < min(map(len, tables)):
            raise FacetError(
                f"The files have only {len(shared):,} genes in common. Check that they are of one "
                "species, and name their genes in one way."
            )
        if len(shared) < len(var):
            warn(
                f"Using the {len(shared):,} genes that all files have, of {len(var):,}.",
                routine=True,
            )
        var = var.loc[shared]
    sources = [
        m.source
        if m.var.index.equals(var.index)
        else Remapped(m.source, var.index.get_indexer(m.var.index), len(var))
        for m in matrices.values()
    ]
    cells = {
        name: ad.AnnData(obs=part.obs.rename(columns=_making_room), obsm=dict(part.obsm))
        for name, part in parts.items()
    }
    unique = not pd.Index([]).append([part.obs_names for part in parts.values()]).has_duplicates
    joined = ad.concat(cells, join="outer", label="file", index_unique=None if unique else "-")
    obs = _storable(joined.obs)
    return ad.AnnData(
        lazy_matrix(Stacked(sources)), obs=obs, var=_storable(var), obsm=dict(joined.obsm)
    )


def _making_room(column: str) -> str:
    return f"own_{column}" if re.fullmatch("(own_)*file", column) else column


def _storable(table: pd.DataFrame) -> pd.DataFrame:
    """Make columns that only some files have, or that they type differently, writable."""

    def typed(values: pd.Series) -> pd.Series:
        if pd.api.types.infer_dtype(values) == "boolean":
            return values.astype("boolean")
        return values.map(str, na_action="ignore").astype("category")

    return table.assign(
        **{n: typed(values) for n, values in table.items() if values.dtype == object}
    )
