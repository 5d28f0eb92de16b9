"""What the data choose, and the two kinds of scores."""

import anndata as ad
import dask
import numpy as np
import pandas as pd
import pytest
import reference
from sklearn.metrics import roc_auc_score
from support import CONTAINERS, any_concerns, assert_same_fit, at_stage, fitted, with_matrix

import facet_dask as fd
from facet_dask._core.choosing import count_candidates
from facet_dask._core.covariance import DenseCovariance
from facet_dask._core.offsets import batch_offsets

PLANTED = fd.Simulation(2500, 4000, 5, (15, 120), n_activities=2, depth_spread=0.5, seed=3)


@pytest.fixture(scope="module")
def planted():
    return fd.tl.facet(PLANTED.to_anndata(), copy=True)


def closest_programmes(adata):
    """The name of the planted programme that each component's activity follows."""
    scores = fd.get.scores(adata)
    return [PLANTED.activity.corrwith(scores[name]).idxmax() for name in scores]


def is_planted(adata, table):
    names = np.take(closest_programmes(adata), table["component"])
    return np.array(
        [PLANTED.membership.at[pair] for pair in zip(table["gene"], names, strict=True)]
    )


def test_the_data_choose_the_number_and_the_sizes(planted):
    assert sorted(closest_programmes(planted)) == sorted(PLANTED.names)
    assert is_planted(planted, fd.get.genes(planted)).mean() > 0.95
    table = fd.get.programmes(planted)
    sizes = PLANTED.membership.sum()[closest_programmes(planted)].to_numpy()
    assert (table["n_genes"] / sizes).between(0.5, 1.2).all()  # Weak genes are not selected.
    assert set(table["flags"]) == {""}
    assert (np.diff(table["variance"]) <= 0).all()


def test_members_are_found_among_all_genes(planted):
    adata = fd.tl.facet(planted, n_top_genes=150, copy=True)
    fd.tl.members(adata)
    members = fd.get.members(adata)
    assert list(members) == ["component", "rank", "gene", "symbol", "effect", "statistic", "fdr"]
    right = is_planted(adata, members)
    assert right.mean() > 0.95
    assert right.sum() > 0.9 * PLANTED.membership[closest_programmes(adata)].sum().sum() > 150


def test_a_member_is_tested_without_its_own_share_of_the_activity(counts, many_blocks):
    counts.obs["batch"] = np.resize(list("abc"), 400)
    chosen = np.arange(400) >= 30
    fd.tl.members(fitted(counts, batch_key="batch", mask_obs=chosen, genes_per_comp=6))
    logged, loadings = reference.logged(counts.X)[chosen], counts.varm["facet"]
    standard, depth = reference.prepared(np.expm1(logged)), np.log((logged > 0).sum(axis=1))
    others = np.column_stack([pd.get_dummies(counts.obs["batch"][chosen]), depth, depth**2])
    members = fd.get.members(counts)
    assert 0 < loadings[counts.var_names.get_indexer(members["gene"])].any(axis=1).mean() < 1
    for member in members.itertuples():
        gene = counts.var_names.get_loc(member.gene)
        rest = np.delete(standard, gene, 1) @ np.delete(np.linalg.pinv(loadings).T, gene, 0)
        terms = np.column_stack([rest, others]).astype(float)
        slopes, residual = np.linalg.lstsq(terms, logged[:, gene], rcond=None)[:2]
        errors = np.sqrt(np.linalg.inv(terms.T @ terms).diagonal() * residual / (370 - 9))
        assert member.statistic == pytest.approx((slopes / errors)[member.component], rel=5e-3)


def test_members_need_a_pass_and_unscaled_values(counts):
    with pytest.raises(fd.FacetError, match=r"fd\.tl\.members"):
        fd.get.members(fitted(counts))
    counts.X = at_stage(counts, "scaled").X
    with pytest.raises(fd.FacetError, match="scaled since"):
        fd.tl.members(counts)


@pytest.mark.parametrize(("n_cells", "depth"), [(1000, 400), (1000, 3000), (6000, 1000)])
def test_noise_has_no_programme_unless_a_number_is_given(n_cells, depth):
    noise = fd.Simulation(n_cells, 5000, 0, depth=depth, depth_spread=0.6).to_anndata()
    with pytest.raises(fd.FacetError, match=r"No programme stands above noise.*n_comps"):
        fd.tl.facet(noise)
    assert not noise.obsm
    fd.tl.facet(noise, 3, genes_per_comp=100)
    flags = fd.get.programmes(noise)["flags"]
    assert flags.str.contains("not above noise").tolist() == [True] * 3
    assert "do not stand above noise" in noise.uns["facet"]["warnings"]["0"]


def test_a_programme_of_depth_is_flagged():
    noise = fd.Simulation(3000, 5000, 0, depth_spread=0.9).to_anndata()
    fd.tl.facet(noise, 1, genes_per_comp=300)
    assert "follows depth" in fd.get.programmes(noise)["flags"][0]


def test_given_numbers_are_obeyed_and_lists_imply_the_number(planted):
    surplus = fd.tl.facet(planted, 10, copy=True)
    assert fd.get.programmes(surplus)["flags"].str.contains("not above noise").sum() == 3
    sized = fd.tl.facet(planted, genes_per_comp=15, copy=True)
    assert np.count_nonzero(sized.varm["facet"], axis=0).tolist() == [15] * 7
    with any_concerns():
        listed = fd.tl.facet(planted, genes_per_comp=[9, 8], copy=True)
    assert sorted(np.count_nonzero(listed.varm["facet"], axis=0)) == [8, 9]


@pytest.mark.parametrize(
    "options", [{"route": "stream"}, {"n_top_genes": None, "route": "working_set"}, {"model": "ht"}]
)
def test_every_route_and_model_finds_the_number(planted, options):
    assert abs(fd.tl.facet(planted, **options, copy=True).varm["facet"].shape[1] - 7) <= 1


@pytest.mark.parametrize("name", ["csc_matrix", "dense", "dask-by-both", "h5ad", "zarr-sharded"])
def test_the_choice_is_the_same_in_any_container_and_on_any_threads(
    name, counts, tmp_path, block_values
):
    expected = fd.tl.facet(counts, copy=True)
    block_values(3_000)
    with dask.config.set(num_workers=3):
        found = fd.tl.facet(CONTAINERS[name](counts, tmp_path), copy=True)
    assert_same_fit(found, expected)
    np.testing.assert_allclose(*(a.obsm["facet_activity"] for a in (found, expected)), atol=2e-3)


def test_the_stored_parameters_repeat_a_choice(planted):
    params = planted.uns["facet"]["params"]
    assert {"n_comps", "genes_per_comp"}.isdisjoint(params)
    assert_same_fit(fd.tl.facet(planted, **params, copy=True), planted, 0)
    projected = fd.tl.project(with_matrix(planted, planted.X), planted, copy=True)
    for key in ("X_facet", "facet_activity"):
        np.testing.assert_allclose(projected.obsm[key], planted.obsm[key], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eigenvalues_are_counted_without_being_found(dtype):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 200)) + rng.normal(size=(300, 12)) @ rng.normal(
        0, 0.3, (12, 200)
    )
    above = np.linalg.eigvalsh(np.corrcoef(values.T)) > (1 + np.sqrt(200 / 300)) ** 2
    covariance = DenseCovariance(np.cov((values * rng.uniform(1, 9, 200)).T).astype(dtype))
    assert count_candidates(covariance, 300) == above.sum() + 3 > 10


@pytest.mark.parametrize("stage", ["counts", "logged", "scaled"])
def test_the_activity_is_least_squares_on_the_linear_scale(counts, stage, many_blocks):
    adata, chosen = at_stage(counts, stage), np.arange(400) % 5 > 0
    adata.obs["age"] = np.linspace(0, 1, 400) ** 2
    fitted(adata, covariates="age", mask_obs=chosen, n_top_genes=None, genes_per_comp=30)
    linear = adata.X if stage == "scaled" else np.expm1(reference.logged(counts.X))
    expected = reference.activity(
        linear, adata.varm["facet"], fitted=chosen, obs=adata.obs[["age"]]
    )
    np.testing.assert_allclose(adata.obsm["facet_activity"], expected, atol=1e-4)


def test_batches_leave_the_embedding_and_stay_in_the_activity():
    adata = fd.Simulation(1500, 2000, 4, n_donors=2, batch_effect=0.8).to_anndata()
    adata.obs["age"] = np.linspace(0, 1, 1500)
    is_first, of_one_type = adata.obs["donor"] == "donor0", adata.obs["cell_type"] == "type0"

    def separation(scores):
        aurocs = [roc_auc_score(is_first[of_one_type], s) for s in scores[of_one_type].T]
        return np.abs(np.subtract(aurocs, 0.5)).max()

    fd.tl.facet(adata, batch_key="donor")
    uncorrected = reference.activity(np.expm1(reference.logged(adata.X)), adata.varm["facet"])
    np.testing.assert_allclose(adata.obsm["facet_activity"], uncorrected, atol=1e-4)
    plain = reference.prepared(reference.logged(adata.X), max_value=30)
    plain = np.nan_to_num(plain) @ adata.varm["facet"]
    assert separation(adata.obsm["X_facet"]) < separation(plain)
    fd.tl.facet(adata, batch_key="donor", covariates="age")
    projected = fd.tl.project(with_matrix(adata, adata.X), adata, copy=True)
    for key in ("X_facet", "facet_activity"):
        assert np.abs((adata.obs["age"] - 0.5) @ adata.obsm[key]).max() < 0.01
        np.testing.assert_allclose(projected.obsm[key], adata.obsm[key], atol=1e-4)


@pytest.mark.parametrize("n_cells", [2_000, 30_000])
def test_offsets_are_not_confused_by_composition(n_cells):
    rng = np.random.default_rng(0)
    batches = rng.integers(3, size=n_cells)
    types = (rng.random(n_cells) < np.take([0.05, 0.5, 0.9], batches)) * rng.integers(1, 4, n_cells)
    true = rng.normal(size=(3, 4)) * [[0], [0], [1.5]]
    points = 12 * np.eye(4)[types] + true[batches] + rng.normal(size=(n_cells, 4))
    offsets = batch_offsets(points.astype(np.float32), batches, 3)
    np.testing.assert_allclose(offsets - offsets[0], true, atol=0.3)


def test_scanpys_selection_counts_only_if_it_is_asked_for_or_the_values_are_scaled():
    adata = fd.Simulation(500, 3000, 4).to_anndata()
    ours = fd.tl.facet(adata, copy=True).uns["facet"]["genes"]
    adata.var["highly_variable"] = marked = (adata.X.getnnz(axis=0) > 20) & (
        np.arange(3000) % 4 > 0
    )
    assert marked.sum() > 1000
    assert list(fd.tl.facet(adata, copy=True).uns["facet"]["genes"]) == list(ours)
    scaled = ad.AnnData(np.nan_to_num(at_stage(adata, "scaled").X), var=adata.var.astype(str))
    for found in (
        fd.tl.facet(adata, mask_var="highly_variable", copy=True),
        fd.tl.facet(scaled, copy=True),
    ):
        assert list(found.uns["facet"]["genes"]) == list(adata.var_names[marked])


def test_a_covariate_of_a_few_whole_numbers_must_say_what_it_is(counts):
    counts.obs["cluster"] = np.arange(400) % 5
    counts.obs["label"], counts.obs["dose"] = (
        counts.obs["cluster"].astype(str),
        counts.obs["cluster"] / 7,
    )
    with pytest.raises(fd.FacetError, match="'cluster:labels' or 'cluster:numbers'"):
        fitted(counts, covariates="cluster")
    for said, plain in (("cluster:labels", "label"), ("cluster:numbers", "dose")):
        assert_same_fit(fitted(counts, covariates=said), fitted(counts.copy(), covariates=plain))
        fd.tl.stability(counts, n_refits=2)
