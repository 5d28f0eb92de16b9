"""The manual's page on studies and its tutorial run, and find what they say."""

import re
import shlex

import pandas as pd
import pytest
from support import cli
from test_examples import ROOT, execute


@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_the_page_on_studies(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "aml.h5ad").symlink_to(real_data / "vangalen_aml.h5ad")
    (tmp_path / "screen.h5ad").symlink_to(real_data / "papalexi_screen.h5ad")
    page, names = (ROOT / "docs/studies.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert "AML916" in names["adata"].uns["facet"]["carried_by"]
    for command in re.findall(r"^facet-dask (.*)", page, re.M):
        cli(*shlex.split(command))
    assert set(pd.read_csv("table.csv")["level"]) == {"AML"}


def test_the_tutorial_on_many_patients(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FACET_DASK_DATA", str(real_data))
    execute("study_of_many_patients", tmp_path)
    assert (tmp_path / "figure.pdf").exists()
    best = pd.read_csv(tmp_path / "aml_against_healthy.csv").nsmallest(1, "p_value").iloc[0]
    assert {"MKI67", "TOP2A"} & set(best["name"].split("+"))
    assert best["effect"] < 0
    assert best["fdr"] < 0.05
