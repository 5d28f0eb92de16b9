"""Files that R wrote: see r_files/make.R."""

import gzip
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import facet_dask as fd

FILES = Path(__file__).parent / "r_files"
CELL, GENE = np.ogrid[1:9, 1:7]
COUNTS = pd.DataFrame(
    (GENE * CELL + CELL // 3) % 5,
    [f"c{n}" for n in range(1, 9)],
    ["ACTB", "B2M", "CD3D", "LYZ", "MS4A1", "NKG7"],
)
OBJECTS = ["seurat4", "seurat5", "seurat5_split", "sce"]
MATRICES = ["dgCMatrix.rds", "dgTMatrix.rds", "cells_by_genes.rds", "data_frame.rds"]


def assert_holds(adata, table):
    assert (list(adata.obs_names), list(adata.var_names)) == (list(table.index), list(table))
    np.testing.assert_allclose(adata.X.toarray(), table)


@pytest.mark.parametrize("name", OBJECTS)
def test_counts_and_annotations(name, tmp_path):
    adata = fd.read(FILES / f"{name}.rds")
    assert_holds(adata, COUNTS)
    logged = adata.layers["logcounts" if name == "sce" else "data"]
    np.testing.assert_allclose(logged.toarray(), np.log1p(COUNTS))
    np.testing.assert_array_equal(adata.obsm["X_umap"], np.arange(1, 17).reshape(2, 8).T / 2)
    obs = adata.obs
    assert (list(obs["donor"]), list(obs["donor"].cat.categories)) == (["b", "a"] * 4, ["b", "a"])
    assert list(obs["note"][:2]) == ["naïve", "café"]
    assert obs.iloc[1][["age", "passed", "score", "day"]].tolist() == [2, True, 1, "2024-02-29"]
    assert obs.isna().sum()[lambda n: n > 0].to_dict() == dict.fromkeys(
        ["note", "age", "passed", "score"], 1
    )
    assert name == "sce" or list(obs["ident"]) == ["T"] * 4 + ["B"] * 4
    fd.convert(adata, tmp_path / "a.zarr")
    assert fd.read(tmp_path / "a.zarr").obs["note"].iloc[1] == "café"


@pytest.mark.parametrize("name", OBJECTS)
def test_another_modality_can_be_chosen(name):
    proteins = (COUNTS.iloc[:, :2] + 10).set_axis(["CD4", "CD8"], axis=1)
    assert_holds(fd.read(FILES / f"{name}.rds", modality="adt"), proteins)
    with pytest.raises(fd.FacetError, match="RNA, ADT, and no 'ATAC'"):
        fd.read(FILES / f"{name}.rds", modality="ATAC")


def test_layers_with_other_genes_are_joined_by_name():
    expected = COUNTS[["ACTB", "CD3D", "LYZ", "MS4A1", "NKG7", "B2M"]].copy()
    expected.loc[:"c3", "B2M"] = 0
    assert_holds(fd.read(FILES / "seurat5_merged.rds"), expected)


def test_a_layer_of_antibodies_is_not_counted():
    assert_holds(fd.read(FILES / "seurat5_feature_types.rds"), COUNTS.assign(CD4=0, CD8=0))


def test_without_counts_the_normalised_data_are_taken():
    assert_holds(fd.read(FILES / "seurat4_without_counts.rds"), np.log1p(COUNTS))


def test_an_experiment_with_ranges_and_odd_columns():
    with pytest.warns(fd.FacetWarning, match="Leaving out the column 'nested'"):
        adata = fd.read(FILES / "sce_with_ranges.rds")
    assert_holds(adata, COUNTS)
    assert list(adata.obs["lane"]) == ["x"] * 3 + ["y"] * 5


@pytest.mark.parametrize("name", [*MATRICES, "workspace.RData"])
def test_a_plain_matrix(name):
    assert_holds(fd.read(FILES / name), COUNTS)


@pytest.mark.parametrize("name", ["GSE1.rds.gz", "download"])
def test_a_file_that_was_compressed_again(name, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress((FILES / "seurat5.rds").read_bytes()))
    assert_holds(fd.read(tmp_path / name), COUNTS)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("two_matrices", r"a \(dgCMatrix\), b \(dgCMatrix\)"), ("sce_delayed", "DelayedMatrix")],
)
def test_what_cannot_be_read_is_named(name, cause):
    with pytest.raises(fd.FacetError, match=cause):
        fd.read(FILES / f"{name}.rds")


@pytest.mark.parametrize("name", ["seurat5.rds", "data_frame.rds"])
def test_a_file_that_was_cut_short(name, tmp_path):
    (tmp_path / name).write_bytes((FILES / name).read_bytes()[:-30])
    with pytest.raises(fd.FacetError, match="truncated"):
        fd.read(tmp_path / name)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "facet_dask.io._r_parser", raising=False)
    monkeypatch.setitem(sys.modules, "rdata.parser", None)
    with pytest.raises(fd.FacetError, match=r"facet-dask\[r\]"):
        fd.read(FILES / "seurat5.rds")
