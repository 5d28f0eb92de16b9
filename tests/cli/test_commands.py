import inspect
import os
import pty
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, simulated, write_h5ad

import facet_dask as fd
from facet_dask._sources import stored
from facet_dask.cli import main


@pytest.fixture(autouse=True)
def folder(counts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_h5ad(counts, "in.h5ad")


def test_run_writes_the_result_and_prints_the_programmes(expected):
    said = cli("run", "in.h5ad", "-o", "out.h5ad", *SMALL_FLAGS, "--report", "--stability")
    assert_same_fit(ad.read_h5ad("out.h5ad"), expected, 0)
    assert fd.get.programmes(expected, n_genes=8)["top_genes"][0] in said
    assert f"{expected.uns['facet']['variance_ratio'][0]:.2%}" in said
    assert sorted(os.listdir()) == ["in.h5ad", "out.h5ad", "out.html"]


def test_every_keyword_is_an_option(counts):
    keywords = inspect.signature(fd.tl.facet).parameters.keys() - {"adata", "client", "copy"}
    assert keywords <= {option.name for option in main.commands["run"].params}
    flags = "-n 2 --gamma 0.1,0.2 --model sum --refit --no-scale"
    flags += " --n-top-genes none --max-value none --covariates cell_type"
    cli("run", "in.h5ad", "-o", "out.zarr", *flags.split())
    fd.tl.facet(
        counts,
        2,
        gamma=[0.1, 0.2],
        model="sum",
        refit=True,
        scale=False,
        n_top_genes=None,
        covariates="cell_type",
    )
    assert_same_fit(ad.read_zarr("out.zarr"), counts, 0)


def test_help_imports_nothing_heavy_and_a_run_no_scanpy():
    def imported(*arguments):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "facet_dask", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    assert not imported("run", "--help") & {"numpy", "dask", "rich"}
    running = imported("run", "in.h5ad", "-o", "out.h5ad")
    assert "numba" in running
    assert not running & {"scanpy", "matplotlib", "sklearn", "distributed"}


def test_a_terminal_shows_progress_and_a_first_run_says_that_it_compiles(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "facet_dask", "run", "in.h5ad", "-o", "out.h5ad"]
    settings = {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "TERM": "xterm", "TTY_INTERACTIVE": "1"}
    with subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env=os.environ | settings
    ) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012  The terminal has closed.
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert b"Pass 2: gram" in shown
    assert b"Compiling kernels" in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run gone.h5ad -o out.h5ad", "Cannot find"),
        ("run in.h5ad -o in.h5ad", "--inplace"),
        ("run in.h5ad -o out.txt", ".h5ad or .zarr"),
        ("run in.h5ad -o in.h5ad/out.h5ad", "Cannot write"),
        ("run in.h5ad", "--output"),
        ("run in.h5ad -o out.h5ad --report in.h5ad", ".html"),
        ("run in.h5ad -o out.h5ad --layer counts", "no layer 'counts'"),
        (
            "run in.h5ad -o out.h5ad --batch-key donor",
            "--batch-key names the column 'donor', but the columns are: 'cell_type'",
        ),
        ("run in.h5ad -o out.h5ad --mask-obs cell_type", "True or False"),
        ("run in.h5ad -o out.h5ad --gamma 5", "largest useful --gamma"),
        ("run in.h5ad -o out.h5ad -n 5000", "--n-comps"),
        ("run in.h5ad -o out.h5ad -k many", "not a number"),
        ("run in.h5ad -o out.h5ad --memory-limit 1kB", "--memory-limit"),
        ("run in.h5ad -o out.h5ad --workers 2 --cluster x.yaml", "only one"),
        ("run in.h5ad -o out.h5ad --scheduler gone.json", "scheduler file"),
        ("tune in.h5ad --model sq", "--model 'nonneg' or 'ht'"),
        ("report in.h5ad -o page.html", "no result"),
        ("convert in.h5ad -o out.h5ad", ".zarr"),
        ("convert in.h5ad -o out.zarr --use-raw", "keeps all its matrices"),
        ("tune in.h5ad -o table.txt", ".csv or .tsv"),
        ("project in.h5ad in.h5ad -o in.h5ad", "would overwrite"),
    ],
)
def test_a_mistake_gives_one_message_and_changes_nothing(arguments, cause):
    said = cli(*arguments.split(), ok=False)
    assert said.count("Error:") == 1
    assert cause in said
    assert os.listdir() == ["in.h5ad"]


def test_in_place_and_then_every_table(expected):
    cli("run", "in.h5ad", "--inplace", *SMALL_FLAGS)
    assert_same_fit(ad.read_h5ad("in.h5ad"), expected, 0)
    cli("export", "in.h5ad", "-o", "sets.gmt")
    rows = {
        "genes": 48,
        "programmes": 4,
        "scores": 400,
        "network": 48,
        "associations": 16,
        "enrichment": 16,
        "correlations": 300,
    }
    for table, count in rows.items():
        cli(
            "export",
            "in.h5ad",
            "-o",
            "table.csv",
            "--table",
            table,
            "--obs",
            "cell_type",
            "--gene-sets",
            "sets.gmt",
        )
        assert len(pd.read_csv("table.csv")) == count


def test_convert_then_project_then_report(counts, expected):
    fd.write(expected, "model.h5ad")
    write_h5ad(counts[:100], "first.h5ad"), write_h5ad(counts[100:, ::-1], "second.h5ad")
    cli("convert", "first.h5ad", "second.h5ad", "-o", "both.zarr")
    assert "coverage" in cli("project", "model.h5ad", "both.zarr", "-o", "scores.h5ad")
    assert_same_fit(ad.read_h5ad("scores.h5ad"), expected, 1e-6)
    cli("report", "scores.h5ad", "-o", "page.html", "--groupby", "file")
    with open("page.html", encoding="utf-8") as page:
        assert "scored with that model" in page.read()


def test_plan_reads_no_counts(monkeypatch):
    monkeypatch.delattr(stored, "from_csr")
    said = dict(line.split("  ", 1) for line in cli("plan", "in.h5ad").splitlines())
    assert (said["route"].strip(), said["passes"].strip()) == ("gram", "3")
    assert {"working memory", "scratch space"} <= said.keys()


def test_tune_writes_its_table(counts):
    cli("tune", "in.h5ad", "-n", "2,4,8", "-k", "12", "--n-top-genes", 100, "-o", "tune.csv")
    expected = fd.tl.tune(counts, [2, 4, 8], [12], n_top_genes=100)
    pd.testing.assert_frame_equal(pd.read_csv("tune.csv"), expected)


def test_demo_on_real_and_on_simulated_cells():
    assert "MS4A1" in cli("demo", "--report", "demo.html")
    assert "Recovered 12 of 12" in cli("demo", "--cells", 3000)


def test_names_stay_text_on_the_terminal(counts, expected):
    first, second = fd.get.genes(expected)["gene"][:2]
    counts.var = counts.var.rename(index={first: "[/bold]", second: "\x1b[2J"})
    said = cli("run", write_h5ad(counts, "odd.h5ad"), "-o", "out.h5ad", *SMALL_FLAGS)
    assert "[/bold]" in said
    assert "\x1b" not in said
    np.testing.assert_array_equal(
        ad.read_h5ad("out.h5ad").varm["facet"], fitted(counts).varm["facet"]
    )


def test_messages_keep_a_path_that_looks_like_a_keyword():
    said = cli("run", "in.h5ad", "-o", "gamma=0.2/out.h5ad", "-n", 4, "--gamma", 0.2)
    assert f"Wrote {os.path.abspath('gamma=0.2/out.h5ad')}." in said


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune in.h5ad -n 2 -o table.xlsx", ".csv or .tsv"),
        ("demo --cells 500 -o out.txt", ".h5ad or .zarr"),
        ("demo --cells 500 --report page.txt", ".html"),
    ],
)
def test_a_bad_output_is_refused_before_the_work(arguments, cause):
    (line,) = cli(*arguments.split(), ok=False).splitlines()
    assert cause in line


def test_stacking_keeps_masks_and_drops_each_files_selection(counts):
    counts.layers["counts"], counts.X = counts.X, counts.X.log1p()
    first, second = counts[:100].copy(), counts[100:].copy()
    first.var["highly_variable"] = first.var["marked"] = np.arange(300) < 40
    first = first[:, np.arange(300) != 299].copy()
    paths = write_h5ad(first, "first.h5ad"), write_h5ad(second, "second.h5ad")
    cli("convert", *paths, "-o", "both.zarr", "--layer", "counts")
    both = ad.read_zarr("both.zarr")
    assert (both.X[100:] != counts.layers["counts"][100:]).nnz == 0
    assert "highly_variable" not in both.var
    assert set(fitted(both, mask_var="marked").uns["facet"]["genes"]) <= set(first.var_names[:40])


def test_an_export_never_replaces_what_the_result_came_from(counts):
    counts.to_df().to_csv("counts.csv")
    before = Path("counts.csv").read_bytes()
    cli("run", "counts.csv", "--genes-in", "columns", "-o", "out.h5ad", *SMALL_FLAGS)
    assert "would overwrite" in cli("export", "out.h5ad", "-o", "counts.csv", ok=False)
    assert Path("counts.csv").read_bytes() == before


def test_a_default_report_spares_a_page_of_the_user():
    Path("out.html").write_text("<title>My notebook</title>")
    arguments = "run", "in.h5ad", "-o", "out.h5ad", *SMALL_FLAGS, "--report"
    assert "--overwrite" in cli(*arguments, ok=False)
    assert sorted(os.listdir()) == ["in.h5ad", "out.html"]
    cli(*arguments, "--overwrite")
    cli(*arguments)
    assert "Gene programmes" in Path("out.html").read_text(encoding="utf-8")


def test_a_report_counts_only_the_groups_in_use(counts):
    counts.obs["cell_type"] = counts.obs["cell_type"].cat.add_categories(list(map(str, range(300))))
    cli("run", write_h5ad(counts, "a.h5ad"), "-o", "out.h5ad", *SMALL_FLAGS, "--report")
    assert "cell_type" in Path("out.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("slot", ["obsm", "varm"])
def test_in_place_leaves_another_result_alone(counts, expected, slot):
    del getattr(fitted(counts, key_added="old"), slot)["old"]
    cli("run", write_h5ad(counts, "a.h5ad"), "--inplace", *SMALL_FLAGS)
    assert_same_fit(ad.read_h5ad("a.h5ad"), expected, 0)
    with pytest.raises(fd.FacetError, match=rf"{slot}.'old'. is gone"):
        fd.write(counts, "a.h5ad", inplace=True)


def test_stability_on_too_many_genes_is_refused_before_the_fit(monkeypatch):
    write_h5ad(simulated(50, n_genes=5_001), "wide.h5ad")
    monkeypatch.delattr(stored, "from_csr")
    flags = "--n-top-genes", "all", "--stability"
    assert "at most 5,000 genes" in cli("run", "wide.h5ad", "-o", "out.h5ad", *flags, ok=False)
