"""The other side of each benchmark. Libraries are imported where used, to keep peaks fair."""

from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from tempfile import TemporaryDirectory

import anndata as ad
import h5py
import numpy as np
import zarr
from measure import timed
from ours import as_dask

import facet_dask as fd

# Faster for scanpy than anndata's default of 1,000.
CHUNK_CELLS = 10_000


def load(path):
    import scanpy as sc

    readers = {"h5": sc.read_10x_h5, "h5ad": ad.read_h5ad, "zarr": ad.read_zarr}
    return readers[path.rpartition(".")[2]](path)


def open_lazily(path):
    root = zarr.open(path, mode="r") if path.endswith(".zarr") else h5py.File(path)
    matrix = ad.experimental.read_elem_lazy(root["X"], chunks=(CHUNK_CELLS, -1))
    return ad.AnnData(matrix, ad.io.read_elem(root["obs"]), ad.io.read_elem(root["var"]))


def _log_normalise(adata):
    import scanpy as sc

    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)


def _select(adata):
    import scanpy as sc

    _log_normalise(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2_000)


def principal_components(adata, n_comps=20, *, scale=False, solver="covariance_eigh"):
    """From counts to scores in memory."""
    import scanpy as sc

    _select(adata)
    if scale:
        adata = adata[:, adata.var["highly_variable"]].copy()
        sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=n_comps, svd_solver=solver)
    adata.obsm["X_pca"] = np.asarray(adata.obsm["X_pca"])


def scanpy_lazy(path, n_comps=20):
    import scanpy  # noqa: F401

    with timed():
        principal_components(open_lazily(path), n_comps)


def scanpy_loaded(path, held=None, **options):
    """Load the file whole; or, if `held`, start from data in "memory" or "dask"."""
    import scanpy  # noqa: F401

    adata = held and ad.read_h5ad(path)
    adata = as_dask(adata) if held == "dask" else adata
    with timed():
        principal_components(adata if held else load(path), **options)


def with_crest(path, n_comps=20):
    import crest

    with timed():
        data = crest.read_h5ad(path)
        crest.pp.normalize_total(data, target_sum=1e4)
        crest.pp.log1p(data)
        crest.pp.highly_variable_genes(data, n_top_genes=2_000)
        crest.pp.scale(data, max_value=10)
        crest.tl.pca(data, n_comps=n_comps)


def with_brisc(path, n_comps=20):
    from brisc import SingleCell

    with timed():
        data = SingleCell(path).skip_qc().hvg(num_genes=2_000)
        data.normalize(method="logCP10k", inplace=True).pca(num_PCs=n_comps)


def all_genes(adata):
    import scanpy as sc

    _log_normalise(adata)
    sc.pp.pca(adata, n_comps=20, svd_solver="arpack")


def on_halves(adata, count):
    """Select genes and fit in random halves of the cells."""
    import scanpy as sc

    _log_normalise(adata)
    rng = np.random.default_rng(0)
    for _ in range(count):
        half = adata[rng.random(adata.n_obs) < 0.5].copy()
        sc.pp.highly_variable_genes(half, n_top_genes=2_000)
        sc.pp.pca(half, n_comps=20, svd_solver="covariance_eigh")


def project(adata, fitted):
    """Uncentred scores on known components, which is less than `ingest` does."""
    _log_normalise(adata)
    loadings, matrix = fitted.varm["PCs"], adata.X
    if hasattr(matrix, "map_blocks"):
        chunks, meta = (matrix.chunks[0], loadings.shape[1]), loadings[:0]
        return matrix.map_blocks(lambda block: block @ loadings, chunks=chunks, meta=meta).compute()
    return matrix @ loadings


def fit_and_save(path):
    principal_components(adata := open_lazily(path))
    adata.X = None
    adata.write_h5ad(f"{path}.result.h5ad")


def plots(fitted, folder):
    """The variances, and the top genes of each component."""
    import scanpy as sc
    from matplotlib import pyplot

    for draw in (sc.pl.pca_variance_ratio, partial(sc.pl.pca_loadings, components=range(1, 21))):
        draw(fitted, show=False)
        pyplot.savefig(f"{folder}/plot.png")
        pyplot.close("all")


def logged_matrices(path):
    """Sparse logged counts of all genes, and of scanpy's 2,000."""
    _select(adata := load(path))
    return adata.X, adata.X[:, adata.var["highly_variable"].to_numpy()]


def _scaled(path):
    """The dense matrix of 2,000 genes that both papers start from."""
    import scanpy as sc

    _select(adata := fd.read(path).to_memory())
    matrix = sc.pp.scale(
        adata.X[:, adata.var["highly_variable"].to_numpy()].toarray().astype(float), max_value=10
    )
    return matrix - matrix.mean(axis=0)


def _explained(matrix, components):
    basis = np.linalg.qr(matrix @ components.T)[0]
    return ((basis.T @ matrix) ** 2).sum() / (matrix**2).sum()


def against_sparse_pca(path):
    from sklearn.decomposition import SparsePCA

    matrix = _scaled(path)
    with timed() as record:
        theirs = SparsePCA(10, alpha=5, random_state=0).fit(matrix).components_
    record.quality = _explained(matrix, theirs)
    sizes = np.maximum(np.count_nonzero(theirs, axis=1), 1)
    fd.Facet(10).fit(matrix)
    with timed() as record:
        ours = fd.Facet(10, n_nonzero=np.sort(sizes)[::-1]).fit(matrix).components_
    record.quality, record.n_nonzero = _explained(matrix, ours), int(sizes.sum())


def against_facet_core(path, gamma, solvers):
    """Its solvers in turn, and then ours."""
    from facet.papers.block_sparse import BlockSparseEstimator

    matrix = _scaled(path)
    fd.Facet(10, gamma=gamma).fit(matrix[:500])
    a = matrix / np.sqrt(len(matrix) - 1)
    for solver in solvers:
        peer = BlockSparseEstimator(
            objective="squared", gamma=gamma, solver=solver, refit="none", random_state=0
        )
        with timed() as record:
            frame = peer.fit(a, m=10).raw.factors
        record.quality = (np.maximum(np.abs(a.T @ frame) - gamma, 0) ** 2).sum()
    with timed() as record:
        record.quality = fd.Facet(10, gamma=gamma).fit(matrix).objective_


def cnmf_scan(path, counts):
    from cnmf import cNMF

    with (
        TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
        timed(),
    ):
        scan = cNMF(output_dir=folder, name="scan")
        scan.prepare(path, components=counts, n_iter=20, seed=0, num_highvar_genes=1_000)
        scan.factorize()
        scan.combine()
        scan.k_selection_plot(close_fig=True)
