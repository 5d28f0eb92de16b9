"""Damaged input is an error that names it, and never reaches a kernel."""

import os
import subprocess
import sys

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import (
    CONTAINERS,
    any_concerns,
    assert_same_fit,
    fitted,
    simulated,
    with_matrix,
    write_h5ad,
    write_zarr,
)

import facet_dask as fd
from facet_dask._sources.dispatch import as_source

DAMAGE = [
    ("indices", 300 + 2**16),
    ("indices", -1),
    ("indices", 400),
    ("indptr", -5),
    ("indptr", 10**8),
]


@given(st.sampled_from(DAMAGE), st.sampled_from(["csr", "csc"]), st.integers(1, 290))
def test_damaged_structure_in_memory(damage, layout, position):
    adata = simulated()
    adata.X = adata.X.asformat(layout)
    getattr(adata.X, damage[0])[position] = damage[1]
    with pytest.raises(fd.FacetError, match=f"damaged.*{damage[0]}"):
        fitted(adata)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(("array", "value"), DAMAGE)
def test_damaged_structure_on_disk(counts, array, value, layout, tmp_path):
    path = write_h5ad(with_matrix(counts, counts.X.asformat(layout)), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file["X"][array][100] = value
    with pytest.raises(fd.FacetError, match=f"X in .*a.h5ad is damaged.*{array}"):
        fitted(fd.read(path))


@pytest.mark.parametrize("reader", [fd.read, ad.experimental.read_lazy])
@pytest.mark.parametrize("array", ["data", "indices"])
@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ({"zarr_format": 2, "chunks": (999,)}, "3"),
        ({"chunks": (999,)}, "c/3"),
        ({"chunks": (500,), "shards": (2000,)}, "c/3"),
        ({"chunks": (999,), "compressors": zarr.codecs.GzipCodec()}, "c/3"),
    ],
)
@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 40)], ids=["missing", "cut"]
)
def test_a_missing_or_truncated_chunk_names_its_array(
    counts, reader, array, layout, file, harm, tmp_path
):
    store = write_zarr(counts, tmp_path / "a.zarr", **layout)
    harm(store / "X" / array / file)
    with pytest.raises(fd.FacetError, match=f"X/{array} in "):
        fitted(reader(store))


def test_a_missing_chunk_of_offsets_is_found(counts, tmp_path):
    store = write_zarr(counts, tmp_path / "a.zarr", zarr_format=2)
    os.remove(store / "X/indptr/0")
    with pytest.raises(fd.FacetError, match="X/indptr"):
        fd.read(store)


def test_absent_all_zero_chunks_are_valid_in_dense_arrays(counts, tmp_path):
    values = counts.X.toarray()
    values[:100, :100] = 0
    store = write_zarr(with_matrix(counts, values), tmp_path / "a.zarr")
    zarr.create_array(store / "X", data=values, chunks=(100, 100), overwrite=True)
    assert not (store / "X/c/0/0").exists()
    assert_same_fit(fitted(fd.read(store)), fitted(with_matrix(counts, values)))


def test_an_absent_chunk_of_zero_indices_is_valid(counts, tmp_path):
    values = counts.X.toarray()
    values[-1], values[-1, 0] = 0, 3
    adata = with_matrix(counts, sparse.csr_matrix(values))
    store = write_zarr(adata, tmp_path / "a.zarr", chunks=(adata.X.nnz - 1,))
    assert not (store / "X/indices/c/1").exists()
    with any_concerns():
        assert_same_fit(fitted(fd.read(store)), fitted(adata))


@pytest.mark.parametrize("name", ["h5ad", "10x-h5", "loom", "zarr-zip", "tsv-gz", "10x-mtx"])
def test_a_truncated_file_is_named(name, counts, tmp_path):
    CONTAINERS[name](counts, tmp_path)
    path = next(
        p for pattern in ("a.zarr.zip", "a.*", "a/matrix.mtx") for p in tmp_path.glob(pattern)
    )
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(fd.FacetError, match=path.name):
        fitted(fd.read(path, genes_in="rows"))


def test_offsets_past_two_to_the_31(tmp_path):
    """The first cell claims 2³¹ values that are never stored or read."""
    start = 2**31 + 5
    with h5py.File(
        write_h5ad(ad.AnnData(sparse.csr_matrix((3, 4))), tmp_path / "a.h5ad"), "r+"
    ) as file:
        for name, tail in (("data", [7, 70_000, 9]), ("indices", [1, 3, 0]), ("indptr", None)):
            del file["X"][name]
            if tail:
                file["X"].create_dataset(name, (start + 3,), np.int32, chunks=(4096,))[start:] = (
                    tail
                )
        file["X/indptr"] = np.array([0, start, start + 2, start + 3])
    with as_source(fd.read(tmp_path / "a.h5ad").X).open() as read:
        assert read(1, 3).to_scipy(4).toarray().tolist() == [[0, 7, 0, 70_000], [9, 0, 0, 0]]


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_another_process_holds(mode, counts, expected, tmp_path):
    path = write_h5ad(counts, tmp_path / "a.h5ad")
    hold = f"import h5py; f = h5py.File({str(path)!r}, {mode!r}); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        try:
            if mode == "r":
                path.chmod(0o444)
                assert_same_fit(fitted(fd.read(path)), expected)
                path.chmod(0o644)
            else:
                with pytest.raises(fd.FacetError, match=r"a\.h5ad.*Close it"):
                    fd.read(path)
                with pytest.raises(fd.FacetError, match=r"a\.h5ad.*Close it"):
                    fd.write(expected, path)
            with pytest.raises(fd.FacetError, match=r"a\.h5ad.*Close it"):
                fd.write(expected, path, inplace=True)
        finally:
            other.communicate(b"\n")
    assert "facet" not in ad.read_h5ad(path).uns


@pytest.mark.parametrize("name", ["h5ad", "h5ad-csc", "h5ad-dense", "zarr-sharded"])
@pytest.mark.parametrize("cells", [slice(None, None, -1), slice(250)], ids=["sorted", "filtered"])
def test_a_file_that_was_written_anew_must_be_opened_again(counts, name, cells, tmp_path):
    lazy = CONTAINERS[name](counts, tmp_path)
    CONTAINERS[name](counts[cells].copy(), tmp_path)
    for adata in (lazy, lazy[:200].copy()):
        with pytest.raises(fd.FacetError, match="written anew"):
            fitted(adata)


def test_a_file_with_results_added_in_place_stays_open(counts, expected, tmp_path):
    lazy = fd.read(path := write_h5ad(counts, tmp_path / "a.h5ad"))
    fd.write(expected, path, inplace=True)
    assert_same_fit(fitted(lazy), expected, 0)


@pytest.mark.parametrize("shrink", [np.s_[:-1], np.s_[:, :-1]], ids=["rows", "columns"])
def test_dask_chunks_of_another_shape_are_an_error(counts, shrink):
    matrix = da.from_array(counts.X.toarray(), (100, -1)).map_blocks(lambda block: block[shrink])
    with pytest.raises(fd.FacetError, match="shape that it states"):
        fitted(with_matrix(counts, matrix))


def test_verifying_an_unchanged_file_reads_nothing(counts, tmp_path, monkeypatch):
    source = as_source(CONTAINERS["h5ad-dense"](counts, tmp_path).X)
    monkeypatch.delattr(h5py, "File")
    source.verify()
    source.reading_bytes(1000)
