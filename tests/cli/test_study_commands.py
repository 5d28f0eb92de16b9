"""The commands of a study."""

import numpy as np
import pandas as pd
import pytest
from support import cli

import facet_dask as fd


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def result(expected):
    adata = expected.copy()
    adata.obs["donor"] = np.arange(adata.n_obs) % 6
    adata.obs["dose"] = adata.obs["donor"] % 3
    fd.write(adata, "result.h5ad")
    return adata


def test_compare_writes_the_table_of_the_library_and_a_figure(result, tmp_path):
    flags = "--condition dose --sample donor --reference 0 --within cell_type --no-moderate"
    said = cli("compare", "result.h5ad", *flags.split(), "-o", "out.csv", "--figure", "out.pdf")
    table = fd.tl.compare(
        result, "dose", sample="donor", reference=0, within="cell_type", moderate=False
    )
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", dtype={"level": str}), table)
    assert "unpaired" in said
    assert table["name"][table["p_value"].idxmin()] in said
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sample patient", "--sample names the column 'patient'"),
        ("--sample donor --min-cells 500", "lower --min-cells"),
        ("--sample donor -o result.h5ad", "must end in .csv"),
        ("--sample donor --figure result.h5ad", "must end in .png"),
    ],
)
def test_mistakes_of_compare_are_told_in_its_flags(result, flags, message):
    assert message in cli("compare", "result.h5ad", "--condition", "dose", *flags.split(), ok=False)
