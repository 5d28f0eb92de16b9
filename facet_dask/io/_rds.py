"""R's files: Seurat objects, SingleCellExperiments and plain matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._storage.location import Location
from facet_dask._storage.text import unpacked
from facet_dask.errors import FacetError, format_list, warn
from facet_dask.io._annotations import optional
from facet_dask.io._choices import choose_modality, refuse_modality
from facet_dask.io._r_values import RValue
from facet_dask.io._table_names import orientation


def read_rds(location: Location, modality: str | None, genes_in: str | None) -> ad.AnnData:
    try:
        from facet_dask.io._r_parser import parse
    except ImportError:
        raise FacetError(
            f"Reading {location} needs the package rdata: pip install 'facet-dask[r]'."
        ) from None
    with location.open_file() as file:
        saved = RValue(parse(unpacked(file)))
    # `save` writes several objects, and people put several in a list.
    is_list = saved.kind in {"LIST", "VEC"} and not saved["class"]
    objects = saved.entries() if is_list else {"": saved}
    found = [name for name, value in objects.items() if value["assays"]]
    found = found or [name for name, value in objects.items() if all(_table_names(value))]
    if len(found) != 1:
        held = [f"{name} ({v.r_class})" if name else v.r_class for name, v in objects.items()]
        raise FacetError(
            f"{location} holds {format_list(held) or 'nothing'}. Save one Seurat object (version 3 "
            "or later), SingleCellExperiment or matrix with names, with `saveRDS`."
        )
    value = objects[found[0]]
    if value["assays"]:
        return (_experiment if value["colData"] else _seurat)(location, value, modality)
    refuse_modality(location, modality)
    return _table(location, value, genes_in)


def _seurat(location: Location, seurat: RValue, modality: str | None) -> ad.AnnData:
    assays = seurat["assays"].entries()
    assay = assays[choose_modality(location, list(assays), modality)]
    if assay["layers"]:
        cells, genes = assay["cells"].dimnames()[0], assay["features"].dimnames()[0]
        kinds = {name.partition(".")[0] for name in assay["layers"].entries()}
        read = partial(_joined, location, assay)
    else:
        # An assay that was made from normalised data has an empty matrix of counts.
        kinds = {kind for kind in ("counts", "data") if all(assay[kind].dimnames())}
        genes, cells = assay["counts" if "counts" in kinds else "data"].dimnames()
        read = partial(_member, location, assay)
    obs = seurat["meta.data"].frame(location, seurat["meta.data@row.names"].strings() or cells)
    if "ident" not in obs:
        with optional(location, "active.ident"):
            identities = seurat["active.ident"]
            obs["ident"] = pd.Series(identities.column(), identities["names"].strings())
    var = (assay["meta.features"] or assay["meta.data"]).frame(location, genes)
    obs = obs if list(obs.index) == cells else obs.loc[cells]
    adata = _assemble(location, sorted(kinds & {"counts", "data"}), read, obs, var)
    for name, reduction in seurat["reductions"].entries().items():
        embedding = reduction["cell.embeddings"]
        rows = pd.Index(embedding.dimnames()[0]).drop_duplicates().get_indexer(cells)
        if (rows >= 0).all():
            adata.obsm[f"X_{name}"] = embedding.transposed().T[rows]
    return adata


def _joined(location: Location, assay: RValue, kind: str) -> sparse.csr_matrix:
    """Seurat 5 may split a matrix into layers, each with some of the cells and genes."""
    layers = assay["layers"].entries()
    names = [name for name in layers if name.partition(".")[0] == kind]
    # An object that was made from all of `Read10X` has a layer for each type of feature.
    names = [name for name in names if "Gene Expression" in name] or names
    has_cell, has_gene = (
        dict(zip(table.dimnames()[1], table.transposed(), strict=True))
        for table in (assay["cells"], assay["features"])
    )
    if kind in names and has_cell[kind].all():
        names = [kind]
    if (np.sum([has_cell[name] for name in names], axis=0) != 1).any():
        raise FacetError(
            f"The layers {format_list(names)} of {location} do not hold each cell once. In R, keep "
            "the layers and cells that you want, call `JoinLayers`, and save the object again."
        )
    parts = []
    for name in names:
        part, columns = _counts(location, layers[name]), np.flatnonzero(has_gene[name])
        if not has_gene[name].all():
            arrays = part.data, columns[part.indices], part.indptr
            part = sparse.csr_matrix(arrays, shape=(part.shape[0], len(has_gene[name])))
        parts.append(part)
    rows = np.concatenate([np.flatnonzero(has_cell[name]) for name in names])
    return parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")[np.argsort(rows)]


def _experiment(location: Location, main: RValue, modality: str | None) -> ad.AnnData:
    """A SingleCellExperiment, or any other SummarizedExperiment."""
    internal = main["int_colData"].entries()
    others = {
        name: held["se"] for name, held in internal.get("altExps", RValue()).entries().items()
    }
    own_name = main["int_metadata"].entries().get("mainExpName", RValue()).strings()
    # Unless another experiment says that it is RNA, the main one is.
    unnamed = "main" if "rna" in map(str.casefold, others) else "RNA"
    experiments = {own_name[0] if own_name else unnamed: main, **others}
    if modality is None and unnamed == "RNA":
        chosen = main
    else:
        chosen = experiments[choose_modality(location, list(experiments), modality)]
    # Before Bioconductor 3.10, the assays are in an environment.
    stored = chosen["assays@data"] or chosen["assays"].entries()[".->data"]
    assays = stored.entries()
    order = sorted(assays, key=lambda name: name != "counts")
    cells, ranges = main["colData"], chosen["rowRanges"]
    genes = ranges["elementMetadata"] or chosen["elementMetadata"]
    gene_names = chosen["NAMES"] or ranges["partitioning@NAMES"] or ranges["ranges@NAMES"]
    adata = _assemble(
        location,
        order,
        partial(_member, location, assays),
        cells.frame(location, _names(cells, cells["rownames"], "Barcode")),
        genes.frame(location, _names(genes, gene_names, "ID")),
    )
    for name, embedding in internal.get("reducedDims", RValue()).entries().items():
        if (values := embedding.transposed()) is not None:
            adata.obsm[f"X_{name.lower()}"] = values.T
    return adata


def _names(table: RValue, names: RValue, column: str) -> list[str]:
    """The names of a table's rows, which DropletUtils leaves in a column; or else their numbers."""
    found = names.strings() or table.entries().get(column, RValue()).strings()
    return found or list(map(str, range(table["nrows"].numbers()[0])))


def _table_names(value: RValue) -> tuple[list[str], list[str]]:
    if value.r_class == "data.frame":
        return value["row.names"].strings(), value["names"].strings()
    return value.dimnames()


def _table(location: Location, value: RValue, genes_in: str | None) -> ad.AnnData:
    rows, columns = _table_names(value)
    if value.r_class == "data.frame":
        for name, column in value.entries().items():
            if column.kind not in {"INT", "REAL"} or column["levels"]:
                raise FacetError(f"The column {name!r} of {location} holds no counts. Remove it.")
        counts = sparse.vstack([sparse.csr_matrix(c.numbers()) for c in value.items()], "csr")
    else:
        counts = _counts(location, value)
    if (genes_in or orientation(location, [], rows, columns)) == "columns":
        counts, rows, columns = counts.T.tocsr(), columns, rows
    return ad.AnnData(counts, pd.DataFrame(index=columns), pd.DataFrame(index=rows))


def _member(location: Location, holder: RValue | dict[str, RValue], name: str) -> sparse.csr_matrix:
    return _counts(location, holder[name])


def _counts(location: Location, matrix: RValue) -> sparse.csr_matrix:
    if (values := matrix.transposed()) is None:
        raise FacetError(
            f"{location} holds a matrix of R's class {matrix.r_class}, whose values are not in the "
            "file or cannot be read. In R, convert it with `as(x, 'dgCMatrix')`, or write h5ad."
        )
    return sparse.csr_matrix(values)


def _assemble(
    location: Location,
    names: list[str],
    read: Callable[[str], sparse.csr_matrix],
    obs: pd.DataFrame,
    var: pd.DataFrame,
) -> ad.AnnData:
    """The first matrix is `X`. The others are layers, if they can be read."""
    if not names:
        raise FacetError(
            f"{location} has neither counts nor data there. Choose another `modality`."
        )
    first, *others = names
    adata = ad.AnnData(read(first), obs, var)
    for name in others:
        try:
            adata.layers[name] = read(name)
        except ValueError as error:
            warn(f"Leaving out the layer {name!r}. {error}")
    return adata
