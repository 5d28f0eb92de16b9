"""The process's peak against `memory_limit`, at a usual size and at ten times it along each axis.

python pipelines/benchmarks/limits.py [AXIS...]

The steps of one size run in one fresh process, one after the other as in a notebook, and nothing
is warmed up. The exit status is 1 if a peak is above its limit. A run of all axes writes the table.
"""

import sys
import time
from functools import cached_property
from functools import partial as call
from tempfile import TemporaryDirectory

import anndata as ad
import dask
import numpy as np
import ours
import zarr
from inputs import FOLDER
from measure import measure, timed
from run import write_table
from scipy import sparse

import facet_dask as fd
from facet_dask.errors import MemoryLimitError

THREADS = 2, 64
USUAL_CELLS = 10_000


def kept(name, write):
    """The path of an input, which is written on first use."""
    if not (path := FOLDER / f"limits-{name}").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with ad.settings.override(allow_write_nullable_strings=True):
            write(draft := path.with_name(f"draft-{name}"))
        draft.rename(path)
    return str(path)


def store(n_cells=USUAL_CELLS):
    return kept(f"{n_cells}.zarr", fd.Simulation(n_cells, n_donors=8).write)


def by_gene(n_cells):
    def write(path):
        adata = ad.read_zarr(store(n_cells))
        ad.AnnData(adata.X.tocsc(), adata.obs, adata.var).write_h5ad(path)

    return kept(f"{n_cells}-csc.h5ad", write)


def files(count):
    def write(folder):
        folder.mkdir()
        adata = ad.read_zarr(store())
        for number in range(count):
            adata[50 * number : 50 * number + 50].copy().write_h5ad(folder / f"{number}.h5ad")

    folder = kept(f"{count}-files", write)
    return [f"{folder}/{number}.h5ad" for number in range(count)]


def with_unused(megabytes):
    def write(path):
        adata = ad.read_zarr(store())
        adata.obsm["wide"] = np.ones((USUAL_CELLS, megabytes * 10**6 // (8 * USUAL_CELLS)), "f4")
        adata.uns["images"] = {"hires": adata.obsm["wide"]}
        adata.write_h5ad(path, compression="lzf")

    return kept(f"{megabytes}-unused.h5ad", write)


def with_droplets(count):
    def write(path):
        cells = ad.read_zarr(store())
        genes = np.random.default_rng(0).integers(cells.n_vars, size=count)
        one_each = np.ones(count, "f4"), genes, np.arange(count + 1)
        empty = sparse.csr_matrix(one_each, (count, cells.n_vars))
        ad.AnnData(sparse.vstack([cells.X, empty], "csr"), var=cells.var).write_h5ad(path)

    return kept(f"{count}-droplets.h5ad", write)


class Steps:
    """Each method is one step on some input. `options` are those of its fits."""

    def __init__(self, path, *, csc=None, levels=1, chunk=None, n_splits=10, **options):
        self.path, self.csc, self.levels, self.chunk = path, csc, levels, chunk
        self.n_splits, self.options = n_splits, options

    @cached_property
    def adata(self):
        if self.chunk:
            stored = zarr.open(self.path, mode="r")["X"]
            return ad.AnnData(ad.experimental.read_elem_lazy(stored, chunks=(self.chunk, -1))[::50])
        adata = fd.read(self.path)
        if self.levels > 1:
            adata.obs["level"] = (np.arange(adata.n_obs) % self.levels).astype(str)
        return adata

    def fit(self, limit):
        fd.tl.facet(self.adata, **self.options, memory_limit=limit)

    def members(self, limit):
        fd.tl.members(self.adata, memory_limit=limit)

    def stability(self, limit):
        fd.tl.stability(self.adata, n_refits=2 * self.n_splits, memory_limit=limit)

    def tune(self, limit):
        n_splits = -(-self.n_splits // 2)
        fd.tl.tune(self.adata, [5, 12], n_splits=n_splits, **self.options, memory_limit=limit)

    def recurrent(self, limit):
        fd.tl.recurrent(self.adata, "donor", memory_limit=limit)

    def joint_fit(self, limit):
        self._command(limit, "batch", *self.path, "--joint", output="results")

    def run(self, limit):
        self._command(limit, "run", self.path, output="result.h5ad")

    def convert(self, limit):
        with TemporaryDirectory(dir=FOLDER) as folder:
            fd.convert(self.csc, f"{folder}/copy.zarr", memory_limit=limit)

    def _command(self, limit, *arguments, output):
        with TemporaryDirectory(dir=FOLDER) as folder:
            ours.command(*arguments, "-o", f"{folder}/{output}", "--memory-limit", str(limit))


def levels(count, option, **options):
    return Steps(store(), levels=count, n_splits=1, **{option: "level"}, **options)


#: The usual size, the limit in GB, the steps, and the input for a size.
AXES = {
    "Cells": (
        USUAL_CELLS,
        1.2,
        "fit members stability tune recurrent convert",
        lambda n: Steps(store(n), csc=by_gene(n)),
    ),
    "Selected genes": (
        500,
        4,
        "fit stability tune",
        lambda n: Steps(store(), n_top_genes=n, n_splits=1),
    ),
    "Batches": (500, 4, "fit members stability", call(levels, option="batch_key")),
    "Levels and genes": (500, 4, "fit", lambda n: levels(n, "covariates", n_top_genes=n)),
    "Files": (20, 0.7, "joint_fit", lambda n: Steps(files(n))),
    "Unused MB": (100, 0.7, "run", lambda n: Steps(with_unused(n))),
    "Empty droplets": (200_000, 1.5, "fit", lambda n: Steps(with_droplets(n), min_counts=200)),
    "Chunk of a sliced array": (5_000, 0.7, "fit", lambda n: Steps(store(100_000), chunk=n)),
}


def take(steps, names, limit, threads):
    for name in names:
        with dask.config.set(num_workers=threads), timed() as record:
            started, record.refused = time.process_time(), False
            try:
                getattr(steps, name)(limit)
            except MemoryLimitError:
                record.refused = True
            record.cpu = time.process_time() - started


def measure_axis(axis):
    """Each row of the table, and whether it kept to its limit."""
    usual, limit, names, make = AXES[axis]
    for size in usual, 10 * usual:
        calls = [call(take, make(size), names.split(), int(limit * 1e9), n) for n in THREADS]
        for name, *records in zip(names.split(), *map(measure, calls), strict=True):
            row = {"Axis": axis, "Size": f"{size:,}", "Step": name.replace("_", " ")}
            row["Limit (GB)"] = limit
            for threads, record in zip(THREADS, records, strict=True):
                row[f"Peak, {threads} threads"] = (
                    f"{record.peak:.2f}" + ", refused" * record.refused
                )
            row["CPU (s)"] = f"{records[0].cpu:.1f}"
            yield row, all(record.peak <= limit for record in records)


if __name__ == "__main__":
    results = []
    for axis in sys.argv[1:] or AXES:
        for row, is_within in measure_axis(axis):
            print(*row.values(), *["ABOVE THE LIMIT"] * (not is_within), sep=" | ", flush=True)
            results.append((row, is_within))
    if not sys.argv[1:]:
        write_table("limits", [row for row, _ in results])
    sys.exit(not all(is_within for _, is_within in results))
