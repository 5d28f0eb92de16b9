"""What the report says of the data."""

import base64
import io
import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from support import SMALL_FLAGS, any_concerns, cli, fitted, simulated, write_h5ad, write_zarr

import facet_dask as fd


@pytest.fixture
def adata(expected):
    return expected.copy()


def pictures(path):
    found = re.findall(r'png;base64,(.*?)"', path.read_text("utf-8"))
    return [
        np.array(Image.open(io.BytesIO(base64.b64decode(x))).convert("RGB"), int) for x in found
    ]


def test_columns_are_chosen_by_what_they_explain_and_the_rest_are_named(adata, report_text):
    rng, types = np.random.default_rng(0), adata.obs["cell_type"].astype(str)
    activity = fd.get.scores(adata)
    adata.obs = pd.DataFrame(
        {
            **{f"lane{n}": rng.choice(list("abc"), 400) for n in range(3)},
            **{f"leiden{n}": types + rng.integers(n + 2, size=400).astype(str) for n in range(8)},
            "tissue": "blood",
            "barcode": adata.obs_names,
            "donor": np.where(activity.iloc[:, 0].rank() + rng.normal(0, 200, 400) > 200, "a", "b"),
            "cell_type": types,
            "ontology": "CL:" + types,
        }
    ).join(activity.iloc[:, :1])
    text = report_text(adata, "annotations")
    shown = re.findall(r"By (\w+)", text)
    assert (len(shown), shown[-1], "cell_type" in shown) == (6, "donor", True)
    assert "next to nothing: lane0, lane1, lane2." in text
    assert "do not vary: tissue." in text
    assert "too few cells for each label: barcode." in text
    assert f"programmes themselves: {activity.columns[0]}." in text
    assert all(name in text for name in adata.obs)


def test_each_group_has_its_best_programme(adata, report_text):
    text, activity = report_text(adata, "annotations"), fd.get.scores(adata)
    for group, size in adata.obs["cell_type"].value_counts().items():
        aurocs = activity.apply(lambda x, g=group: roc_auc_score(adata.obs["cell_type"] == g, x))
        assert (
            f"{group} {aurocs.argmax()} {aurocs.idxmax()} {aurocs.max():.2f} {size}"
            in text.replace(" †", "")
        )


def test_a_column_of_noise_goes_with_nothing(adata, report_text):
    adata.obs["lane"] = np.random.default_rng(0).choice(list("abc"), 400)
    assert not re.search("High in|Low in", report_text(adata, groupby="lane"))
    assert (
        report_text(adata).count("High in cell_type = type") == 8
    )  # In the table, and on the cards.


def test_columns_of_any_type_are_taken(adata, report_text):
    first = fd.get.scores(adata).iloc[:, 0]
    adata.obs = adata.obs.assign(
        age=(2 * first).mask(np.arange(400) < 9, np.inf),
        high=first > 0,
        gaps=(first > 1).astype("boolean").mask(np.arange(400) < 50),
        whole=first.round().astype("Int64").mask(np.arange(400) < 50),
        mixed=np.array([1, "a"], object)[(first > 2).astype(int)],
        day=pd.to_datetime((first > 3).astype(int), unit="D"),
        empty=np.nan,
    )
    text = report_text(adata)
    assert "Rises with age (R² 1.00)" in text
    assert {"high", "gaps", "whole", "mixed", "day"} <= set(re.findall(r"By (\w+)", text))
    with pytest.raises(fd.FacetError, match="`groupby` names the column 'sex'"):
        report_text(adata, groupby="sex")


def test_trust_follows_stability_and_flags(counts, report_text):
    assert "3 unchecked, 1 doubtful" in report_text(fitted(counts))
    fd.tl.stability(counts, n_refits=2)
    counts.uns["facet"]["stability"] = np.array([0.9, 0.5, 0.49, 0.9])
    text = report_text(counts)
    assert "2 reliable, 2 doubtful" in text
    assert re.findall(r"(?:Reliable|Doubtful): \w+ \S+", text)[:4] == [
        "Reliable: stability 0.90",
        "Reliable: stability 0.50",
        "Doubtful: stability only",
        "Doubtful: no stronger",
    ]
    assert "Stability was not measured" not in text


def test_a_comparison_is_shown_and_said_to_be_of_other_cells_once_it_is(report_text):
    study = fd.Simulation(800, 400, 3, 20, n_activities=1, n_donors=8, condition_effect=6)
    adata = fitted(study.to_anndata(), n_comps=5, n_top_genes=400)
    table = fd.tl.compare(adata, "condition", sample="donor", within="cell_type")
    top = table.loc[table["p_value"].idxmin()]
    text = report_text(adata, "comparisons").replace("−", "-")
    assert f"{(table['fdr'] < 0.05).sum()} of {table['fdr'].count()} tests" in text
    assert f"{top.group}, treated {top.effect:.2f} ({top.ci_low:.2f} to {top.ci_high:.2f})" in text
    assert "when the data had 800 cells" in report_text(adata[:500], "comparisons")


def test_pictures_are_red_where_a_programme_is_on(adata, tmp_path):
    adata.obsm["X_umap"] = adata.obsm["facet_activity"][:, :2].copy()
    adata.obsm["X_umap"][0] = np.nan
    fd.write_report(adata, path := tmp_path / "page.html")
    first, second = (image[..., 0] - image[..., 2] for image in pictures(path)[:2])
    assert np.nonzero(first > 0)[1].min() > np.nonzero(first < 0)[1].max()  # To the right.
    assert np.nonzero(second > 0)[0].max() < np.nonzero(second < 0)[0].min()  # Above.


def test_sections_with_the_same_coordinates_are_drawn_apart(adata, tmp_path):
    is_on = adata.obsm["facet_activity"][:, 0] > 0
    adata.obs["slice_name"] = np.where(is_on, "on", "off")
    adata.uns["spatial"] = {"on": {}, "off": {}}
    adata.obsm["spatial"] = np.random.default_rng(0).random((400, 2)) * [1, 2]
    fd.write_report(adata, path := tmp_path / "page.html")
    redness = pictures(path)[0] @ [1, 0, -1]
    assert np.nonzero(redness > 0)[1].min() > np.nonzero(redness < 0)[1].max()


def test_the_page_does_not_grow_with_the_cells(adata, tmp_path):
    sizes = []
    for n_cells in (25_000, 200_000):
        rows = np.arange(n_cells) % 400
        many = ad.AnnData(obs=adata.obs.iloc[rows].set_axis(np.arange(n_cells).astype(str)))
        many.obsm = {name: scores[rows] for name, scores in adata.obsm.items()}
        many.obsm["X_umap"], many.uns = np.random.default_rng(0).random((n_cells, 2)), adata.uns
        fd.write_report(many, path := tmp_path / "page.html")
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.1 * sizes[0]


def test_the_command_measures_first_and_names_the_input(counts, tmp_path):
    source = write_h5ad(counts, tmp_path / "liver.h5ad")
    cli("run", source, "-o", tmp_path / "out.h5ad", *SMALL_FLAGS, "--report")
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "<h1>Gene programmes: liver.h5ad</h1>" in page
    assert "not measured" not in page
    assert str(tmp_path) not in page
    assert {"stability", "members"} <= set(ad.read_h5ad(tmp_path / "out.h5ad").uns["facet"])


def test_a_batch_measures_what_an_earlier_one_left_out(counts, tmp_path):
    arguments = "batch", write_h5ad(counts, tmp_path / "a.h5ad"), "-o", tmp_path / "out"
    cli(*arguments, *SMALL_FLAGS)
    assert "fitted" in cli(*arguments, *SMALL_FLAGS, "--report")
    assert "not measured" not in (tmp_path / "out/a.facet.html").read_text("utf-8")
    assert "skipped" in cli(*arguments, *SMALL_FLAGS)


def test_a_failure_to_measure_never_costs_the_fit(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("https://host/data?token=secret")

    monkeypatch.setattr(fd.tl, "members", fail)
    source = write_h5ad(simulated(12), tmp_path / "few.h5ad")
    cli("run", source, "-o", tmp_path / "out.h5ad", "-n", 2, "--report")
    page = (tmp_path / "out.html").read_text("utf-8")
    assert ad.read_h5ad(tmp_path / "out.h5ad").obsm["X_facet"].shape == (12, 2)
    assert page.count("was not measured") == page.count("were not measured") == 1
    assert "Stability was not measured: Refitting on halves needs at least" in page
    assert "secret" not in page


def test_empty_droplets_count_nowhere(counts, report_text):
    droplets = counts.copy()
    droplets.X, droplets.obs_names = droplets.X * 0, "empty " + counts.obs_names
    both = fitted(ad.concat([counts, droplets]), min_counts=10)
    assert report_text(both, "annotations") == report_text(fitted(counts), "annotations")
    assert "4 programmes in 400 cells" in (text := report_text(both))
    assert "Cells with under 10 counts were left out" in text


ODD_RESULTS = {
    "one programme": lambda a, _: fitted(a, n_comps=1),
    "an empty programme": lambda a, _: fitted(a, genes_per_comp=None, gamma=[0.1, 0.1, 0.1, 5]),
    "one cell": lambda a, _: fitted(a)[:1],
    "no annotations": lambda a, _: fitted(ad.AnnData(a.X, obsm=a.obsm)),
    "lazy": lambda a, folder: ad.experimental.read_lazy(write_zarr(fitted(a), folder / "a.zarr")),
}


@pytest.mark.parametrize("make", ODD_RESULTS.values(), ids=ODD_RESULTS)
def test_odd_results_give_a_whole_page(counts, tmp_path, report_text, make):
    counts.obsm["X_umap"] = counts.obsm["spatial"] = np.random.default_rng(0).random((400, 2))
    with any_concerns():
        adata = make(counts, tmp_path)
    text = report_text(adata)
    assert all(name in text for name in fd.get.programmes(adata)["name"])
    assert not re.search(r"\b(nan|inf|None)\b", text)
    assert len(pictures(tmp_path / "page.html")) == 2 * fd.get.scores(adata).shape[1]
