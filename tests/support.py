"""Inputs and checks that many tests share."""

import os
import shutil
import socket
import subprocess
import time
import warnings
import zipfile
from contextlib import contextmanager
from pathlib import Path

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import psutil
import pytest
import reference
import zarr
from click.testing import CliRunner
from scipy import io as mmio
from scipy import sparse

import facet_dask as fd
from facet_dask.cli import main

STAGES = ("counts", "logged", "scaled")
SMALL = {"n_comps": 4, "genes_per_comp": 12, "n_top_genes": 100}
SMALL_FLAGS = ["-n", "4", "-k", "12", "--n-top-genes", "100"]


def simulated(n_cells=400, seed=0, n_genes=300):
    return fd.Simulation(n_cells, n_genes, 4, 12, depth=600, seed=seed).to_anndata()


def fitted(adata, **options):
    fd.tl.facet(adata, **(SMALL | options))
    return adata


@contextmanager
def any_concerns():
    with warnings.catch_warnings(action="ignore", category=fd.FacetWarning):
        yield


def assert_same_fit(actual, expected, tolerance=1e-4):
    """The same genes, order and signs, and values within a share of their range."""
    ours, theirs = np.asarray(actual.varm["facet"]), np.asarray(expected.varm["facet"])
    np.testing.assert_array_equal(ours != 0, theirs != 0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    scores = expected.obsm["X_facet"]
    np.testing.assert_allclose(
        actual.obsm["X_facet"], scores, rtol=0, atol=tolerance * np.ptp(scores)
    )


def assert_matches_reference(adata, values, *, fitted=None, batches=None, **preparation):
    """Scores and variances equal those of the dense matrix. Returns it, on the selected genes.

    The embedding may differ by a combination of `batches`, the design of a fit with `batch_key`.
    """
    preparation = {"max_value": 30, "obs": batches} | preparation
    genes = adata.var_names.get_indexer(adata.uns["facet"]["genes"])
    matrix = reference.prepared(values[:, genes], fitted=fitted, **preparation)
    loadings = adata.varm["facet"][genes]
    expected, embedding = matrix @ loadings, adata.obsm["X_facet"]
    if batches is not None:
        embedding = reference.prepared(embedding, fitted=fitted, scale=False, obs=batches)
    np.testing.assert_allclose(embedding, expected, rtol=0, atol=1e-5 * np.ptp(expected))
    matrix = matrix if fitted is None else matrix[fitted]
    variance = reference.added_variance(matrix, loadings)
    np.testing.assert_allclose(adata.uns["facet"]["variance"], variance, rtol=2e-4)
    total = matrix.var(axis=0, ddof=1).sum()
    np.testing.assert_allclose(adata.uns["facet"]["variance_ratio"], variance / total, rtol=2e-4)
    return matrix, loadings


def cli(*arguments, ok=True):
    """Run a command in this process. A failure must be a message, never a traceback."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == ok, result.output
    return result.output


def with_matrix(adata, matrix):
    return ad.AnnData(matrix, obs=adata.obs.copy(), var=adata.var.copy())


def at_stage(counts, stage):
    """The counts as they are, logged, or logged and scaled."""
    logged = reference.logged(counts.X)
    return with_matrix(counts, (counts.X, logged, reference.prepared(logged))[STAGES.index(stage)])


def write_zarr(adata, path, *, zarr_format=3, **layout):
    """A CSR store whose long arrays have the given chunks, shards and codecs."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    with ad.settings.override(allow_write_nullable_strings=True):
        ad.io.write_elem(root, "/", adata)
    for name in ("data", "indices") if layout else ():
        root["X"].create_array(name, data=getattr(adata.X, name), overwrite=True, **layout)
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)
    return path


def write_h5ad(adata, path, **options):
    adata.copy().write_h5ad(path, **options)
    return path


def write_10x_h5(adata, path, kinds=None, genomes=None):
    names, matrix = adata.var_names.to_numpy().astype("S"), adata.X[:, ::-1].tocsr()
    matrix.sort_indices()
    with h5py.File(path, "w") as file:
        packed = {"compression": "gzip", "shuffle": True, "chunks": (1000,)}
        file.create_dataset("matrix/data", data=matrix.data.astype(np.int32), **packed)
        # Cell Ranger writes each cell's genes in falling order.
        file.create_dataset(
            "matrix/indices", data=adata.n_vars - 1 - matrix.indices.astype(np.int64), **packed
        )
        file["matrix/indptr"], file["matrix/shape"] = matrix.indptr, adata.shape[::-1]
        file["matrix/barcodes"] = adata.obs_names.to_numpy().astype("S")
        file["matrix/features/id"], file["matrix/features/name"] = names, names
        file["matrix/features/feature_type"] = np.array(
            kinds or ["Gene Expression"] * len(names), "S"
        )
        file["matrix/features/genome"] = np.array(genomes or ["GRCh38"] * len(names), "S")
    return path


def write_mtx(adata, folder, prefix=""):
    folder.mkdir(exist_ok=True)
    mmio.mmwrite(folder / f"{prefix}matrix.mtx", adata.X.T.astype(int))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(adata.obs_names))
    (folder / f"{prefix}features.tsv").write_text(
        "".join(f"id-{g}\t{g}\n" for g in adata.var_names)
    )
    return folder


def write_loom(adata, path):
    with h5py.File(path, "w") as file:
        file.create_dataset("matrix", data=adata.X.T.toarray(), chunks=(64, 64), compression="gzip")
        file["row_attrs/Gene"] = adata.var_names.to_numpy().astype("S")
        file["col_attrs/CellID"] = adata.obs_names.to_numpy().astype("S")
    return path


def zipped(store, prefix=""):
    with zipfile.ZipFile(f"{store}.zip", "w") as archive:
        for file in Path(store).rglob("*"):
            if file.is_file():
                archive.write(file, prefix + str(file.relative_to(store)))
    return f"{store}.zip"


def _table(adata, path, genes_in, sep):
    table = adata.to_df()
    (table.T if genes_in == "rows" else table).to_csv(path, sep=sep)
    return fd.read(path, genes_in=genes_in)


def _dask(adata, chunks, kind):
    blocks = da.from_array(adata.X.toarray(), chunks=chunks)
    return with_matrix(adata, blocks.map_blocks(kind, meta=kind(np.zeros((1, 1), blocks.dtype))))


def _converted(adata, folder):
    fd.convert(adata, folder / "a.zarr")
    return fd.read(folder / "a.zarr")


def _csc(adata):
    return with_matrix(adata, adata.X.tocsc())


def _dense(adata):
    return with_matrix(adata, adata.X.toarray())


# Each takes in-memory CSR data and a folder, and returns the same data in another container.
CONTAINERS = {
    "csr_matrix": lambda a, _: a.copy(),
    "csr_array": lambda a, _: with_matrix(a, sparse.csr_array(a.X)),
    "csc_matrix": lambda a, _: _csc(a),
    "csc_array": lambda a, _: with_matrix(a, sparse.csc_array(a.X)),
    "dense": lambda a, _: _dense(a),
    "fortran": lambda a, _: with_matrix(a, a.X.toarray(order="F")),
    "dask-dense": lambda a, _: _dask(a, (70, 110), np.asarray),
    "dask-by-cell": lambda a, _: _dask(a, (70, -1), sparse.csr_matrix),
    "dask-by-gene": lambda a, _: _dask(a, (-1, 110), sparse.csc_matrix),
    "dask-by-both": lambda a, _: _dask(a, (170, 110), sparse.csr_array),
    "h5ad": lambda a, f: fd.read(write_h5ad(a, f / "a.h5ad")),
    "h5ad-gzip": lambda a, f: fd.read(write_h5ad(a, f / "a.h5ad", compression="gzip")),
    "h5ad-lzf": lambda a, f: fd.read(write_h5ad(a, f / "a.h5ad", compression="lzf")),
    "h5ad-csc": lambda a, f: fd.read(write_h5ad(_csc(a), f / "a.h5ad")),
    "h5ad-dense": lambda a, f: fd.read(write_h5ad(_dense(a), f / "a.h5ad", compression="gzip")),
    "backed": lambda a, f: ad.read_h5ad(write_h5ad(a, f / "a.h5ad"), backed="r"),
    "backed-csc": lambda a, f: ad.read_h5ad(write_h5ad(_csc(a), f / "a.h5ad"), backed="r"),
    "backed-dense": lambda a, f: ad.read_h5ad(write_h5ad(_dense(a), f / "a.h5ad"), backed="r"),
    "read_lazy-h5ad": lambda a, f: ad.experimental.read_lazy(write_h5ad(a, f / "a.h5ad")),
    "read_lazy-zarr": lambda a, f: ad.experimental.read_lazy(write_zarr(a, f / "a.zarr")),
    "zarr-v2": lambda a, f: fd.read(write_zarr(a, f / "a.zarr", zarr_format=2, chunks=(999,))),
    "zarr-v3": lambda a, f: fd.read(write_zarr(a, f / "a.zarr")),
    "zarr-sharded": lambda a, f: fd.read(
        write_zarr(a, f / "a.zarr", chunks=(900,), shards=(4500,))
    ),
    "zarr-gzip": lambda a, f: fd.read(
        write_zarr(a, f / "a.zarr", chunks=(5000,), compressors=zarr.codecs.GzipCodec())
    ),
    "zarr-csc": lambda a, f: fd.read(write_zarr(_csc(a), f / "a.zarr")),
    "zarr-dense": lambda a, f: fd.read(write_zarr(_dense(a), f / "a.zarr")),
    "zarr-zip": lambda a, f: fd.read(zipped(write_zarr(a, f / "a.zarr"))),
    "zarr-zipped-folder": lambda a, f: fd.read(zipped(write_zarr(a, f / "a.zarr"), "a.zarr/")),
    "converted": _converted,
    "10x-h5": lambda a, f: fd.read(write_10x_h5(a, f / "a.h5")),
    "10x-mtx": lambda a, f: fd.read(write_mtx(a, f / "a")),
    "loom": lambda a, f: fd.read(write_loom(a, f / "a.loom")),
    "csv": lambda a, f: _table(a, f / "a.csv", "columns", ","),
    "tsv-gz": lambda a, f: _table(a, f / "a.tsv.gz", "rows", "\t"),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "The condition was never met."
        time.sleep(0.1)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name):
    """The path of a system program. CI installs them all, so there a missing one fails."""
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if path is None and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert path
    return path


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def listening_hosts():
    """The addresses on which this process and its children accept connections."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [c for p in processes if p.is_running() for c in p.net_connections()]
    return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}
