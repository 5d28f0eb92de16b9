"""Zarr leaves out chunks that hold only the fill value. Those are valid, and lost ones are not."""

import os

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import sparse
from support import assert_same_fit, fitted, with_matrix, write_h5ad, write_zarr

import facet_dask as fd
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.elements import check_complete
from facet_dask._storage.location import Location


def with_short_indptr_chunks(adata, path):
    write_zarr(adata, path)
    zarr.create_array(path / "X/indptr", data=adata.X.indptr, chunks=(50,), overwrite=True)
    return path


@pytest.mark.parametrize("n_empty", [49, 99, 170, 399])
def test_offsets_over_empty_rows_may_be_absent(counts, n_empty, tmp_path):
    values = counts.X.toarray()
    values[:n_empty] = 0
    adata = with_matrix(counts, sparse.csr_matrix(values))
    store = with_short_indptr_chunks(adata, tmp_path / "a.zarr")
    assert not (store / "X/indptr/c/0").exists()
    np.testing.assert_array_equal(fd.read(store).X.compute().toarray(), values)


@pytest.mark.parametrize("chunk", [0, 3, 8])
def test_any_lost_chunk_of_offsets_is_found(counts, chunk, tmp_path):
    store = with_short_indptr_chunks(counts, tmp_path / "a.zarr")
    os.remove(store / f"X/indptr/c/{chunk}")
    with pytest.raises(fd.FacetError, match=r"X.* in .*a\.zarr is damaged"):
        fd.read(store)


def test_a_layer_that_only_the_last_sample_has(counts, tmp_path):
    others = ad.AnnData(sparse.eye(300_000, 300, dtype=np.float32, format="csr"), var=counts.var)
    counts.layers["spliced"] = counts.X
    ad.concat([others, counts], join="outer").write_zarr(tmp_path / "a.zarr")
    layer = fd.read(tmp_path / "a.zarr").layers["spliced"].compute()
    assert layer.nnz == counts.X.nnz
    np.testing.assert_array_equal(layer[300_000:].toarray(), counts.X.toarray())


def stored_labels(labels, path, zarr_format=3):
    """A function that checks a table with this column, in chunks of 100."""
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    table = pd.DataFrame({"label": labels}, index=np.arange(len(labels)).astype(str))
    layout = {"chunks": (100,), "shards": (100,) if zarr_format == 3 else None}
    ad.io.write_elem(root, "obs", table, dataset_kwargs=layout)
    return lambda: check_complete(Location.of(path), root["obs"])


def runs(*lengths):
    return pd.Categorical(np.repeat(list("abcd")[: len(lengths)], lengths))


SHUFFLED = pd.Categorical(np.random.default_rng(0).choice(list("abc"), 400))


@pytest.mark.parametrize(
    "labels",
    [runs(400), runs(200, 200), runs(250, 150), runs(150, 250)[::-1]],
    ids=["constant", "equal halves", "first", "last"],
)
def test_a_run_of_the_first_label_may_be_absent(labels, tmp_path):
    check = stored_labels(labels, tmp_path / "a.zarr", zarr_format=2)
    assert len(list(tmp_path.glob("a.zarr/obs/label/codes/[0-9]"))) < 4
    check()


@pytest.mark.parametrize(
    ("labels", "chunk"),
    [(SHUFFLED, 0), (SHUFFLED, 3), (runs(250, 150), 3), (runs(50, 350), 2)],
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_lost_chunk_of_labels_is_found(labels, chunk, zarr_format, tmp_path):
    check = stored_labels(labels, tmp_path / "a.zarr", zarr_format)
    check()
    os.remove(tmp_path / "a.zarr/obs/label/codes" / ("c" if zarr_format == 3 else "") / str(chunk))
    with pytest.raises(fd.FacetError, match=f"obs/label/codes in .* has no chunk .*{chunk}"):
        check()


def test_a_column_that_may_have_lost_its_only_chunk_cannot_be_used(counts, expected, tmp_path):
    counts.obs["batch"] = SHUFFLED
    os.remove(write_zarr(counts, tmp_path / "a.zarr") / "obs/batch/codes/c/0")
    with pytest.warns(fd.FacetWarning, match=r"obs/batch.*may be lost"):
        adata = fd.read(tmp_path / "a.zarr")
    with pytest.raises(fd.FacetError, match="batch"):
        fitted(adata, batch_key="batch")
    assert_same_fit(fitted(adata), expected, 0)


@pytest.mark.parametrize("names", ["_index", "label/categories"])
def test_lost_names_are_found(names, tmp_path):
    check = stored_labels(SHUFFLED, tmp_path / "a.zarr")
    os.remove(next((tmp_path / "a.zarr/obs" / names).rglob("0")))
    with pytest.raises(fd.FacetError, match=f"obs/{names}"):
        check()


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize(
    "change", [lambda x: x[:390], lambda x: x[:, 5:], lambda x: x * 2], ids=["cells", "genes", "x2"]
)
def test_a_lost_chunk_behind_a_changed_lazy_array(counts, layout, change, tmp_path):
    adata = with_matrix(counts, counts.X.asformat(layout))
    store = write_zarr(adata, tmp_path / "a.zarr", chunks=(9000,))
    matrix = change(ad.experimental.read_lazy(store).X)
    source = as_source(matrix)
    with source.by_rows(10**6, 1) as rows, rows.open() as read:
        found = read(0, source.shape[0]).to_scipy(source.shape[1])
    np.testing.assert_array_equal(found.toarray(), change(counts.X.toarray()))
    os.remove(store / "X/data/c/2")
    with pytest.raises(fd.FacetError, match="chunk 2 is missing"):
        fitted(ad.AnnData(matrix))


@pytest.mark.parametrize("reader", [fd.read, ad.experimental.read_lazy])
def test_values_that_are_sliced_away_are_not_judged(counts, expected, reader, tmp_path):
    bad = with_matrix(counts[:1], counts.X[:1] * np.float32("nan"))
    path = write_h5ad(ad.concat([bad, counts], index_unique="-"), tmp_path / "a.h5ad")
    assert_same_fit(fitted(with_matrix(counts, reader(path).X[1:])), expected)
