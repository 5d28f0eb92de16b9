"""Annotations that no fit needs: odd ones are written somehow, and large ones copied through."""

import datetime
import tracemalloc
import warnings
from pathlib import Path

import anndata as ad
import dask
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, write_h5ad, write_zarr

import facet_dask as fd
from facet_dask.io import _carried

FORMATS = {"h5ad": write_h5ad, "zarr": write_zarr}
NAN = float("nan")
#: Two values of a column, its type, and what a reader should find.
COLUMNS = {
    "date": (["2024-03-01", None], "datetime64[s]", ["2024-03-01T00:00:00", NAN]),
    "day": ([datetime.date(2024, 3, 1)] * 2, object, ["2024-03-01"] * 2),
    "wait": (["1D", "2D"], "timedelta64[s]", ["1 days 00:00:00", "2 days 00:00:00"]),
    "mixed": ([1, "one"], object, ["1", "one"]),
    "alike": ([1, "1"], "category", ["1", "1"]),
    "lists": ([[1, 2], []], object, ["[1, 2]", "[]"]),
    "bins": ([pd.Interval(0, 1), pd.Interval(1, 2)], "category", ["(0, 1]", "(1, 2]"]),
    "nul": (["a\0b", "c"], object, ["a\ufffdb", "c"]),
    "huge": ([2**70, 1], object, [str(2**70), "1"]),
}
LOSSLESS = {
    "flag": ([True, None], object, [True, pd.NA]),
    "whole": ([1, None], object, [1, pd.NA]),
    "share": ([0.5, None], "Float64", [0.5, NAN]),
    "rare": ([0.0, 2.0], "Sparse[float]", [0.0, 2.0]),
    "gaps": (["a", None], "string", ["a", NAN]),
    "empty": ([None, None], object, [NAN, NAN]),
}


def reopen(path):
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path)


@pytest.mark.parametrize(
    ("write", "name"), [(fd.write, "a.h5ad"), (fd.write, "a.zarr"), (fd.convert, "a.zarr")]
)
def test_odd_annotations_are_written_and_named(expected, write, name, tmp_path):
    adata, columns = expected[:2].copy(), COLUMNS | LOSSLESS
    for key, (values, dtype, _) in columns.items():
        adata.obs[key] = pd.Series(values, adata.obs_names, object).astype(dtype)
    for key in ("CD4/CD8", "CD4_CD8", "_index", "..", 7):
        adata.obs[key] = len(adata.obs.columns)
    adata.var_names.name = "programme"  # It is also a column, with other values.
    adata.obsm["a/b"] = pd.DataFrame([[1, 2]] * 2, adata.obs_names, ["x/y", "x/y"])
    adata.uns["made"] = {1: datetime.date(2024, 3, 1), "in": Path("raw"), "by": object()}
    adata.uns["ragged"], adata.uns["pair"] = [[1], [2, 3]], (1, 2)
    before = adata.obs.copy()
    with pytest.warns(fd.FacetWarning) as caught:
        write(adata, tmp_path / name)
    renamed, as_text, left_out = (str(warning.message) for warning in caught)
    stored = reopen(tmp_path / name)
    for key, (_, _, values) in columns.items():
        assert repr(stored.obs[key].tolist()) == repr(values), key
        assert (f"obs[{key!r}]" in as_text) == (key in COLUMNS)
    assert stored.obs.iloc[0, -5:].tolist() == before.iloc[0, -5:].tolist()
    assert stored.obs.columns[-5:].tolist() == ["CD4_CD8_", "CD4_CD8", "_index_", ".._", "7"]
    assert "obs['CD4/CD8'] to 'CD4_CD8_'" in renamed
    assert stored.obsm["a_b"].to_dict("list") == {"x_y": [1, 1], "x_y_": [2, 2]}
    assert stored.var_names.tolist() == adata.var_names.tolist()
    assert stored.var["programme"].tolist() == adata.var["programme"].tolist()
    assert stored.uns["made"] == {"1": "2024-03-01", "in": "raw"}
    assert stored.uns["ragged"].tolist() == ["[1]", "[2, 3]"]
    assert stored.uns["pair"].tolist() == [1, 2]
    assert left_out.endswith(": uns['made']['by'].")
    pd.testing.assert_frame_equal(adata.obs, before)
    np.testing.assert_array_equal(stored.obsm["X_facet"], adata.obsm["X_facet"])


def test_a_command_names_a_column_with_a_slash_once_before_it_fits(counts, expected, tmp_path):
    counts.obs["ratio"] = 1.5
    with h5py.File(write_h5ad(counts, tmp_path / "old.h5ad"), "a") as file:
        file["obs"].move("ratio", "CD4/CD8")
        file["obs"].attrs["column-order"] = ["CD4/CD8"]
    said = cli("run", tmp_path / "old.h5ad", "-o", tmp_path / "out.h5ad", *SMALL_FLAGS)
    assert said.count("CD4/CD8") == 1
    assert said.index("CD4/CD8") < said.index("Fitting")
    assert_same_fit(stored := reopen(tmp_path / "out.h5ad"), expected)
    assert (stored.obs["CD4_CD8"] == 1.5).all()


@pytest.fixture
def laden(counts, monkeypatch):
    """Data with 16 MB of annotations that compress well, of which 100 kB may be loaded."""
    monkeypatch.setattr(_carried, "_PIECE_BYTES", 2**19)
    counts.obsm["X_umap"] = np.full((400, 2), np.nan)
    counts.obsm["wide"] = np.arange(400.0)[:, None].repeat(2_500, axis=1)
    counts.obsp["near"] = sparse.random(400, 400, 0.1, "csr", random_state=0)
    counts.varp["near"] = sparse.random(300, 300, 0.2, "csc", random_state=0)
    image = np.arange(1_000, dtype="f4")[:, None, None] * np.ones((1, 700, 3), "f4")
    counts.uns["spatial"] = {"slide": {"hires": image, "scale": 0.5}}
    with dask.config.set({_carried.LOADED_SETTING: "100kB"}):
        yield counts


def large_parts(adata):
    image = adata.uns["spatial"]["slide"]["hires"]
    return [adata.obsm["wide"], adata.obsp["near"], adata.varp["near"], image]


def assert_same_parts(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (type(one), one.dtype) == (type(other), other.dtype)
        np.testing.assert_array_equal(
            *(v.toarray() if v.ndim == 2 and sparse.issparse(v) else v for v in (one, other))
        )


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_large_annotations_are_copied_through(laden, source, target, tmp_path):
    path, output = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    laden.write_h5ad(path, compression="gzip") if source == "h5ad" else write_zarr(laden, path)
    adata = fitted(fd.read(path))
    assert isinstance(adata.obsm["X_umap"], np.ndarray)
    assert_same_parts([part.compute() for part in large_parts(adata)], large_parts(laden))
    tracemalloc.start()
    fd.write(adata, output)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6e6
    assert sum(f.stat().st_size for f in [output, *output.rglob("*")] if f.is_file()) < 2e6
    stored = reopen(output)
    assert_same_parts(large_parts(stored), large_parts(laden))
    assert stored.uns["spatial"]["slide"]["scale"] == 0.5


@pytest.mark.parametrize("target", FORMATS)
def test_large_annotations_follow_a_choice_of_cells(laden, target, tmp_path):
    chosen = fd.read(write_h5ad(laden, tmp_path / "in.h5ad"))[::3].copy()
    fd.write(chosen, output := tmp_path / f"out.{target}")
    assert_same_parts(large_parts(reopen(output)), large_parts(laden[::3].copy()))


def test_an_annotation_that_changed_on_disk_is_not_copied_and_costs_no_fit(
    laden, expected, tmp_path
):
    adata = fitted(fd.read(path := write_h5ad(laden, tmp_path / "in.h5ad")))
    with h5py.File(path, "r+") as file:
        file["obsm/wide"][...] = laden.obsm["wide"][::-1]
    with pytest.raises(fd.FacetError, match="has changed"):
        adata.obsm["wide"].compute()
    with pytest.warns(fd.FacetWarning, match="Leaving out obsm/wide"):
        fd.write(adata, tmp_path / "out.h5ad")
    assert_same_fit(stored := reopen(tmp_path / "out.h5ad"), expected)
    assert "wide" not in stored.obsm


def test_a_results_embedding_is_the_first_to_be_loaded(expected, tmp_path):
    adata = expected.copy()
    adata.obsm["X_pca"] = np.ones((400, 3), np.float32)
    fd.write(adata, tmp_path / "a.h5ad")
    with dask.config.set({_carried.LOADED_SETTING: adata.obsm["X_facet"].nbytes}):
        stored = fd.read(tmp_path / "a.h5ad")
    assert [key for key, array in stored.obsm.items() if isinstance(array, np.ndarray)] == [
        "X_facet"
    ]
    pd.testing.assert_frame_equal(fd.get.scores(stored), fd.get.scores(expected))


@pytest.mark.parametrize("symbols", [["A", "B"], ["A", "A"]])
def test_an_index_may_repeat_a_column(symbols, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        var = pd.DataFrame({"symbol": symbols}, pd.Index(symbols, name="symbol"))
        fd.write(ad.AnnData(var=var), tmp_path / "a.h5ad")
        stored = reopen(tmp_path / "a.h5ad")
    assert stored.var_names.tolist() == stored.var["symbol"].tolist() == symbols
    assert stored.var_names.name == ("symbol" if "B" in symbols else "symbol_")
