"""The report as a reader uses it, in one real browser."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright
from support import fitted, program, simulated

import facet_dask as fd

HOSTILE = ["</script><script>window.ran=1</script>", '"><img src=x onerror="window.ran=1">']
ODD = [*HOSTILE, "__proto__", "CD48", "TNFSF10", "IL7R"]
LONG = "chr1:123456789-123457789_and_a_name_without_any_place_to_break"


@pytest.fixture(scope="module")
def adata(expected):
    adata = simulated()
    symbols = dict(zip(fd.get.genes(expected)["gene"], [*ODD, LONG], strict=False))
    adata.var["feature_name"] = [symbols.get(name, name) for name in adata.var_names]
    adata.var_names = [f"ENSG{number:011}" for number in range(adata.n_vars)]
    names = {"type0": HOSTILE[0], "type1": LONG}
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(names)
    adata.obs["donor"] = pd.Categorical(np.arange(400) % 8).rename_categories(str)
    adata.obs["arm"] = np.where(np.arange(400) % 2, LONG, "control")
    adata.obsm["X_umap"] = adata.obsm["spatial"] = np.random.default_rng(0).random((400, 2))
    fd.tl.members(fitted(adata))
    fd.tl.rename(adata, {1: LONG, 2: HOSTILE[1]})
    fd.tl.compare(adata, "arm", sample="donor", within="cell_type")
    return adata


@pytest.fixture(scope="module")
def context():
    with sync_playwright() as playwright:
        options = {"executable_path": program("chromium"), "args": ["--disable-quic"]}
        browser = playwright.chromium.launch(**options)
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture(scope="module")
def address(adata, tmp_path_factory):
    fd.write_report(adata, path := tmp_path_factory.mktemp("report") / "a.html", title=HOSTILE[0])
    return path.as_uri()


@pytest.fixture
def page(context, address):
    """Whatever a test does, the page asks for nothing, logs nothing, and runs no name as code."""
    page, requests, errors = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(address)
    yield page
    assert page.evaluate("window.ran") is None
    assert all(url.startswith(("data:", "blob:", "file:")) for url in requests)
    assert not errors
    page.close()


def answers(page, query):
    page.fill("#search", query)
    return page.locator("#found > li").all_inner_texts()


def test_the_first_screen_names_the_data_and_lists_the_programmes(page):
    assert page.title() == page.inner_text("h1") == f"Gene programmes: {HOSTILE[0]}"
    expect(page.get_by_text("A programme is a set of genes")).to_be_in_viewport()
    expect(page.get_by_text("Stability was not measured")).to_be_in_viewport()
    expect(page.locator("#overview tr").last).to_be_in_viewport()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 8


def test_search_gives_the_programme_and_rank_of_whole_names(page, adata):
    gene = fd.get.genes(adata).query("symbol == 'IL7R'").iloc[0]
    member = fd.get.members(adata).query("symbol == 'IL7R'").iloc[0]
    for query in ("il7r", gene["gene"], " 'IL7R', "):
        (answer,) = answers(page, query)
        assert answer.startswith("IL7R is in 1 of 4 programmes")
        assert f": gene {gene['rank']} of 12, member {member['rank']} of" in answer
    assert page.locator("article:visible").count() == 1
    assert page.inner_text(".hit th") == "IL7R"
    page.click("#clear")
    assert page.locator("article:visible").count() == 4


def test_search_takes_several_genes_and_only_suggests_near_names(page):
    assert answers(page, "TNF CD4,\tIL7R; constructor")[::3] == [
        "TNF is in no programme. Similar names: TNFSF10",
        "constructor is in no programme.",
    ]
    page.click("#found button:text-is('CD48')")
    assert page.input_value("#search") == "TNF, CD48, IL7R, constructor"
    assert page.locator(".hit th").all_inner_texts() == ["CD48", "IL7R"]
    assert answers(page, "ILR7") == ["ILR7 is in no programme. Similar names: IL7R"]
    for name in ODD:
        assert answers(page, name)[0].startswith(f"{name} is in 1 of")


def test_search_knows_the_last_gene_of_a_long_list(page, tmp_path):
    adata = fitted(simulated(n_genes=900), genes_per_comp=700, n_top_genes=800, model="ht")
    fd.write_report(adata, path := tmp_path / "long.html")
    page.goto(path.as_uri())
    genes = fd.get.genes(adata).query("component == 0")
    assert "gene 700 of 700" in answers(page, genes["symbol"].iloc[-1])[0]
    page.locator("#programme-0 .genes", has_text="that fall").get_by_text("Copy").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.splitlines() == genes.query("loading < 0")["symbol"].tolist()


@pytest.mark.parametrize(("place", "kind"), [(0, "genes"), (1, "members")])
def test_lists_are_copied_and_downloaded_one_symbol_a_line(page, adata, place, kind):
    symbols = getattr(fd.get, kind)(adata).query("component == 0")["symbol"].tolist()
    copy, download = page.locator("#programme-0 .genes").nth(place).locator("button").all()
    copy.click()
    expect(copy).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()").splitlines() == symbols
    with page.expect_download() as saved:
        download.click()
    assert saved.value.suggested_filename == f"programme-0-{kind}.txt"
    assert saved.value.path().read_text("utf-8").splitlines() == symbols


def test_print_holds_every_gene_whatever_the_search(page, adata):
    page.fill("#search", "IL7R")
    assert page.locator(".genes p:visible").count() == 0
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4, less the margins.
    assert page.locator("#overview [data-programme]:visible").count() == 4
    printed = page.locator(".genes p:visible").all_inner_texts()
    for table, lists in (
        (fd.get.genes(adata), printed[::2]),
        (fd.get.members(adata), printed[1::2]),
    ):
        assert lists == table.groupby("component")["symbol"].agg(", ".join).tolist()
    assert page.evaluate("document.documentElement.scrollWidth") == 688


def test_long_names_stay_legible_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.fill("#search", LONG)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    sizes = page.locator("th, td").evaluate_all(
        "cells => cells.map(cell => parseFloat(getComputedStyle(cell).fontSize))"
    )
    assert min(sizes) >= 11
    spilling = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth + 1).length"
    assert page.locator("th:visible").evaluate_all(spilling) == 0
