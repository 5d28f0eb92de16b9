"""The stored result, and the tables that are made from it."""

import tracemalloc
from functools import partial
from pathlib import Path

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import reference
import scanpy as sc
from sklearn.metrics import roc_auc_score
from support import SMALL, assert_same_fit, fitted, simulated, write_h5ad

import facet_dask as fd


def test_slots_follow_scanpy(counts):
    before = counts.X.copy()
    copy = fd.tl.facet(counts, **SMALL, key_added="mine", copy=True)
    assert not counts.uns
    assert list(copy.obsm) == ["mine", "mine_activity"]
    assert list(copy.varm) == list(copy.uns) == ["mine"]
    assert fd.tl.facet(counts, **SMALL) is None
    assert (before != counts.X).nnz == 0
    np.testing.assert_allclose(np.linalg.norm(counts.varm["facet"], axis=0), 1)
    assert (counts.varm["facet"] >= 0).all()
    assert counts.uns["facet"]["genes_per_pass"].tolist() == [
        300,
        100,
        counts.varm["facet"].any(axis=1).sum(),
    ]
    sc.pp.neighbors(counts, use_rep="X_facet")
    types = counts.obs["cell_type"].to_numpy()
    rows, columns = counts.obsp["distances"].nonzero()
    assert (types[rows] == types[columns]).mean() > 0.95


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("reader", ["anndata", "facet_dask", "read_lazy"])
def test_a_stored_result_means_the_same(counts, suffix, reader, tmp_path):
    counts.obs["batch"], counts.obs["depth"] = np.resize(["a/b", "c"], 400), np.arange(400.0)
    options = {"n_top_genes": None, "max_value": None, "batch_key": "batch", "covariates": "depth"}
    fitted(counts, **options, mask_obs=np.arange(400) > 20, genes_per_comp=[12, 11, 10, 9])
    fd.write(counts, path := tmp_path / f"result.{suffix}")
    read = {
        "anndata": getattr(ad, f"read_{suffix}"),
        "facet_dask": fd.read,
        "read_lazy": ad.experimental.read_lazy,
    }
    stored = read[reader](path)
    assert reader == "read_lazy" or stored.X is None
    pd.testing.assert_frame_equal(fd.get.genes(stored), fd.get.genes(counts))
    assert_same_fit(
        fd.tl.project(ad.AnnData(counts.X, counts.obs, counts.var), stored, copy=True), counts, 0
    )
    assert_same_fit(fd.tl.facet(counts, **stored.uns["facet"]["params"], copy=True), counts, 0)


def test_a_result_of_format_1_opens_whole():
    stored = fd.read(Path(__file__).parent / "format-1.h5ad")
    cells = ad.AnnData(stored.obsm["counts"], obs=stored.obs, var=stored.var)
    assert stored.uns["facet"]["format_version"] == 1
    assert_same_fit(fd.tl.project(cells, stored, copy=True), stored, 1e-6)
    assert fd.get.programmes(stored)["stability"].between(0, 1).all()
    assert "frequency" in fd.get.genes(stored)
    # It has no moments on the linear scale, so its activity is least squares on the logged one.
    loadings = stored.varm["facet"]
    activity = np.linalg.solve(loadings.T @ loadings, stored.obsm["X_facet"].T).T
    np.testing.assert_allclose(fd.get.scores(stored), activity, atol=1e-5)
    fd.tl.project(cells, stored)
    np.testing.assert_allclose(cells.obsm["facet_activity"], activity, atol=1e-4)


def test_a_result_of_format_1_loses_nothing_when_it_is_stored_again(tmp_path):
    stored = fd.read(Path(__file__).parent / "format-1.h5ad")
    before = ad.read_h5ad(Path(__file__).parent / "format-1.h5ad").uns["facet"]
    fd.tl.rename(stored, {})
    fd.write(stored, tmp_path / "again.h5ad")
    after = ad.read_h5ad(tmp_path / "again.h5ad").uns["facet"]
    assert (before.pop("format_version"), after["format_version"]) == (1, 2)
    model = before.pop("model")
    np.testing.assert_equal({name: after[name] for name in before}, before)
    np.testing.assert_equal({name: after["model"][name] for name in model}, model)


def test_a_newer_format_and_a_missing_result_are_named(counts):
    with pytest.raises(fd.FacetError, match=r"fd\.tl\.facet"):
        fd.get.genes(counts)
    fitted(counts).uns["facet"]["format_version"] = 3
    with pytest.raises(fd.FacetError, match="Upgrade"):
        fd.get.genes(counts)


def test_aspca_without_denoising_is_pca_and_with_it_is_sparse(counts):
    fd.tl.aspca(counts, 3, n_top_genes=100, denoise=False)
    genes = counts.var_names.isin(counts.uns["aspca"]["genes"])
    matrix = reference.prepared(reference.logged(counts.X)[:, genes])
    axes = np.linalg.svd(matrix)[2][:3]
    np.testing.assert_allclose(np.abs(axes @ counts.varm["aspca"][genes]), np.eye(3), atol=1e-4)
    fd.tl.aspca(counts, 3, n_top_genes=100)
    assert np.count_nonzero(counts.varm["aspca"]) < 150
    assert (counts.varm["aspca"][counts.var["programme"] >= 0] ** 2).sum(axis=0)[0] > 0.9
    projected = fd.tl.project(simulated(), counts, key="aspca", copy=True)
    np.testing.assert_allclose(
        projected.obsm["X_aspca"], matrix @ counts.varm["aspca"][genes], atol=1e-4
    )
    with pytest.raises(TypeError, match="gamma"):
        fd.tl.aspca(counts, gamma=0.1)


def test_path_matches_single_fits(counts, expected):
    table = fd.tl.path(counts, 4, genes_per_comp=[20, 12], n_top_genes=100)
    assert table["total_nonzero"].tolist() == [80, 48]
    assert table["objective"][1] == pytest.approx(expected.uns["facet"]["objective"], rel=1e-3)


def test_genes_are_listed_strongest_first(expected):
    table = fd.get.genes(expected)
    assert list(table.columns) == ["component", "rank", "gene", "symbol", "loading"]
    second = pd.Series(expected.varm["facet"][:, 1], expected.var_names).nlargest(12)
    assert table.query("component == 1")[["gene", "loading"]].to_numpy().tolist() == list(
        map(list, second.items())
    )


def test_names_can_be_replaced(counts):
    old = list(fd.get.scores(fitted(counts)).columns)
    fd.tl.rename(counts, {0: "B cell", old[2]: "NK"})
    assert list(fd.get.scores(counts).columns) == ["B cell", old[1], "NK", old[3]]
    assert set(fd.get.network(counts)["source"]) == {"B cell", old[1], "NK", old[3]}
    with pytest.raises(fd.FacetError, match="NK would repeat"):
        fd.tl.rename(counts, {1: "NK"})
    with pytest.raises(fd.FacetError, match="no programme 9"):
        fd.tl.rename(counts, {9: "T"})


def test_programmes_table(expected):
    table, scores = fd.get.programmes(expected), fd.get.scores(expected).astype(float)
    others = scores.corr().iloc[0, 1:]
    assert table["neighbour"][0] == others.abs().idxmax()
    assert table["neighbour_correlation"][0] == pytest.approx(others[table["neighbour"][0]])
    squares = (scores.iloc[:, 0] - scores.iloc[:, 0].mean()) ** 2
    assert table["top5_share"][0] == pytest.approx(squares.nlargest(5).sum() / squares.sum())


def test_associations(counts):
    counts.obs["depth"] = np.asarray(counts.X.sum(axis=1)).ravel()
    counts.obs.loc[counts.obs_names[:30], "cell_type"] = np.nan
    table = fd.get.associations(fitted(counts), ["cell_type", "depth"]).query("component == 1")
    scores, types = (
        counts.obsm["facet_activity"][30:, 1].astype(float),
        counts.obs["cell_type"][30:],
    )
    row = table.set_index("group").loc["type2"]
    assert row["auroc"] == pytest.approx(roc_auc_score(types == "type2", scores))
    assert row["mean_score"] == pytest.approx(scores[types == "type2"].mean())
    residual = reference.prepared(scores[:, None], scale=False, obs=types.to_frame())
    assert row["r2"] == pytest.approx(1 - residual.var() / scores.var())
    assert table["r2"].iloc[-1] == pytest.approx(
        np.corrcoef(counts.obs["depth"], counts.obsm["facet_activity"][:, 1])[0, 1] ** 2
    )


def test_correlations_cover_every_gene(counts, many_blocks):
    table, values = fd.tl.correlate(fitted(counts)), reference.logged(counts.X)
    theirs = np.corrcoef(values.T, counts.obsm["facet_activity"].T)[:300, 300:]
    np.testing.assert_allclose(table.iloc[:, 3:], theirs, atol=1e-6)
    np.testing.assert_allclose(table["detection_rate"], (values > 0).mean(axis=0))
    assert table["selected"].sum() == 100


def test_two_fits_are_matched(counts, expected):
    other = fitted(counts[:250, ::-1].copy())
    table = fd.get.match(expected, other)
    cosines = expected.varm["facet"].T @ other.varm["facet"][::-1]
    assert table["second_component"].tolist() == cosines.argmax(axis=1).tolist()
    np.testing.assert_allclose(table["cosine"], cosines.max(axis=1))


def test_exports_keep_text_as_text(counts, expected, tmp_path):
    counts.var = counts.var.rename(index={fd.get.genes(expected)["gene"][0]: "=1+1"})
    fitted(counts, model="ht")
    for name in ("genes.csv", "genes.tsv", "sets.gmt"):
        fd.export(counts, tmp_path / name)
    table = pd.read_csv(tmp_path / "genes.csv")
    assert "'=1+1" in set(table["symbol"])
    np.testing.assert_allclose(table["loading"], fd.get.genes(counts)["loading"])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "genes.tsv", sep="\t"), table)
    sets = [line.split("\t")[2:] for line in (tmp_path / "sets.gmt").read_text().splitlines()]
    assert sets == fd.get.genes(counts).groupby("component")["symbol"].agg(list).tolist()
    with pytest.raises(fd.FacetError, match="must end in"):
        fd.export(counts, tmp_path / "counts.h5ad")


def test_the_table_of_programmes_does_not_copy_the_scores(expected):
    scores = np.random.default_rng(0).normal(3, size=(500_000, 4)).astype(np.float32)
    scores[:, 1] += scores[:, 0]
    scores[[7, 90_000, 499_999], 2] = 1_000
    adata = ad.AnnData(obsm={"facet_activity": scores}, uns=dict(expected.uns))
    tracemalloc.start()
    table = fd.get.programmes(adata)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes / 2
    squares = np.sort((scores - scores.mean(axis=0, dtype=float)) ** 2, axis=0)
    np.testing.assert_allclose(table["top5_share"], squares[-5:].sum(axis=0) / squares.sum(axis=0))
    np.testing.assert_allclose(table["neighbour_correlation"][0], np.corrcoef(scores.T)[0, 1])


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize("backed", [None, "r"])
def test_renaming_a_view_or_measuring_its_stability_leaves_its_parent(expected, tmp_path, backed):
    parent = ad.read_h5ad(write_h5ad(expected, tmp_path / "fitted.h5ad"), backed=backed)
    fd.tl.rename(renamed := parent[:50], {0: "mine"})
    fd.tl.stability(measured := parent[:400], n_refits=2)
    assert renamed.uns["facet"]["names"][0] == "mine"
    assert measured.uns["facet"]["n_refits"] == 2
    assert parent.uns["facet"]["names"][0] == expected.uns["facet"]["names"][0]
    assert "stability" not in parent.uns["facet"]


def test_gene_sets_may_be_the_padded_columns_of_a_table(expected):
    genes = fd.get.genes(expected)["symbol"].tolist()
    sets = {"long": genes[:8], "short": genes[12:16]}
    padded = pd.DataFrame({name: pd.Series(listed) for name, listed in sets.items()})
    pd.testing.assert_frame_equal(
        fd.get.enrichment(expected, padded.to_dict("list")), fd.get.enrichment(expected, sets)
    )


def test_a_series_masks_by_name_whatever_its_order(counts):
    chosen = pd.Series(np.arange(counts.n_obs) < 250, counts.obs_names)
    expected = fitted(counts.copy(), mask_obs=chosen.to_numpy())
    assert_same_fit(fitted(counts.copy(), mask_obs=chosen[::-1]), expected, 0)
    assert_same_fit(fitted(counts, mask_obs=chosen.reset_index(drop=True)), expected, 0)


def test_a_key_that_no_file_could_hold_is_refused(counts, expected):
    for call in (fd.tl.facet, fd.tl.aspca, partial(fd.tl.project, reference=expected)):
        with pytest.raises(fd.FacetError, match="without a slash"):
            call(counts, key_added="a/b")


def test_deleted_scores_come_back_as_the_message_says(counts):
    scores = fitted(counts).obsm.pop("facet_activity")
    with pytest.raises(fd.FacetError, match=r"fd\.tl\.project"):
        fd.get.programmes(counts)
    fd.tl.project(counts, counts)
    np.testing.assert_allclose(counts.obsm["facet_activity"], scores, atol=1e-5)


def test_an_empty_choice_of_programmes_is_explained(expected):
    with pytest.raises(fd.FacetError, match="list of programmes is empty"):
        fd.pl.loadings(expected, [])


def test_associations_load_lazy_scores_once(expected):
    adata, loads = expected.copy(), []
    scores = da.from_array(adata.obsm["facet_activity"])
    adata.obsm["facet_activity"] = scores.map_blocks(
        lambda b: loads.append(1) or b, meta=np.empty((0, 0))
    )
    found = fd.get.associations(adata, "cell_type")
    assert loads == [1]
    pd.testing.assert_frame_equal(found, fd.get.associations(expected, "cell_type"))


def test_names_from_an_iterator_are_recorded(counts):
    params = fitted(counts, exclude_genes=iter(["gene1", "gene2"])).uns["facet"]["params"]
    assert params["exclude_genes"].tolist() == ["gene1", "gene2"]


def test_a_key_cannot_take_the_scores_of_another_result(counts):
    with pytest.raises(fd.FacetError, match=r"scores of uns.'facet'"):
        fd.tl.aspca(fitted(counts), key_added="X_facet")


def test_what_is_left_of_two_merged_results_is_named(counts):
    both = ad.concat([fitted(counts[n::2].copy()) for n in (0, 1)], uns_merge="same")
    with pytest.raises(fd.FacetError, match="incomplete"):
        fd.get.programmes(both)


def test_the_scores_of_two_fits_are_not_shown_under_the_names_of_one(counts, expected):
    first, second = (fitted(counts[n::2].copy()) for n in (0, 1))
    both = ad.concat([first, second], uns_merge="first")
    for mixed in (both, both[150:250], both[200:]):
        with pytest.raises(fd.FacetError, match="scores of another fit"):
            fd.get.scores(mixed)
    assert len(fd.get.scores(both[:200])) == 200
    fd.tl.project(second, first)
    both = ad.concat([first, second], uns_merge="first")
    both.obsm["facet_activity"][::3] *= 1.3  # A user's own changes are no reason to refuse.
    both.obsm["facet_activity"][1::3] = 0
    assert len(fd.get.scores(both)) == 400


def test_fits_without_a_common_gene_are_not_matched(counts, expected):
    counts.var_names = "other-" + counts.var_names
    with pytest.raises(fd.FacetError, match="no gene in common"):
        fd.get.match(expected, fitted(counts))


def test_empty_symbols_and_infinite_values_count_as_missing(counts, expected):
    counts.var["gene_symbols"], depth = "", np.asarray(counts.X.sum(axis=1)).ravel()
    counts.obs["gap"], counts.obs["infinite"] = np.r_[np.nan, depth[1:]], np.r_[-np.inf, depth[1:]]
    assert fitted(counts).uns["facet"]["names"].tolist() == expected.uns["facet"]["names"].tolist()
    gap, infinite = (fd.get.associations(counts, name)["r2"] for name in ("gap", "infinite"))
    assert gap.min() > 0
    pd.testing.assert_series_equal(infinite, gap)


def test_gene_sets_without_descriptions_are_reported(expected, tmp_path):
    (tmp_path / "sets.gmt").write_text("\t".join(["mine", *fd.get.genes(expected)["gene"][:5]]))
    with pytest.warns(fd.FacetWarning, match="where a description belongs"):
        fd.get.enrichment(expected, tmp_path / "sets.gmt")


def test_the_report_says_which_cells_the_variance_is_of(counts, tmp_path):
    options = {"mask_obs": np.arange(400) < 250, "include_genes": "gene7", "weights": [1, 1, 2, 2]}
    fd.write_report(fitted(counts, **options), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "in the 250 cells that were fitted" in page
    assert "include gene7 by choice" in page
    assert "weights 1, 1, 2, 2" in page
