"""The methods that ours is compared with. Each runs on one thread, and its result is kept."""

import hashlib
import os
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import anndata as ad
import numpy as np
import scanpy as sc
from cnmf import cNMF
from scipy import sparse
from sklearn.decomposition import NMF
from threadpoolctl import threadpool_limits

CACHE = Path(os.environ.get("FACET_DASK_QUALITY_CACHE", "output/quality")).resolve()
N_GENES = 2_000


class Factors(NamedTuple):
    """Scores (cells × components), weights of all genes (genes × components), and the cost."""

    scores: np.ndarray
    weights: np.ndarray
    seconds: float


def consensus_nmf(adata, n_comps):
    """cNMF's defaults with 20 restarts: its normalised usages, and its scores of all genes."""
    expressed = adata.X.getnnz(axis=0) > 0
    with (
        TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
        ad.settings.override(allow_write_nullable_strings=True),
    ):
        adata[:, expressed].copy().write_h5ad(path := f"{folder}/counts.h5ad")
        run = cNMF(output_dir=folder, name="run")
        run.prepare(path, [n_comps], n_iter=20, seed=0, num_highvar_genes=N_GENES)
        run.factorize()
        run.combine()
        run.consensus(n_comps, density_threshold=0.5, show_clustering=False, build_ref=False)
        usages, gene_scores, *_ = run.load_results(n_comps, density_threshold=0.5)
    return usages.to_numpy(), _of_all_genes(gene_scores.to_numpy(), expressed)


def nmf(adata, n_comps):
    """scikit-learn's NMF of the logged variable genes, each scaled to unit variance."""
    variable, chosen = _variable_genes(adata)
    sc.pp.scale(variable, zero_center=False)
    model = NMF(n_comps, init="nndsvda", max_iter=500, random_state=0)
    return model.fit_transform(variable.X), _of_all_genes(model.components_.T, chosen)


def pca(adata, n_comps):
    """scanpy's PCA of the logged variable genes, scaled and clipped at 10."""
    variable, chosen = _variable_genes(adata)
    variable.X = variable.X.toarray()
    sc.pp.scale(variable, max_value=10)
    sc.pp.pca(variable, n_comps=n_comps)
    return variable.obsm["X_pca"], _of_all_genes(variable.varm["PCs"], chosen)


RIVALS = {"cNMF": (consensus_nmf, "cnmf"), "NMF": (nmf, "scikit-learn"), "PCA": (pca, "scanpy")}


def factorise(rival, adata, n_comps):
    """One of `RIVALS` on the counts, from the cache if it has seen them at this version."""
    method, package = RIVALS[rival]
    counts = sparse.csr_matrix(adata.X, dtype=np.float32, copy=True)
    counts.sum_duplicates()
    digest = hashlib.sha256(counts.data.tobytes() + counts.indices.astype(np.int64).tobytes())
    path = CACHE / f"{rival}-{version(package)}-{digest.hexdigest()[:16]}-{n_comps}.npz"
    if not path.exists():
        with threadpool_limits(1):
            started = time.process_time()
            scores, weights = method(ad.AnnData(counts), n_comps)
            seconds = time.process_time() - started
        CACHE.mkdir(parents=True, exist_ok=True)
        np.savez(draft := path.with_suffix(".draft.npz"), scores, weights, seconds)
        draft.replace(path)
    with np.load(path) as stored:
        scores, weights, seconds = stored.values()
    return Factors(scores, weights, float(seconds))


def _variable_genes(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    detected = adata[:, adata.X.getnnz(axis=0) >= 3].copy()
    sc.pp.highly_variable_genes(detected, n_top_genes=min(N_GENES, detected.n_vars), subset=True)
    return detected, adata.var_names.isin(detected.var_names)


def _of_all_genes(weights, used):
    full = np.zeros((len(used), weights.shape[1]), np.float32)
    full[used] = weights
    return full
