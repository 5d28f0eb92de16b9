"""facet-dask's side of each benchmark."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from itertools import pairwise
from tempfile import TemporaryDirectory

import anndata as ad
import dask.array as da
import numpy as np
from dask.system import CPU_COUNT
from inputs import FOLDER
from measure import local_workers, timed

import facet_dask as fd
from facet_dask._core import subsets
from facet_dask._sources.dispatch import as_source
from facet_dask.cli import main

GIVEN = {"n_comps": 20, "genes_per_comp": 100}
SAME_GENES = {"selection": "dispersion", "n_top_genes": 2_000}


def as_dask(adata):
    adata.X = da.from_array(adata.X, chunks=(10_000, -1), asarray=False, name=False)
    return adata


def fit(path, held=None, **options):
    """From opening the file to scores in memory; or, if `held`, from data in "memory" or "dask"."""
    adata = held and ad.read_h5ad(path)
    adata = as_dask(adata) if held == "dask" else adata
    with timed() as record:
        adata = adata if held else fd.read(path)
        fd.tl.facet(adata, **options)
    result = adata.uns["facet"]
    record.n_passes, record.objective = result["n_passes"], result["objective"]
    record.n_comps = len(result["names"])
    record.n_values = as_source(adata.X).n_values
    record.support = np.flatnonzero(adata.varm["facet"])


def decode(path):
    """The floor: decode every chunk of the matrix once, on all cores, and keep nothing."""
    source = as_source(fd.read(path).X)

    def read_share(share):
        with source._readers() as reader:
            for array in (reader(name, lambda *_: False) for name in ("data", "indices")):
                for start, stop in pairwise(share):
                    array.read(start, stop)

    edges = np.linspace(0, source.n_values, CPU_COUNT + 1, dtype=int)
    with timed(), ThreadPoolExecutor(CPU_COUNT) as pool:
        list(pool.map(read_share, [[*range(a, b, 2**20), b] for a, b in pairwise(edges)]))


def ascent(path, **options):
    """The streamed ascent loop alone."""
    loop, adata = subsets.ascend, fd.read(path)

    def timed_loop(*arguments, **settings):
        with timed():
            return loop(*arguments, **settings)

    subsets.ascend = timed_loop
    fd.tl.facet(adata, route="stream", n_top_genes=None, **options)
    subsets.ascend = loop


def batch(path, count):
    """Copies of one file: each by `run`, and then all by `batch` on two running workers."""
    with TemporaryDirectory(dir=FOLDER) as folder:
        files = copies(path, count, folder)
        with timed():
            for file in files:
                command("run", file, "-o", f"{file}.result.h5ad")
        with local_workers(2) as client:
            on_workers = "--scheduler", client.scheduler.address
            command("batch", *files[:2], "-o", f"{folder}/warm-up", *on_workers)
            with timed():
                command("batch", *files, "-o", f"{folder}/results", *on_workers)


def copies(path, count, folder):
    copy = shutil.copytree if path.endswith(".zarr") else shutil.copy
    return [copy(path, f"{folder}/{n}.{path.rpartition('.')[2]}") for n in range(count)]


def command(*arguments):
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        main(list(arguments), standalone_mode=False)


def choose_and_trust(path, counts):
    with timed():
        table = fd.tl.tune(adata := fd.read(path), counts)
        fd.tl.facet(adata, table.query("recommended")["n_comps"].item())
        fd.tl.stability(adata)


def pass_overhead(path, client):
    """The seconds of one pass over next to nothing."""
    adata = fd.read(path)
    with timed() as record:
        started = time.perf_counter()
        fd.tl.facet(adata, 2, genes_per_comp=100, n_top_genes=100, route="stream", client=client)
        record.per_pass = (time.perf_counter() - started) / adata.uns["facet"]["n_passes"]
