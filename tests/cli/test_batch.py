import gzip
import os
from pathlib import Path

import anndata as ad
import dask
import numpy as np
import pandas as pd
import pytest
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, simulated, write_h5ad, write_mtx

import facet_dask as fd
from facet_dask._storage.location import Location
from facet_dask.cli._manifest import entries

MANIFEST = "input,n_comps,batch_key\na.h5ad,3,donor\nb.h5ad,,\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary():
    return pd.read_csv("out/summary.csv", keep_default_na=False)


def test_twenty_files_of_which_two_are_bad(fits, monkeypatch):
    monkeypatch.setitem(dask.config.config, "num_workers", 1)  # Fits are then counted here.
    paths = [write_h5ad(simulated(200 + n, seed=n), f"s{n}.h5ad") for n in range(20)]
    os.truncate("s3.h5ad", 5000)
    os.remove("s7.h5ad")
    assert "2 of 20 inputs failed" in cli("batch", *paths, "-o", "out", *SMALL_FLAGS, ok=False)
    assert len(list(Path("out").glob("*.h5ad"))) == len(fits) == 18
    causes = summary().query("status == 'failed'")["message"]
    assert "truncated" in causes[3]
    assert "Cannot find" in causes[7]
    assert_same_fit(ad.read_h5ad("out/s11.facet.h5ad"), fitted(ad.read_h5ad("s11.h5ad")), 0)

    fits.clear()
    cli("batch", *paths, "-o", "out", *SMALL_FLAGS, ok=False)
    assert not fits
    assert summary()["status"].value_counts().to_dict() == {"skipped": 18, "failed": 2}
    write_h5ad(simulated(333), "s0.h5ad")
    cli("batch", "s[01].h5ad", "-o", "out", *SMALL_FLAGS)
    assert fits == [333]
    cli("batch", "s1.h5ad", "-o", "out", *SMALL_FLAGS, "--max-value", 5)
    assert fits == [333, 201]


@pytest.mark.parametrize("together", [True, False])
def test_inputs_with_one_base_name_do_not_collide(together):
    for n_cells, name in enumerate(["x/a", "y/a", "b"], 200):
        os.makedirs(name)
        write_h5ad(simulated(n_cells), f"{name}/counts.h5ad")
    paths = ["x/a/counts.h5ad", "y/a/counts.h5ad", "b/counts.h5ad"]
    for arguments in [paths] if together else [[path] for path in paths * 2]:
        cli("batch", *arguments, "-o", "out", *SMALL_FLAGS)
    assert sorted(ad.read_h5ad(path).n_obs for path in Path("out").glob("*.h5ad")) == [
        200,
        201,
        202,
    ]


def test_a_manifest_gives_options_and_names(counts):
    os.mkdir("data")
    write_h5ad(counts, "data/a.h5ad")
    Path("data/list.tsv").write_text("Path\tName\tn-comps\na.h5ad\t../../two\t2\na.h5ad\t=1+1\t\n")
    cli("batch", "data/list.tsv", "-o", "out", *SMALL_FLAGS, "--report")
    assert sorted(os.listdir("out")) == [
        "1+1.facet.h5ad",
        "1+1.facet.html",
        "summary.csv",
        "two.facet.h5ad",
        "two.facet.html",
    ]
    assert [
        ad.read_h5ad(f"out/{n}.facet.h5ad").obsm["X_facet"].shape[1] for n in ("two", "1+1")
    ] == [2, 4]


def test_a_joint_fit_equals_a_fit_of_the_concatenation(counts, fits):
    parts = {"a": counts[:150, :280].copy(), "b": counts[150:, ::-1].copy()}
    paths = [write_h5ad(part, f"{name}.h5ad") for name, part in parts.items()]
    for _ in range(2):
        cli("batch", *paths, "-o", "out", "--joint", "--batch-key", "file", *SMALL_FLAGS)
    assert fits == [400]
    assert summary()["n_cells"].tolist() == [150, 250]
    whole = fitted(ad.concat(parts, label="file")[:, parts["a"].var_names].copy(), batch_key="file")
    for name, part in parts.items():
        stored = ad.read_h5ad(f"out/{name}.facet.h5ad")
        assert stored.shape == part.shape
        assert_same_fit(stored[:, whole.var_names], whole[part.obs_names])
        np.testing.assert_allclose(np.linalg.norm(stored.varm["facet"], axis=0), 1)


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace(",", ";"),
        MANIFEST.replace(",", " , "),
        MANIFEST.replace("\n", "\n\n,,\n"),
        MANIFEST.replace("input,n_comps,batch_key", "INPUT,N Comps,Batch-Key"),
        "Samples, spring\n\n" + MANIFEST,
        '"input","n_comps","batch_key"\n"1","a.h5ad",3,"donor"\n"2","b.h5ad",NA,NA\n',
        ",input,n_comps,batch_key\n0,a.h5ad,3.0,donor\n1,b.h5ad,,\n",
    ],
)
def test_manifests_as_people_save_them(text):
    Path("list.csv").write_bytes(text.encode())
    found = [(entry.source.name, entry.options) for entry in entries(Location.of("list.csv"))]
    assert found == [("a.h5ad", {"n_comps": 3, "batch_key": "donor"}), ("b.h5ad", {})]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MANIFEST.replace("n_comps", "ncomp"), "'ncomp', which is nearly the option n_comps"),
        (MANIFEST.replace(",3,", ",three,"), "Line 2 .* bad n_comps"),
        (MANIFEST + ",4,\n", "Line 4 .* no input"),
        (MANIFEST + "c.h5ad,1,x,y\n", "Line 4 .* more fields"),
    ],
)
def test_an_unclear_manifest_is_refused(text, cause):
    Path("list.csv").write_text(text)
    with pytest.raises(fd.FacetError, match=cause):
        entries(Location.of("list.csv"))


def test_a_batch_refuses_an_occupied_output_before_it_fits(counts, fits):
    os.mkdir("out")
    write_h5ad(counts, "a.h5ad"), write_h5ad(counts, "out/a.facet.h5ad")
    assert "--overwrite" in cli("batch", "a.h5ad", "-o", "out", *SMALL_FLAGS, ok=False)
    assert not fits


def test_a_glob_over_the_output_folder_passes_over_earlier_outputs(counts, fits):
    os.mkdir("out")
    write_h5ad(counts, "out/a.h5ad")
    for _ in range(2):
        cli("batch", "out/*", "-o", "out", *SMALL_FLAGS)
    assert summary()["status"].tolist() == ["skipped"]
    assert fits == [400]


def test_a_matrix_market_file_is_fitted_again_only_if_it_or_its_labels_change(counts, fits):
    write_mtx(counts, Path())
    for _ in range(2):
        cli("batch", "matrix.mtx", "-o", "out", *SMALL_FLAGS)
    assert fits == [400]
    Path("barcodes.tsv").write_text("\n".join("new-" + counts.obs_names))
    cli("batch", "matrix.mtx", "-o", "out", *SMALL_FLAGS)
    assert ad.read_h5ad("out/matrix.facet.h5ad").obs_names[0].startswith("new-")


def test_an_unreadable_table_fails_alone(counts):
    Path("wide.csv").write_text("gene,a\nCD3D,1\n", encoding="utf-16")
    Path("cut.csv.gz").write_bytes(gzip.compress(os.urandom(5000).hex().encode())[:100])
    paths = "wide.csv", "cut.csv.gz", write_h5ad(counts, "a.h5ad")
    cli("batch", *paths, "-o", "out", *SMALL_FLAGS, ok=False)
    assert summary()["status"].tolist() == ["failed", "failed", "fitted"]
    assert "UTF-8" in summary()["message"][0]


@pytest.mark.parametrize("genes_in", ["rows", "columns"])
def test_a_gene_named_path_makes_no_manifest(counts, genes_in):
    table = counts[:30].to_df().rename(columns={"gene2": "path"})
    (table.T if genes_in == "rows" else table).to_csv("fly.csv")
    assert [entry.source.name for entry in entries(Location.of("fly.csv"))] == ["fly.csv"]


def test_a_name_from_the_manifest_takes_another_inputs_place_only_if_asked():
    arguments = "batch", "list.csv", "-o", "out", *SMALL_FLAGS
    Path("list.csv").write_text(f"input,name\n{write_h5ad(simulated(200), 'a.h5ad')},liver\n")
    assert "liver.facet.h5ad" in cli(*arguments)
    Path("list.csv").write_text(f"input,name\n{write_h5ad(simulated(201), 'b.h5ad')},liver\n")
    assert "a.h5ad. Give" in cli(*arguments, ok=False)
    cli(*arguments, "--overwrite")
    assert [ad.read_h5ad(path).n_obs for path in Path("out").glob("*.h5ad")] == [201]


@pytest.mark.parametrize("name", ["summary.csv", "a.facet.html"])
def test_a_file_of_the_user_in_the_output_folder_is_spared(counts, name):
    os.mkdir("out")
    Path("out", name).write_text("My own notes")
    arguments = "batch", write_h5ad(counts, "a.h5ad"), "-o", "out", *SMALL_FLAGS, "--report"
    assert "--overwrite" in cli(*arguments, ok=False)
    assert Path("out", name).read_text() == "My own notes"
    cli(*arguments, "--overwrite")
    cli(*arguments)
    assert summary()["status"].tolist() == ["skipped"]


def test_a_joint_fit_spares_the_result_of_another_input(counts):
    os.mkdir("other")
    cli("batch", write_h5ad(counts[:100], "other/a.h5ad"), "-o", "out", *SMALL_FLAGS)
    paths = write_h5ad(counts[:150], "a.h5ad"), write_h5ad(counts[150:], "b.h5ad")
    cli("batch", *paths, "-o", "out", "--joint", *SMALL_FLAGS)
    assert sorted(ad.read_h5ad(p).n_obs for p in Path("out").glob("*.h5ad")) == [100, 150, 250]


def test_an_input_with_facet_in_its_name_is_fitted(counts, fits):
    cli("batch", write_h5ad(counts, "x.facet.counts.h5ad"), "-o", ".", *SMALL_FLAGS)
    assert fits == [400]
