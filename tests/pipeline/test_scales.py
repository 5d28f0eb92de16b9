"""Values on any scale give the result of the counts that they came from, or are refused."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import reference
import scanpy as sc
from scipy import sparse
from support import any_concerns, assert_same_fit, fitted, simulated, with_matrix

import facet_dask as fd

BASES = [np.e, 2, 10]


def logged(counts, total=1e4, base=np.e):
    values = reference.logged(counts.X, total) / np.log(base)
    return with_matrix(counts, sparse.csr_matrix(values.astype(np.float32)))


def per_length(counts):
    """Fractional counts, as from dividing by gene lengths. Their least values show no base."""
    lengths = np.random.default_rng(0).uniform(0.5, 2, counts.n_vars)
    return with_matrix(counts, sparse.csr_matrix(counts.X.toarray() / lengths))


def by_size_factors(counts):
    """log2 of counts over size factors, as scran gives them. The cells share no total."""
    totals = np.asarray(counts.X.sum(axis=1))
    factors = totals / totals.mean() * np.random.default_rng(0).lognormal(0, 0.1, totals.shape)
    return with_matrix(counts, np.log2(1 + counts.X.toarray() / factors))


def shuffled(*parts):
    cells = ad.concat(parts)
    return cells[np.random.default_rng(0).permutation(cells.n_obs)].copy()


def assert_same_scores(actual, wanted):
    for key in ("X_facet", "facet_activity"):
        np.testing.assert_allclose(actual.obsm[key], wanted.obsm[key], atol=2e-3)


def projected(cells, model, **options):
    return fd.tl.project(cells, model, copy=True, **options)


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(("total", "n_genes"), [(1e4, 300), (777, 300), (1e4, 140), (1e6, 140)])
def test_base_and_total_are_read_from_the_values(counts, base, total, n_genes):
    model = fitted(logged(counts, total, base)[:, :n_genes].copy()).uns["facet"]["model"]
    assert (model["log_base"], model["depth"]) == (base, total)


@pytest.mark.parametrize("prepare", [lambda counts: counts, per_length])
@pytest.mark.parametrize("stated", [None, 10])
def test_log2_values_are_unlogged_rightly_whatever_is_stated(counts, prepare, stated):
    natural, cells = (logged(prepare(counts), base=base) for base in (np.e, 2))
    cells.uns.update({"log1p": {"base": stated}} if stated else {})
    assert_same_scores(fitted(cells, n_top_genes=None), fitted(natural, n_top_genes=None))


def test_the_stated_base_serves_where_the_values_show_none(counts):
    natural, cells = (logged(per_length(counts), base=b)[:, :140].copy() for b in (np.e, 2))
    cells.uns["log1p"] = {"base": 2}
    assert_same_scores(fitted(cells, n_top_genes=None), fitted(natural, n_top_genes=None))


@pytest.mark.parametrize("ours", [(1e4, np.e), (600, 2)])
@pytest.mark.parametrize("theirs", [(1e4, np.e), (1e4, 2), (1e6, 2), (620, 10)])
def test_a_projection_converts_base_and_total(counts, ours, theirs, many_blocks):
    model = fitted(logged(counts, *ours))
    with any_concerns():
        cells = projected(logged(counts, *theirs), model)
    assert_same_scores(cells, model)
    is_reported = "have been converted" in str(cells.uns["facet"]["warnings"])
    assert is_reported == (abs(ours[0] - theirs[0]) > 100)


def test_counts_and_logarithms_meet_on_either_side(counts, expected):
    model = fitted(logged(counts, 600, 2))
    assert_same_scores(projected(counts, model, normalize=True), model)
    assert_same_scores(projected(model, expected, normalize=False), expected)


def test_a_total_is_converted_after_genes_were_dropped(counts):
    model = fitted(logged(counts)[:, :140].copy())
    assert_same_scores(projected(logged(counts, 1e6, 2)[:, :200], model, normalize=False), model)
    assert_same_scores(projected(counts, model, normalize=True), model)


def test_a_model_that_recorded_no_scale_takes_logged_values_as_they_are(counts):
    model = fitted(logged(counts, base=2))
    for name in ("depth", "log_base", "typical_total"):  # Format 1 has none of them.
        del model.uns["facet"]["model"][name]
    once = projected(logged(counts, base=2), model)
    for cells in (once, projected(logged(counts, base=2), once)):
        np.testing.assert_allclose(cells.obsm["X_facet"], model.obsm["X_facet"], atol=1e-4)


def test_a_total_that_cannot_be_told_is_refused(counts):
    whole, cut = fitted(logged(counts)), fitted(logged(counts, 600)[:, :140].copy())
    for cells, model in [
        (by_size_factors(counts), whole),
        (logged(counts, 1e6)[:1], whole),
        (logged(counts), cut),
        (logged(counts, 7_000)[:, :140], cut),
    ]:
        with pytest.raises(fd.FacetError, match=r"(logged at about|show the total).*normalize="):
            projected(cells, model)
    with pytest.raises(fd.FacetError, match="at a total that they do not show"):
        projected(counts, cut, normalize=True)
    assert_same_scores(projected(logged(counts, 600), cut, normalize=False), cut)


def test_size_factors_show_their_base_and_project_on_their_own_fit(counts):
    model = fitted(by_size_factors(counts))
    assert (model.uns["facet"]["model"]["log_base"], model.uns["facet"]["model"]["depth"]) == (2, 0)
    for cells in (slice(7, 8), slice(200)):
        assert_same_scores(projected(model[cells], model), model[cells])


@pytest.mark.parametrize("prepare", [lambda counts: counts, logged])
def test_totals_over_a_panel_do_not_pass_for_those_over_all_genes(counts, prepare):
    model = fitted(prepare(counts.copy()))
    with pytest.raises(fd.FacetError, match="totals count 100 genes here, and the fit had 300"):
        projected(prepare(counts[:, model.uns["facet"]["genes"]].copy()), model)


@pytest.mark.parametrize("other", [(1e6, np.e), (1e4, 2), (9_000, 10)])
@pytest.mark.parametrize("n_others", [5, 200])
def test_cells_on_two_exact_scales_are_fitted_on_one(counts, other, n_others, many_blocks):
    cells = shuffled(logged(counts[:n_others], *other), logged(counts[n_others:]))
    wanted = fitted(logged(counts[cells.obs_names]), n_top_genes=None)
    assert_same_scores(fitted(cells, n_top_genes=None), wanted)


def test_files_on_two_scales_are_one_data_set_at_every_step(counts, tmp_path):
    logged(counts[:150], 1e6).write_h5ad(tmp_path / "a.h5ad")
    logged(counts[150:]).write_h5ad(tmp_path / "b.h5ad")
    joint, wanted = fd.read_joint([tmp_path / "a.h5ad", tmp_path / "b.h5ad"]), logged(counts)
    for adata in (joint, wanted):
        fd.tl.stability(fitted(adata), n_refits=2)
    assert_same_scores(joint, wanted)
    assert_same_scores(
        projected(fd.read(tmp_path / "a.h5ad"), joint, normalize=False), wanted[:150]
    )
    np.testing.assert_allclose(*(a.uns["facet"]["stability"] for a in (joint, wanted)), atol=1e-3)
    np.testing.assert_allclose(
        *(fd.tl.correlate(a).iloc[:, 3:] for a in (joint, wanted)), atol=1e-4
    )


@pytest.mark.parametrize(
    "other",
    [
        lambda counts: logged(counts, 1e6),
        lambda counts: logged(counts, 5_000),
        lambda counts: logged(counts, base=2),
        lambda counts: with_matrix(counts, counts.X.log1p()),
    ],
)
def test_scales_that_cannot_be_converted_exactly_are_refused(counts, other):
    cells = shuffled(other(counts[:200]), logged(counts[200:]))[:, 20:].copy()
    with pytest.raises(fd.FacetError, match=r"logged (at|in) different.*take the counts"):
        fitted(cells)


@pytest.mark.parametrize("n_logged", [1, 200, 399])
@pytest.mark.parametrize("normalize", ["auto", True])
def test_a_shuffled_mixture_of_stages_is_refused(n_logged, normalize):
    shallow = fd.Simulation(400, 300, 4, 12, depth=60).to_anndata()
    assert shallow.X.max() <= 20
    cells = shuffled(logged(shallow[:n_logged]), shallow[n_logged:])
    with pytest.raises(
        fd.FacetError, match=rf"logged values in about {n_logged} cells|already log"
    ):
        fitted(cells, normalize=normalize)


@pytest.mark.parametrize("total", [None, 12])
def test_shallow_log2_cells_that_look_whole_are_no_mixture(total):
    panel = fd.Simulation(2_000, 100, 4, 12, depth=12).to_anndata()
    values = np.log2(1 + panel.X.toarray()) if total is None else logged(panel, total, 2).X
    cells = with_matrix(panel, values)
    fd.pp.select_genes(cells, 50)
    np.testing.assert_allclose(cells.var["means"], np.ravel(values.mean(axis=0)), rtol=1e-4)


@pytest.mark.parametrize("prepare", [lambda counts: counts, per_length])
@pytest.mark.parametrize("shrink", ["to shares", "to just under 20", "cell by cell", "by 100"])
def test_small_linear_fractions_are_normalised_on_request(counts, prepare, shrink):
    values = prepare(counts).X.toarray()
    divisor = {
        "to shares": values.sum(axis=1, keepdims=True),
        "to just under 20": values.max() / 19.5,
        "cell by cell": values.max(axis=1, keepdims=True) * np.linspace(1.1, 9, 400)[:, None],
        "by 100": 100,
    }[shrink]
    cells = with_matrix(counts, values / divisor)
    with pytest.raises(fd.FacetError, match="Pass normalize=True"):
        fitted(cells)
    wanted = fitted(with_matrix(counts, values), normalize=True)
    assert_same_fit(fitted(cells, normalize=True), wanted)


@pytest.mark.parametrize("prepare", [lambda counts: counts, per_length])
@pytest.mark.parametrize("n_genes", [300, 140])
@pytest.mark.parametrize("scale", [(1e4, np.e), (1e6, 2), (100, 10)])
def test_no_scale_gets_a_second_logarithm(counts, prepare, n_genes, scale):
    with pytest.raises(fd.FacetError, match="already logged"):
        fitted(logged(prepare(counts), *scale)[:, :n_genes].copy(), normalize=True)


@pytest.mark.parametrize("decimals", [2, 3])
def test_rounded_logarithms_of_deep_cells_stay_logged(decimals):
    deep = fd.Simulation(400, 2_000, 4, depth=60_000).to_anndata()
    values = reference.logged(deep.X).round(decimals)
    model = fitted(with_matrix(deep, values)).uns["facet"]["model"]
    assert (model["input"], model["log_base"], model["depth"]) == ("logged", np.e, 1e4)


def test_a_selection_of_genes_that_was_saved_as_text_is_understood():
    cells = with_matrix(simulated(), reference.prepared(reference.logged(simulated().X)))
    marked = np.arange(300) % 3 == 0
    cells.var["highly_variable"] = pd.Categorical(marked.astype(str))
    fd.tl.aspca(cells, 2)
    assert list(cells.uns["aspca"]["genes"]) == list(cells.var_names[marked])


def test_real_cells_show_their_total_through_a_selection_of_genes(real_data):
    counts = ad.read_h5ad(real_data / "pbmc3k.h5ad")[:500].copy()
    natural, other = counts.copy(), counts.copy()
    for adata, total, base in ((natural, 1e4, None), (other, 1e6, 2)):
        sc.pp.normalize_total(adata, target_sum=total)
        sc.pp.log1p(adata, base=base)
    del other.uns["log1p"]
    sc.pp.highly_variable_genes(natural, n_top_genes=1_000, subset=True)
    fd.tl.facet(natural, 4)
    assert_same_scores(projected(other, natural, normalize=False), natural)
