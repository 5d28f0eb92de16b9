"""The defaults on real cells, against scanpy, PCA, facet-core and known biology."""

from functools import cache

import anndata as ad
import numpy as np
import pytest
import reference
import scanpy as sc
from facet.papers.block_sparse import BlockSparseEstimator
from sklearn.metrics import roc_auc_score
from support import any_concerns, assert_matches_reference, cli

import facet_dask as fd

DATA_SETS = ["pbmc3k", "kang_ifnb_2800", "zheng_sorted_pbmc_3774", "tabula_muris_facs_kidney_215"]
GIVEN = {"n_comps": 20, "genes_per_comp": 100, "max_value": 10}


@pytest.fixture(scope="module")
def default_fit(real_data):
    return cache(lambda name: fd.tl.facet(ad.read_h5ad(real_data / f"{name}.h5ad"), copy=True))


def programme_of(adata, markers):
    """The component that has most of the markers among its first twenty genes, and how many."""
    genes = fd.get.genes(adata).query("rank <= 20")
    hits = genes["symbol"].isin(markers).groupby(genes["component"]).sum()
    return hits.idxmax(), hits.max()


def on_selected_genes(adata):
    return reference.prepared(
        reference.logged(adata.X)[:, adata.var_names.isin(adata.uns["facet"]["genes"])]
    )


def test_blood_programmes_are_recognisable(real_data, tmp_path):
    cli("run", real_data / "pbmc3k.h5ad", "-o", tmp_path / "out.h5ad")
    adata = ad.read_h5ad(tmp_path / "out.h5ad")
    markers = [
        ["CD79A", "CD79B", "MS4A1"],
        ["GNLY", "NKG7", "GZMB"],
        ["CD14", "LYZ", "S100A8"],
        ["PPBP", "PF4", "GNG11"],
        ["FCER1A", "CLEC10A", "HLA-DPA1"],
    ]
    components, hits = zip(*(programme_of(adata, genes) for genes in markers), strict=True)
    assert hits == (3,) * 5
    assert len(set(components)) == 5


def test_interferon_is_a_response_and_nk_an_identity(default_fit):
    adata = default_fit("kang_ifnb_2800")
    interferon, _ = programme_of(adata, ["ISG15", "IFIT1", "IFIT3", "MX1"])
    killer, _ = programme_of(adata, ["GNLY", "NKG7", "GZMB"])
    auroc = roc_auc_score(adata.obs["sample"] == "STIM", fd.get.scores(adata).iloc[:, interferon])
    assert auroc >= 0.95
    table = fd.get.programmes(adata, ["cell_type", "sample"])
    assert table.loc[interferon, ["explained_by", "top_group"]].tolist() == ["sample", "STIM"]
    assert table.loc[interferon, "auroc"] == pytest.approx(auroc)
    assert table.loc[killer, ["explained_by", "top_group"]].tolist() == ["cell_type", "NK"]


def test_a_covariate_erases_the_response_and_cell_types_isolate_it(real_data):
    adata = ad.read_h5ad(real_data / "kang_ifnb_2800.h5ad")
    fd.tl.facet(adata, covariates="sample")
    assert_matches_reference(adata, reference.logged(adata.X), obs=adata.obs[["sample"]])
    assert fd.get.programmes(adata, "sample")["r2_sample"].max() < 1e-6
    fd.tl.facet(adata, covariates="cell_type")
    leading = adata.obsm["X_facet"][:, :3].T
    assert (
        max(np.corrcoef(score, adata.obs["sample"] == "STIM")[0, 1] ** 2 for score in leading) > 0.6
    )


@pytest.mark.parametrize("name", DATA_SETS)
def test_twenty_programmes_keep_the_variance_of_pca(name, real_data):
    adata = fd.tl.facet(ad.read_h5ad(real_data / f"{name}.h5ad"), **GIVEN, copy=True)
    matrix, loadings = assert_matches_reference(adata, reference.logged(adata.X), max_value=10)
    assert adata.uns["facet"]["converged"]
    assert 0.96 <= adata.uns["facet"]["variance"].sum() / reference.pca_variance(matrix, 20) <= 1
    assert (1 / (loadings**4).sum(axis=0)).min() >= 5


@pytest.fixture(scope="module")
def by_scanpy(real_data):
    adata = ad.read_h5ad(real_data / "pbmc3k.h5ad")
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    adata.X = adata.X.toarray().astype(np.float64)
    sc.pp.scale(adata, max_value=10)
    adata.X -= adata.X.mean(axis=0)
    return adata


def test_preprocessing_equals_scanpy(real_data, by_scanpy):
    adata = fd.read(real_data / "pbmc3k.h5ad")
    fd.tl.facet(adata, 10, selection="dispersion", n_top_genes=2000, max_value=10, gamma=0)
    assert list(adata.uns["facet"]["genes"]) == list(by_scanpy.var_names)
    loadings = adata.varm["facet"][adata.var_names.isin(by_scanpy.var_names)]
    scores = by_scanpy.X @ loadings
    assert np.abs(adata.obsm["X_facet"] - scores).max() < 1e-4 * np.ptp(scores)
    _, axes, _, variance = sc.pp.pca(by_scanpy.X, 10, return_info=True, dtype="float64")
    np.testing.assert_allclose(axes.T @ (axes @ loadings), loadings, atol=1e-4)
    assert adata.uns["facet"]["variance"].sum() == pytest.approx(variance.sum(), rel=1e-5)


@pytest.mark.parametrize("gamma", [0.05, 0.1])
def test_the_objective_is_as_good_as_facet_core(real_data, by_scanpy, gamma):
    adata = fd.read(real_data / "pbmc3k.h5ad")
    with any_concerns():
        fd.tl.facet(adata, 10, selection="dispersion", n_top_genes=2000, max_value=10, gamma=gamma)
    a = by_scanpy.X / np.sqrt(by_scanpy.n_obs - 1)
    peer = BlockSparseEstimator(
        objective="squared", gamma=gamma, solver="polar", refit="none", random_state=0
    )
    theirs = reference.objective(a, peer.fit(a, m=10).raw.factors, "sq", gamma)
    assert adata.uns["facet"]["objective"] >= 0.995 * theirs


@pytest.mark.parametrize("name", DATA_SETS)
def test_gram_and_stream_agree_from_one_start(name, default_fit):
    matrix = on_selected_genes(default_fit(name))
    options = {"model": "nonneg", "init": np.linalg.svd(matrix, full_matrices=False)[2][:10]}
    with any_concerns():
        gram, stream = (fd.Facet(10, route=r, **options).fit(matrix) for r in ("gram", "stream"))
    assert stream.objective_ == pytest.approx(gram.objective_, rel=1e-10)
    np.testing.assert_array_equal(stream.components_ != 0, gram.components_ != 0)


@pytest.mark.parametrize("name", DATA_SETS)
def test_the_working_set_is_stationary_over_all_genes(name, real_data):
    adata = ad.read_h5ad(real_data / f"{name}.h5ad")
    with any_concerns():
        streamed = fd.tl.facet(adata, n_top_genes=None, route="stream", **GIVEN, copy=True).uns[
            "facet"
        ]
        fd.tl.facet(adata, n_top_genes=None, **GIVEN)
    assert adata.uns["facet"]["route"] == "working_set"
    assert adata.uns["facet"]["objective"] >= 0.99 * streamed["objective"]
    loadings = adata.varm["facet"][adata.var_names.isin(adata.uns["facet"]["genes"])]
    theirs, _ = reference.fixed_point(matrix := on_selected_genes(adata), loadings, 100)
    # Two genes that only one cell has are the same once scaled, so either may take the last place.
    np.testing.assert_allclose(np.sort(theirs, axis=0), np.sort(loadings, axis=0), atol=1e-4)
    np.testing.assert_allclose(matrix @ theirs, matrix @ loadings, atol=1e-3)


def test_a_model_of_one_donor_scores_sorted_cells_of_another(default_fit, real_data):
    model, cells = default_fit("pbmc3k"), fd.read(real_data / "zheng_sorted_pbmc_3774.h5ad")
    fd.tl.project(cells, model)
    best = fd.get.programmes(cells, "cell_type")["top_group"]
    assert "B" in best[programme_of(model, ["CD79A", "CD79B", "MS4A1"])[0]]
    assert "CD14" in best[programme_of(model, ["CD14", "LYZ", "S100A8"])[0]]


def test_programmes_of_a_few_cells_are_flagged(default_fit):
    table = fd.get.programmes(default_fit("tabula_muris_facs_kidney_215"))
    assert table["few_cells"].any()
    assert not table["few_cells"][0]
    assert table["flags"].str.contains("few cells").equals(table["few_cells"])


def test_housekeeping_programmes_are_flagged_and_sound_ones_are_not(default_fit):
    adata = default_fit("pbmc3k").copy()
    fd.tl.stability(adata)
    flags = fd.get.programmes(adata)["flags"]
    assert flags[programme_of(adata, ["MT-CO2", "MT-ATP6", "MT-CYB"])[0]] == "mitochondrial"
    assert flags[programme_of(adata, ["RPS12", "RPL5", "RPS10"])[0]] == "ribosomal"
    for markers in (["IFIT1", "ISG15", "MX1"], ["FCER1A", "CLEC10A"], ["CD79A", "MS4A1"]):
        assert flags[programme_of(adata, markers)[0]] == ""


def test_scores_are_specific_and_keep_rare_types(default_fit):
    adata = default_fit("kang_ifnb_2800")
    scores, table = fd.get.scores(adata), fd.get.programmes(adata)
    red = scores.iloc[:, programme_of(adata, ["HBA1", "HBA2", "HBB"])[0]]
    assert set(adata.obs["cell_type"][red.nlargest(8).index]) == {"Eryth"}
    assert table["neighbour_correlation"].abs().median() < 0.35


def test_half_the_depth_leaves_the_activity(default_fit):
    adata = default_fit("pbmc3k")
    shallow = ad.AnnData(adata.X.copy(), var=adata.var)
    shallow.X.data[:] = np.random.default_rng(0).binomial(adata.X.data.astype(int), 0.5)
    fd.tl.project(shallow, adata)
    before = fd.get.scores(adata)
    within = (
        before - before.groupby(adata.obs["cell_type"], observed=True).transform("mean")
    ).std()
    assert ((fd.get.scores(shallow).mean() - before.mean()).abs() / within).max() < 0.08


def test_a_single_count_in_a_rare_cell_makes_no_member(default_fit):
    adata = default_fit("pbmc3k").copy()
    fd.tl.members(adata)
    members, n_cells = fd.get.members(adata), adata.to_df().gt(0).sum()
    platelet = members[members["component"] == programme_of(adata, ["PPBP", "PF4"])[0]]
    assert {"PPBP", "PF4", "ITGA2B", "GP9", "TUBB1"} <= set(platelet["symbol"])
    assert n_cells[members["gene"]].min() > 1


def test_every_public_test_file_fits_or_says_what_to_choose(real_data, tmp_path):
    needs = {
        "v2_multiple_genomes.h5": "another_genome, hg19_chr21.*--genome",
        "anndata_v0.11.4": "no X",
    }
    paths = sorted(real_data.glob("formats/*/*"))
    assert len(paths) > 30
    for path in paths:
        need = next((text for name, text in needs.items() if path.name.startswith(name)), None)
        said = cli("run", path, "-n", 2, "-o", tmp_path / "out.h5ad", ok=need is None)
        if need:
            assert all(part in said for part in need.split(".*"))
        else:
            assert np.isfinite(ad.read_h5ad(tmp_path / "out.h5ad").obsm["X_facet"]).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "read", "options"),
    [
        ("10x_h5/v3_filtered_feature_bc_matrix.h5", "read_10x_h5", {}),
        ("10x_h5/v2_multiple_genomes.h5", "read_10x_h5", {"genome": "hg19_chr21"}),
        ("10x_mtx/v2_seurat", "read_10x_mtx", {}),
        ("10x_mtx/v3_seurat_multimodal", "read_10x_mtx", {}),
        ("h5ad/anndata_v0.5.0.h5ad", "read_h5ad", {}),
        ("h5ad/mini_mat.anndata-v0.6.22.h5ad", "read_h5ad", {}),
    ],
)
def test_readers_agree_with_scanpy(real_data, name, read, options):
    path = real_data / "formats" / name
    ours, theirs = fd.read(path, **options), getattr(sc, read)(path, **options)
    theirs.var_names_make_unique()
    assert (list(ours.obs_names), list(ours.var_names)) == (
        list(theirs.obs_names),
        list(theirs.var_names),
    )
    np.testing.assert_array_equal(reference.dense(ours.to_memory().X), reference.dense(theirs.X))
