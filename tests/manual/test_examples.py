"""The examples of the README, the manual and the tutorials run."""

import re
import shlex
import shutil
from pathlib import Path

import anndata as ad
import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from support import cli

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/genes.md",
        "docs/report.md",
        "docs/commands.md",
        "docs/inputs.md",
        "docs/clusters.md",
    ],
)
def test_examples(page, real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("kang.h5ad", "counts.h5ad"):
        shutil.copyfile(real_data / "kang_ifnb_2800.h5ad", name)
    ad.read_h5ad("kang.h5ad").write_zarr("other.zarr")
    examples, names, n_run = (
        re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S),
        {},
        0,
    )
    for language, code in examples:
        if language == "python":
            exec(code, names)
            n_run += 1
        for command in re.findall(r"^facet-dask (.*)", code, re.M):
            cli(*shlex.split(command, comments=True))
            n_run += 1
    assert n_run


def execute(name, folder):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    return NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()


def test_the_first_tutorial(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FACET_DASK_DATA", str(real_data))
    notebook = execute("first_analysis", tmp_path)
    assert len(notebook.cells[1].source.splitlines()) < 15
    assert (tmp_path / "figure.pdf").exists()
    table = pd.read_csv(tmp_path / "supplementary_table.csv")
    roles = {
        gene: table["explained_by"][table["name"].str.contains(gene)].item()
        for gene in ("ISG15", "GNLY")
    }
    assert roles == {"ISG15": "sample", "GNLY": "cell_type"}


def test_the_cluster_tutorial(tmp_path):
    execute("large_file_on_a_cluster", tmp_path)
    assert ad.read_h5ad(tmp_path / "atlas.facet.h5ad").obsm["X_facet"].shape == (30_000, 12)
