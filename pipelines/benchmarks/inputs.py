"""The benchmarks' inputs. Simulated ones are written on first use, and then kept."""

import os
from pathlib import Path

import anndata as ad
import h5py
import numpy as np

import facet_dask as fd

FOLDER = Path(os.environ.get("FACET_DASK_BENCHMARK_FOLDER", "output/benchmarks")).resolve()
REAL = ["pbmc3k", "kang_ifnb_2800", "zheng_sorted_pbmc_3774", "tabula_muris_facs_kidney_215"]
SIMULATIONS = {
    "tiny": fd.Simulation(3_000, 4_000),
    "68k": fd.Simulation(68_551, depth=1_370, seed=1),
    "90k": fd.Simulation(90_000, 15_000, 18, 45, depth=2_200, seed=21),
    "200k": fd.Simulation(200_000, depth=1_370, seed=2),
    "200k-narrow": fd.Simulation(200_000, 5_000, depth=1_900, seed=3),
    "500k": fd.Simulation(500_000, depth=1_370, seed=4),
    "1.3M": fd.Simulation(1_300_000, depth=1_370, seed=5),
    "5M": fd.Simulation(5_000_000, depth=1_370, seed=4),
    "facs": fd.Simulation(53_760, 23_433, 20, depth=10_500, reads_per_molecule=150, seed=6),
    "deep": fd.Simulation(120_000, 36_601, 25, 40, depth=5_000, seed=7),
    "shallow": fd.Simulation(300_000, 30_000, 9, 80, depth=700, seed=22),
    "fifty": fd.Simulation(150_000, 20_000, 50, 40, depth=2_500, seed=23),
    "atac": fd.Simulation(50_000, 500_000, 20, 300, depth=12_500, seed=8),
}


def real(name):
    return str(Path(os.environ["FACET_DASK_DATA"]).resolve() / f"{name}.h5ad")


def simulated(name, layout="zarr"):
    """The path of a simulation in one of `LAYOUTS`."""
    suffix, write = LAYOUTS[layout]
    path = FOLDER / f"{name}-{layout}.{suffix}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft.{suffix}")
        if layout == "converted":
            SIMULATIONS[name].write(draft)
        else:
            with ad.settings.override(allow_write_nullable_strings=True):
                is_first = layout == "zarr"
                write(
                    SIMULATIONS[name].to_anndata() if is_first else ad.read_zarr(simulated(name)),
                    draft,
                )
        draft.rename(path)
    if name != "5M":  # Both sides then find it in the file cache, whichever runs first.
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            with file.open("rb") as stream:
                while stream.read(2**24):
                    pass
    return str(path)


def _as(matrix, adata):
    return ad.AnnData(matrix, obs=adata.obs, var=adata.var)


def _write_h5ad(adata, path, **options):
    """With names as plain strings, as published files have them. CREST reads no others."""
    adata.obs_names, adata.var_names = (a.index.astype(object) for a in (adata.obs, adata.var))
    adata.write_h5ad(path, **options)


def _write_10x(adata, path):
    packed = {"compression": "gzip", "compression_opts": 4, "shuffle": True, "chunks": (80_000,)}
    names = adata.var_names.to_numpy().astype("S")
    with h5py.File(path, "w") as file:
        file.create_dataset("matrix/data", data=adata.X.data.astype(np.int32), **packed)
        file.create_dataset("matrix/indices", data=adata.X.indices.astype(np.int64), **packed)
        file["matrix/indptr"], file["matrix/shape"] = adata.X.indptr, adata.shape[::-1]
        file["matrix/barcodes"] = adata.obs_names.to_numpy().astype("S")
        file["matrix/features/id"], file["matrix/features/name"] = names, names
        file["matrix/features/feature_type"] = np.full(len(names), b"Gene Expression")
        file["matrix/features/genome"] = np.full(len(names), b"GRCh38")


LAYOUTS = {
    "zarr": ("zarr", lambda adata, path: adata.write_zarr(path)),
    "converted": ("zarr", None),
    "h5ad": ("h5ad", _write_h5ad),
    "gzip": ("h5ad", lambda adata, path: _write_h5ad(adata, path, compression="gzip")),
    "csc": ("h5ad", lambda adata, path: _as(adata.X.tocsc(), adata).write_h5ad(path)),
    "dense": ("h5ad", lambda adata, path: _as(adata.X.toarray(), adata).write_h5ad(path)),
    "10x": ("h5", _write_10x),
}
