"""Several files as one data set, without concatenating their matrices."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import anndata as ad
import numpy as np
import pandas as pd

from facet_dask._annotated.gene_union import GeneUnion
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.request import stated_base
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice
from facet_dask._options.table import ReadOptions
from facet_dask._sources.derived import Remapped, Stacked
from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError
from facet_dask.io._formats import Format
from facet_dask.io._manifest import Entry, annotate, entries, expand, reading_of
from facet_dask.io._names import distinct_names
from facet_dask.io._read import read

Join = Literal["inner", "outer"]


@documented
def read_joint(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    join: Join = "inner",
    layer: str | None = None,
    use_raw: bool = False,
    modality: str | None = None,
    format: Format | None = None,
    genome: str | None = None,
    genes_in: Literal["rows", "columns"] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> ad.AnnData:
    """Open several files as one lazy data set, with genes aligned by name.

    Genes are matched by identifier or by symbol, as in :func:`facet_dask.tl.project`, and are
    named as in the first file that has them.

    Parameters
    ----------
    paths
        The files, as paths or globs; or a sample sheet, which is a CSV or TSV file with a column
        `input`. The sheet's further columns, such as `donor`, become columns of `obs`.
        `obs["file"]` says which file each cell is from. Where a file has its own column of such a
        name, that becomes `own_file` and so on. Features other than genes are left out.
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
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [file for path in paths for file in expand(Location.of(path, storage_options))]
    found = [entry for file in files for entry in entries(file)]
    defaults = distinct_names([entry.source for entry in found])
    names = [entry.name or default for entry, default in zip(found, defaults, strict=True)]
    if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
        raise FacetError(f"Two inputs would both be named {repeated[0]!r}. List each file once.")

    def opened(entry: Entry) -> ad.AnnData:
        own = ReadOptions.among(options | entry.options).values()
        adata = read(entry.source.url, **own, storage_options=storage_options)
        return annotate(adata, entry.annotations)

    matrix = reading_of(found, layer, use_raw)
    return stack(sharing_names(zip(names, map(opened, found), strict=True)), join=join, **matrix)


def sharing_names(opened: Iterable[tuple[str, ad.AnnData]]) -> dict[str, ad.AnnData]:
    """Files by name, with one copy of the genes' names and columns that several of them have.

    Those of a few hundred files would otherwise take more memory than the fit.
    """
    parts: dict[str, ad.AnnData] = {}
    seen: list[pd.DataFrame] = []
    for name, part in opened:
        for holder in filter(lambda holder: holder is not None, (part, part.raw)):
            var = holder.var
            earlier = next((table for table in seen if table.index.equals(var.index)), None)
            if earlier is None:
                seen.append(var)
                continue
            var.index = earlier.index
            for column in var.columns.intersection(earlier.columns):
                if var[column].equals(earlier[column]):
                    var[column] = earlier[column]
        parts[name] = part
    return parts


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
    genes = GeneUnion.of(matrices, inner=join == "inner")
    # One file's own selection says nothing of the others.
    var = genes.var.drop(columns="highly_variable", errors="ignore")
    sources = [
        matrix.source
        if np.array_equal(genes.targets[name], np.arange(len(var)))
        else Remapped(matrix.source, genes.targets[name], len(var))
        for name, matrix in matrices.items()
    ]
    cells = {
        name: ad.AnnData(obs=part.obs.rename(columns=_making_room), obsm=dict(part.obsm))
        for name, part in parts.items()
    }
    unique = not pd.Index([]).append([part.obs_names for part in parts.values()]).has_duplicates
    joined = ad.concat(cells, join="outer", label="file", index_unique=None if unique else "-")
    # A fit keeps these, to read each file in a projection as it was read here.
    changed = {"left_out": genes.left_out, "zero_filled": genes.zero_filled}
    changed = {name: listed for name, listed in changed.items() if len(listed)}
    uns: dict[str, Any] = {"joined_genes": changed} if changed else {}
    bases = {stated_base(part, layer) for part in parts.values()}
    if len(bases) == 1 and None not in bases:
        uns["log1p"] = {"base": bases.pop()}
    return ad.AnnData(
        lazy_matrix(Stacked(sources)),
        obs=_storable(joined.obs),
        var=_storable(var),
        obsm=dict(joined.obsm),
        uns=uns,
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
