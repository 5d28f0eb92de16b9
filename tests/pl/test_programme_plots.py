"""The plots of programmes, and of how much to trust them."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from support import fitted, simulated

import facet_dask as fd


@pytest.fixture(scope="module")
def measured():
    fd.tl.stability(adata := fitted(simulated()), n_refits=2)
    adata.obsm["X_umap"] = np.random.default_rng(0).random((400, 2))
    return adata


@pytest.fixture
def adata(measured):
    yield measured.copy()
    pyplot.close("all")


def lengths(ax):
    return [bar.get_width() for bar in ax.patches]


def rows(ax):
    return [label.get_text().removesuffix(" †") for label in ax.get_yticklabels()]


def columns(ax):
    return [label.get_text().removesuffix(" †") for label in ax.get_xticklabels()]


def drawn_table(ax):
    return pd.DataFrame(ax.collections[0].get_array(), rows(ax), columns(ax))


def planted(adata):
    return {f"set {n}": adata.var.query("programme == @n").index for n in range(4)}


def test_bars_show_the_stored_values(adata, tmp_path):
    entries, genes = adata.uns["facet"], fd.get.genes(adata)
    axes = fd.pl.loadings(adata, [0, 2], n_genes=5, show=False, save=tmp_path / "loadings")
    assert lengths(axes[1]) == genes.query("component == 2")["loading"][:5].tolist()
    assert (tmp_path / "loadings.png").stat().st_size > 10_000
    variances = lengths(fd.pl.variance(adata, show=False))
    np.testing.assert_allclose(variances, 100 * entries["variance_ratio"])
    np.testing.assert_allclose(lengths(fd.pl.stability(adata, show=False)), entries["stability"])
    axes = list(pyplot.subplots(3)[1])
    assert fd.pl.convergence(adata, axes=axes, show=False) == axes
    np.testing.assert_array_equal(axes[0].lines[0].get_ydata(), entries["trace"]["objective"])
    assert [bar.get_height() for bar in axes[2].patches] == entries["genes_per_pass"].tolist()


def test_the_heatmap_shows_group_means_along_its_diagonal(adata):
    scores = fd.get.scores(adata)
    standard = (scores - scores.mean()) / scores.std()
    means = standard.groupby(adata.obs["cell_type"], observed=True).mean().T
    shown = drawn_table(fd.pl.heatmap(adata, "cell_type", show=False))
    np.testing.assert_allclose(shown, means.loc[shown.index, shown.columns], atol=1e-5)
    assert shown.to_numpy().argmax(axis=1).tolist() == [0, 1, 2, 3]


def test_the_heatmap_fits_its_colours_and_keeps_ordered_groups(adata):
    days = ["day 7", "day 1", "day 30", "day 2"]
    adata.obs["day"] = pd.Categorical(np.tile(days, 100), days, ordered=True)
    ax = fd.pl.heatmap(adata, "day", show=False)
    assert 1 <= ax.collections[0].norm.vmax / drawn_table(ax).abs().max(axis=None) < 1.1
    both = fd.pl.heatmap(adata, ["cell_type", "day"], show=False)
    assert columns(both)[4:] == [f"day: {day}" for day in days]


def test_correlations_are_those_of_the_activity(adata):
    shown = drawn_table(fd.pl.correlations(adata, show=False))
    np.testing.assert_allclose(shown, fd.get.scores(adata).corr().loc[shown.index, shown.columns])


def test_enrichment_has_a_dot_for_each_enriched_pair(adata):
    ax = fd.pl.enrichment(adata, planted(adata), components=[3, 1], show=False)
    dots = {(columns(ax)[int(x)], rows(ax)[int(y)]) for x, y in ax.collections[0].get_offsets()}
    table = fd.get.enrichment(adata, planted(adata)).query("fdr < 0.01 and component in (1, 3)")
    assert dots == set(zip(table["name"], table["gene_set"], strict=True))
    with pytest.raises(fd.FacetError, match="nothing to draw"):
        fd.pl.enrichment(adata, {"none": adata.var.query("programme < 0").index[:20]})


def test_tuning_rings_the_recommendation(adata):
    table = fd.tl.tune(adata, [2, 4, 6], [12], n_top_genes=100)
    ring = fd.pl.tuning(table, show=False)[0].collections[0].get_offsets()
    assert ring[:, 0].tolist() == table.query("recommended")["n_comps"].tolist()


def test_an_embedding_is_coloured_by_the_activity(adata):
    cells = fd.pl.embedding(adata, 1, show=False).collections[0]
    activity = adata.obsm["facet_activity"][:, 1]
    np.testing.assert_array_equal(cells.get_array(), np.sort(activity))
    np.testing.assert_array_equal(cells.get_offsets(), adata.obsm["X_umap"][activity.argsort()])


def test_an_embedding_passes_options_on_to_scanpy(adata):
    figure = fd.pl.embedding(adata, [0, 1], cmap="magma", return_fig=True)
    assert figure.axes[0].collections[0].get_cmap().name == "magma"


def test_spatial_plots_keep_sections_apart(adata):
    adata.obsm["spatial"] = adata.obsm["X_umap"]
    adata.obs["library_id"] = np.repeat(list("abcd"), 100)
    ax = fd.pl.embedding(adata, 0, basis="spatial", sort_order=False, show=False)
    sections = np.array(ax.collections[0].get_offsets()).reshape(4, 100, 2)
    for one, other in combinations(sections, 2):
        assert ((one.max(0) < other.min(0)) | (other.max(0) < one.min(0))).any()
    shifts = sections - adata.obsm["spatial"].reshape(4, 100, 2)
    assert np.ptp(shifts, axis=1).max() < 1e-6
    assert [text.get_text() for text in ax.texts] == list("abcd")


def test_cells_without_scores_are_not_drawn(adata):
    totals = np.asarray(adata.X.sum(axis=1)).ravel()
    kept = fitted(adata, min_counts=np.median(totals))[totals >= np.median(totals)].copy()
    assert len(fd.pl.embedding(adata, 0, show=False).collections[0].get_array()) == kept.n_obs
    for plot in PLOTS["heatmap"], PLOTS["correlations"]:
        pd.testing.assert_frame_equal(drawn_table(plot(adata)), drawn_table(plot(kept)))


PLOTS = {
    "loadings": lambda a: fd.pl.loadings(a, show=False)[0],
    "heatmap": lambda a: fd.pl.heatmap(a, "cell_type", show=False),
    "correlations": lambda a: fd.pl.correlations(a, show=False),
    "enrichment": lambda a: fd.pl.enrichment(a, planted(a), show=False),
    "embedding": lambda a: fd.pl.embedding(a, show=False)[0],
    "variance": lambda a: fd.pl.variance(a, show=False),
    "stability": lambda a: fd.pl.stability(a, show=False),
}


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_flags_are_marked_and_long_names_do_not_overprint(adata, plot):
    peaks = "chr1:123456789-123457789+chr11:23456789-23457789+chr12:1234567"
    fd.tl.rename(adata, {n: f"{peaks}{n}" for n in range(3)} | {3: r"$\frac$"})
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(lambda n: n + "x" * 55)
    adata.uns["facet"]["stability"] = np.array([0.9, 0.1, 0.9, 0.9])
    (figure := plot(adata).figure).draw_without_rendering()
    texts = [
        text
        for ax in figure.axes
        for text in (ax.title, ax._right_title, *ax.get_xticklabels(), *ax.get_yticklabels())
        if len(text.get_text()) > 8
    ]
    flagged = {text.get_text()[-3:] for text in texts if "†" in text.get_text()}
    assert flagged == {"1 †", "$ †"}  # The last programme is no stronger than noise.
    assert "†" in figure.get_supxlabel()
    boxes = [text.get_window_extent() for text in texts]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners())
