"""Plots, and the report in a real browser."""

import numpy as np
import pytest
from matplotlib import pyplot
from playwright.sync_api import sync_playwright
from support import fitted, program, simulated

import facet_dask as fd

HOSTILE = ["<script>window.ran = 1</script>", '"><img src=x onerror="window.ran = 1">', r"$\frac$"]


@pytest.fixture(scope="module")
def adata(expected):
    adata = simulated()
    adata.var = adata.var.rename(
        index=dict(zip(fd.get.genes(expected)["gene"], HOSTILE, strict=False))
    )
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(
        {"type0": HOSTILE[0], "type1": HOSTILE[2]}
    )
    fd.tl.stability(fitted(adata))
    return adata


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def lengths(ax):
    return [bar.get_width() for bar in ax.patches]


def test_bars_show_the_stored_values(adata, tmp_path):
    entries, genes = adata.uns["facet"], fd.get.genes(adata)
    axes = fd.pl.loadings(adata, [0, 2], n_genes=5, show=False, save=tmp_path / "loadings.png")
    assert lengths(axes[1]) == genes.query("component == 2")["loading"][:5].tolist()
    assert (tmp_path / "loadings.png").stat().st_size > 10_000
    np.testing.assert_allclose(
        lengths(fd.pl.variance(adata, show=False)), 100 * entries["variance_ratio"]
    )
    np.testing.assert_allclose(lengths(fd.pl.stability(adata, show=False)), entries["stability"])
    objective, _, passes = fd.pl.convergence(adata, show=False)
    np.testing.assert_array_equal(objective.lines[0].get_ydata(), entries["trace"]["objective"])
    assert [bar.get_height() for bar in passes.patches] == entries["genes_per_pass"].tolist()


def test_heatmap_shows_group_means(adata):
    scores = fd.get.scores(adata)
    means = (
        ((scores - scores.mean()) / scores.std())
        .groupby(adata.obs["cell_type"], observed=True)
        .mean()
    )
    np.testing.assert_allclose(
        fd.pl.heatmap(adata, "cell_type", show=False).collections[0].get_array(), means.T, atol=1e-5
    )


def test_tuning_rings_the_recommendation(counts):
    table = fd.tl.tune(counts, [2, 4, 6], [12], n_top_genes=100)
    ring = fd.pl.tuning(table, show=False)[0].collections[0].get_offsets()
    assert ring[:, 0].tolist() == table.query("recommended")["n_comps"].tolist()


def test_an_embedding_is_coloured_by_a_programme(adata):
    adata.obsm["X_umap"] = np.random.default_rng(0).random((400, 2))
    ax = fd.pl.embedding(adata, 1, show=False)
    np.testing.assert_array_equal(
        np.sort(ax.collections[0].get_array()), np.sort(adata.obsm["X_facet"][:, 1])
    )


def test_the_report_does_not_grow_with_the_cells(tmp_path):
    for n_cells in (400, 20_000):
        fd.write_report(fitted(simulated(n_cells)), tmp_path / f"{n_cells}.html")
    assert (tmp_path / "20000.html").stat().st_size < 1.1 * (tmp_path / "400.html").stat().st_size


def test_the_report_in_a_browser(adata, tmp_path):
    chromium = program("chromium")
    fd.write_report(adata, path := tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-quic"]
        ).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        page.goto(path.as_uri())
        assert page.locator("article:visible").count() == 4
        assert (
            page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        )
        page.fill("#search", "<SCRIPT>")
        assert page.locator("article:visible").count() == 1
        assert page.locator(".hit th").inner_text() == HOSTILE[0]
        page.fill("#search", "no such gene")
        assert page.inner_text("#found") == "In 0 of 4 programmes"
        assert f"facet-dask {fd.__version__}" in page.inner_text("#methods")
        assert page.evaluate("window.ran") is None
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not errors


def test_convergence_draws_on_a_list_of_axes(adata):
    axes = [pyplot.subplot(3, 1, number) for number in (1, 2, 3)]
    assert fd.pl.convergence(adata, axes=axes, show=False) == axes


def test_the_report_compares_programmes_with_a_continuous_column(counts, tmp_path):
    counts.obs["age"] = 2.0 * fitted(counts).obsm["X_facet"][:, 0]
    fd.write_report(counts, tmp_path / "page.html", groupby="age")
    assert "age: R² 1.00" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(fd.FacetError, match="`groupby` names the column 'sex'"):
        fd.write_report(counts, tmp_path / "page.html", groupby="sex")
