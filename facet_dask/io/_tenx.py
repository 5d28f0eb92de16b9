"""Cell Ranger's HDF5 files and Matrix Market folders."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import anndata as ad
import fsspec
import numpy as np
import pandas as pd
from scipy import sparse

from facet_dask._annotated.genes import expression_features
from facet_dask._core.types import Mask
from facet_dask._sources.derived import Remapped
from facet_dask._sources.dispatch import lazy_matrix
from facet_dask._sources.source import Source
from facet_dask._sources.stored import StoredCsr
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, format_list

MAX_MTX_VALUES = 2_000_000_000
_FEATURE_FIELDS = {"id": "gene_ids", "name": "name", "feature_type": "feature_types"}
_LABELS_FILE = re.compile(r"(barcodes|features|genes)\.tsv(\.gz)?$")
_MATRIX_FILE = re.compile(r"(?P<prefix>.*?)(?P<usual>matrix)?\.mtx(\.gz)?", re.I)


def read_10x_h5(location: Location, root: Any, genome: str | None) -> ad.AnnData:
    groups = [name for name in root if f"{name}/barcodes" in root and f"{name}/indptr" in root]
    if not groups:
        raise FacetError(
            f"{location} is not an AnnData, 10x or loom file: it holds "
            f"{format_list(list(root)) or 'nothing'}."
        )
    group = root["matrix" if "matrix" in groups else _choose_genome(location, groups, genome)]
    if "features" in group:
        fields, table = _FEATURE_FIELDS | {"genome": "genome"}, group["features"]
    else:
        fields, table = {"genes": "gene_ids", "gene_names": "name"}, group
    var = pd.DataFrame(
        {new: table[old].asstr("utf-8")[:] for old, new in fields.items() if old in table}
    )
    keep = _genes_only(var)
    if "genome" in var and (genomes := sorted(set(var["genome"][keep]) - {""})):
        keep = keep & var["genome"].isin(["", _choose_genome(location, genomes, genome)]).to_numpy()
    # Genes by cells in CSC is cells by genes in CSR.
    n_genes, n_cells = map(int, group["shape"][:])
    source: Source = StoredCsr.of(location, group, (n_cells, n_genes))
    if not keep.all():
        source = Remapped(source, np.where(keep, np.cumsum(keep) - 1, -1), int(keep.sum()))
    return _assemble(lazy_matrix(source), group["barcodes"].asstr("utf-8")[:], var[keep])


def _choose_genome(location: Location, genomes: list[str], genome: str | None) -> str:
    if genome is None and len(genomes) == 1:
        return genomes[0]
    if genome is None or genome not in genomes:
        raise FacetError(
            f"{location} holds the genomes {format_list(genomes, 20)}. Choose one with `genome`."
        )
    return genome


def read_10x_mtx(location: Location) -> ad.AnnData:
    from scipy.io import mminfo, mmread

    fs, path = location.filesystem()
    with ExitStack() as stack:
        if re.search(r"\.(tar|tgz)(\.gz)?$", location.name, re.I):
            file = stack.enter_context(fs.open(path))
            fs, path = fsspec.filesystem("tar", fo=file, skip_instance_cache=True), ""
        matrix = _matrix_file(location, fs, path)

        def open_beside(*stems: str) -> Any:
            endings = [f"{stem}.tsv{suffix}" for stem in stems for suffix in ("", ".gz")]
            names = (prefix + ending for prefix in _prefixes(matrix) for ending in endings)
            if (found := next(filter(fs.exists, names), None)) is None:
                raise FacetError(
                    f"{location} lacks {stems[0]}.tsv beside its matrix, with the same prefix. "
                    "If its layout is not Cell Ranger's, export it as h5ad first."
                )
            return stack.enter_context(fs.open(found, compression="infer"))

        text = {"sep": "\t", "header": None, "dtype": str, "keep_default_na": False}
        barcodes = pd.read_csv(open_beside("barcodes"), **text)[0]
        features = pd.read_csv(open_beside("features", "genes"), **text)
        with fs.open(matrix, compression="infer") as file:
            n_genes, n_cells, n_values, *_ = mminfo(_forward_only(file))
        if n_values > MAX_MTX_VALUES:
            raise FacetError(
                f"{location} holds {n_values:,} values, and the limit for Matrix Market files is "
                f"{MAX_MTX_VALUES:,}. Use Cell Ranger's h5 file."
            )
        if (n_genes, n_cells) != (len(features), len(barcodes)):
            raise FacetError(
                f"The matrix in {location} is {n_genes:,} x {n_cells:,}, but there are "
                f"{len(features):,} genes and {len(barcodes):,} barcodes. The files must belong "
                "together, have no header lines, and have genes in rows."
            )
        with fs.open(matrix, compression="infer") as file:
            counts = sparse.csr_matrix(mmread(_forward_only(file)).T)
    unnamed = features.shape[1] == 2 and (features[1] == "Gene Expression").any()
    columns = ["gene_ids", "feature_types"] if unnamed else ["gene_ids", "name", "feature_types"]
    var = features.iloc[:, :3].set_axis(columns[: features.shape[1]], axis=1)
    keep = _genes_only(var)
    return _assemble(counts if keep.all() else counts[:, keep], barcodes, var[keep])


def _prefixes(matrix: str) -> list[str]:
    """What the lists' paths may start with: for GSM1_counts.mtx, GSM1_counts and then GSM1_."""
    own = _MATRIX_FILE.fullmatch(matrix)
    assert own is not None
    if own["usual"]:
        return [own["prefix"]]
    folder, slash, name = own["prefix"].rpartition("/")
    ends = {0, len(name), *(found.end() for found in re.finditer("[._-]", name))}
    return [folder + slash + name[:end] for end in sorted(ends, reverse=True)]


def with_labels(location: Location) -> list[Location]:
    """The input, and for a Matrix Market file the lists of genes and barcodes beside it."""
    if ".mtx" not in location.name:
        return [location]
    folder = replace(location, url=os.path.dirname(location.url))
    fs, path = folder.attempt(folder.filesystem)
    names = sorted(map(os.path.basename, folder.attempt(lambda: fs.ls(path, detail=False))))
    labels = filter(_LABELS_FILE.search, names)
    return [location, *(replace(location, url=f"{folder.url}/{name}") for name in labels)]


def _forward_only(file: Any) -> Any:
    """SciPy's reader rewinds a file that can seek, and aborts the process if that fails."""
    return SimpleNamespace(read=file.read)


def _matrix_file(location: Location, fs: Any, path: str) -> str:
    files = [f for f in fs.find(path, maxdepth=4) if _MATRIX_FILE.fullmatch(f)]
    files = [
        f for f in files if not os.path.basename(f).startswith("._") and f"{f}.gz" not in files
    ]
    if path and not fs.exists(path):
        raise FileNotFoundError(path)
    if not files:
        raise FacetError(f"{location} is neither a Zarr store nor a 10x folder with a matrix.mtx.")
    if len(files) > 1:
        names = [name.removeprefix(path).lstrip("/") for name in files]
        raise FacetError(
            f"{location} holds several matrices: {format_list(names, 20)}. Give the path of one."
        )
    return str(files[0])


def _genes_only(var: pd.DataFrame) -> Mask:
    is_gene = expression_features(var)
    return np.ones(len(var), dtype=bool) if is_gene is None else is_gene


def _assemble(matrix: Any, barcodes: Any, var: pd.DataFrame) -> ad.AnnData:
    """Genes go by symbol, made unique, as scanpy names them."""
    names = pd.Index(var["name" if "name" in var else "gene_ids"]).rename(None)
    var = var.drop(columns="name", errors="ignore").set_axis(names)
    adata = ad.AnnData(matrix, obs=pd.DataFrame(index=pd.Index(barcodes).rename(None)), var=var)
    adata.var_names_make_unique()
    return adata
