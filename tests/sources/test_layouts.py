"""Every way in which HDF5 and Zarr lay out an array gives its values, or an error."""

import os
import subprocess
import sys

import anndata as ad
import dask.array as da
import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from dask.blockwise import optimize_blockwise
from scipy import sparse
from support import with_matrix, write_h5ad, write_zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ShardingCodec, TransposeCodec

import facet_dask as fd
from facet_dask._sources import decoders, resident
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.elements import lazy_element
from facet_dask._storage.location import Location

CHUNK = 1000


def values_of(matrix):
    source = as_source(matrix)
    with source.open() as read:
        return read(0, source.shape[0]).to_scipy(source.shape[1]).toarray()


def with_hdf5_data(counts, path, filters=(), stored_type=h5py.h5t.STD_I32LE, unwritten=None):
    """An h5ad whose `X/data` passes through these filters, in this order."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((CHUNK,))
    for name in filters:
        code = getattr(h5py.h5z, f"FILTER_{name.upper()}")
        settings.set_filter(code, h5py.h5z.FLAG_OPTIONAL, (4,) * (name == "deflate"))
    with h5py.File(write_h5ad(counts, path), "r+") as file:
        del file["X/data"]
        space = h5py.h5s.create_simple((counts.X.nnz,))
        data = h5py.Dataset(h5py.h5d.create(file["X"].id, b"data", stored_type, space, settings))
        for chunk, (span,) in enumerate(data.iter_chunks()):
            if chunk != unwritten:
                data[span] = counts.X.data[span].astype(np.int32)
    return path


def padded_integers():
    stored_type = h5py.h5t.STD_I32LE.copy()
    stored_type.set_precision(20)
    stored_type.set_offset(4)
    return stored_type


@pytest.mark.parametrize(
    "filters",
    ["deflate", "shuffle deflate", "deflate shuffle", "deflate fletcher32", "nbit deflate"],
)
@pytest.mark.parametrize(
    "stored_type",
    [h5py.h5t.STD_I32LE, h5py.h5t.IEEE_F64BE, padded_integers()],
    ids=["plain", "big-endian", "padded"],
)
def test_hdf5_filters_and_types(counts, filters, stored_type, tmp_path):
    path = with_hdf5_data(counts, tmp_path / "a.h5ad", filters.split(), stored_type)
    np.testing.assert_array_equal(values_of(fd.read(path).X), counts.X.toarray())


@pytest.mark.parametrize("filters", [[], ["deflate"], ["lzf"]], ids=str)
@pytest.mark.parametrize("last", [False, True])
def test_an_hdf5_chunk_that_was_never_written_is_an_error(counts, filters, last, tmp_path):
    chunk = counts.X.nnz // CHUNK if last else 3
    path = with_hdf5_data(counts, tmp_path / "a.h5ad", filters, unwritten=chunk)
    with pytest.raises(fd.FacetError, match=r"X/data in .*a\.h5ad"):
        values_of(fd.read(path).X)


def test_an_hdf5_chunk_of_stored_zeros_is_valid(counts, tmp_path):
    counts.X.data[CHUNK : 3 * CHUNK] = 0
    path = with_hdf5_data(counts, tmp_path / "a.h5ad")
    np.testing.assert_array_equal(values_of(fd.read(path).X), counts.X.toarray())


@pytest.mark.parametrize("dense", [False, True])
def test_a_link_to_another_hdf5_file_is_followed(counts, dense, tmp_path):
    other = with_matrix(counts, 2 * (counts.X.toarray() if dense else counts.X))
    write_h5ad(other, tmp_path / "other.h5ad")
    with h5py.File(write_h5ad(counts, tmp_path / "a.h5ad"), "r+") as file:
        file["layers/twice"] = h5py.ExternalLink("other.h5ad", "/X")
    layer = fd.read(tmp_path / "a.h5ad").layers["twice"]
    np.testing.assert_array_equal(values_of(layer), 2 * counts.X.toarray())


def sharded(**options):
    codec = ShardingCodec(chunk_shape=(CHUNK,), **options)
    return {"chunks": (4 * CHUNK,), "serializer": codec, "compressors": None}


ZARR_LAYOUTS = {
    "raw": {"compressors": None},
    "blosc": {"compressors": BloscCodec()},
    "checksum": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(0,))]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2 keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "index first": sharded(index_location="start"),
    "index unchecked": sharded(index_codecs=[BytesCodec()]),
    "index big-endian": sharded(index_codecs=[BytesCodec(endian="big"), Crc32cCodec()]),
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 filter": {"zarr_format": 2, "filters": [numcodecs.Shuffle(4)]},
    "v2 no fill": {"zarr_format": 2, "fill_value": None},
}


@pytest.mark.parametrize("name", ZARR_LAYOUTS)
def test_zarr_codecs_keys_and_shards(counts, name, tmp_path):
    store = write_zarr(counts, tmp_path / "a.zarr", **{"chunks": (CHUNK,)} | ZARR_LAYOUTS[name])
    np.testing.assert_array_equal(values_of(fd.read(store).X), counts.X.toarray())


def test_a_missing_chunk_of_indices_is_found_whatever_the_fill_value(counts, tmp_path):
    store = write_zarr(counts, tmp_path / "a.zarr", chunks=(CHUNK,), fill_value=1)
    np.testing.assert_array_equal(values_of(fd.read(store).X), counts.X.toarray())
    (store / "X/indices/c/1").unlink()
    with pytest.raises(fd.FacetError, match="chunk 1 is missing"):
        values_of(fd.read(store).X)


def test_indptr_that_goes_missing_after_opening_is_found(counts, tmp_path):
    store = write_zarr(counts, tmp_path / "a.zarr", chunks=(CHUNK,))
    adata = fd.read(store)
    (store / "X/indptr/c/0").unlink()
    with pytest.raises(fd.FacetError, match="chunk 0 is missing"):
        adata.X.compute()


def test_big_endian_zarr_v2(counts, tmp_path):
    store = write_zarr(counts, tmp_path / "a.zarr", zarr_format=2)
    for name in ("data", "indices", "indptr"):
        swapped = getattr(counts.X, name).astype(">i4")
        zarr.create_array(store / "X" / name, data=swapped, zarr_format=2, overwrite=True)
    np.testing.assert_array_equal(fd.read(store).X.compute().toarray(), counts.X.toarray())


@pytest.mark.parametrize("length", [10, 1000, 100_000, 3_000_000])
def test_the_size_in_a_zstd_header_is_read(length):
    assert decoders._zstd_frame_size(numcodecs.Zstd().encode(bytes(length))) == length


@pytest.mark.parametrize(
    "codec", [None, numcodecs.Zstd(), numcodecs.Blosc(), numcodecs.Blosc(clevel=0)], ids=str
)
@pytest.mark.parametrize("harm", ["cut", "one value"])
def test_a_short_zarr_chunk_is_an_error(counts, codec, harm, tmp_path):
    layout = {"zarr_format": 2, "chunks": (CHUNK,), "compressors": codec}
    store = write_zarr(counts, tmp_path / "a.zarr", **layout)
    file, value = store / "X/data/3", counts.X.data[:1]
    if harm == "cut":
        os.truncate(file, file.stat().st_size - 4)
    else:
        file.write_bytes(codec.encode(value) if codec else value.tobytes())
    with pytest.raises(fd.FacetError, match="X/data in "):
        values_of(fd.read(store).X)


@pytest.mark.parametrize("write", [write_h5ad, write_zarr])
def test_only_an_untouched_array_of_read_lazy_is_read_from_its_file(counts, write, tmp_path):
    path = write(counts, tmp_path / ("a.h5ad" if write is write_h5ad else "a.zarr"))
    lazy = ad.experimental.read_lazy(path).X
    assert as_source(lazy).locations()
    twice = lazy * 2
    graph = optimize_blockwise(twice.dask, [twice.name])
    fused = da.Array(graph, twice.name, twice.chunks, meta=twice)
    np.testing.assert_array_equal(values_of(fused), 2 * counts.X.toarray())


def test_a_backed_file_is_not_confused_with_its_namesake(counts, tmp_path, monkeypatch):
    for folder, factor in (("first", 1), ("second", 2)):
        (tmp_path / folder).mkdir()
        write_h5ad(with_matrix(counts, counts.X * factor), tmp_path / folder / "a.h5ad")
    monkeypatch.chdir(tmp_path / "first")
    backed = ad.read_h5ad("a.h5ad", backed="r")
    monkeypatch.chdir(tmp_path / "second")
    with pytest.raises(fd.FacetError, match=r"a\.h5ad.*Open it again"):
        values_of(backed.X)


@pytest.mark.parametrize("reader", [fd.read, ad.experimental.read_lazy])
@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize("dense", [False, True])
def test_the_input_of_a_subset_is_never_replaced(counts, reader, name, dense, tmp_path):
    adata = with_matrix(counts, counts.X.toarray() if dense else counts.X)
    path = (write_h5ad if name == "a.h5ad" else write_zarr)(adata, tmp_path / name)
    with pytest.raises(fd.FacetError, match="would overwrite the input"):
        fd.write(reader(path)[:100], path, overwrite=True)


@pytest.mark.parametrize("driver", ["stdio", "core"])
def test_a_link_is_followed_under_any_driver(counts, driver, tmp_path):
    write_h5ad(with_matrix(counts, 2 * counts.X), tmp_path / "other.h5ad")
    with h5py.File(path := write_h5ad(counts, tmp_path / "a.h5ad"), "r+") as file:
        file["layers/twice"] = h5py.ExternalLink("other.h5ad", "/X")
    with h5py.File(path, driver=driver) as root:
        layer = lazy_element(Location.of(path), root, "layers/twice")
    np.testing.assert_array_equal(values_of(layer), 2 * counts.X.toarray())


def test_compression_by_a_plugin_of_hdf5(counts, tmp_path):
    """In a new process, where nobody has imported the plugins."""
    path = write_h5ad(counts, tmp_path / "a.h5ad", compression=hdf5plugin.FILTERS["zstd"])
    script = f"""
import sys, facet_dask as fd
sys.modules["hdf5plugin"] = None
try:
    fd.read({str(path)!r})
except fd.FacetError as error:
    print(error)
del sys.modules["hdf5plugin"]
print(int(fd.read({str(path)!r}).X.compute().sum()))
"""
    without, total = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "pip install hdf5plugin" in without
    assert int(total) == counts.X.sum()


def test_wavelets_take_a_matrix_stored_by_column(block_values):
    block_values(3000)
    matrix = sparse.random(300, 64, 0.2, "csc", rng=0) @ sparse.diags(np.arange(64.0))
    by_column, by_row = (fd.ASPCA(basis="haar").fit(m) for m in (matrix.tocsc(), matrix.tocsr()))
    np.testing.assert_allclose(by_column.components_, by_row.components_, atol=1e-6)


@pytest.mark.parametrize("dense", [False, True])
def test_a_slice_is_charged_for_the_chunks_that_it_is_cut_from(
    counts, dense, tmp_path, monkeypatch
):
    adata = with_matrix(counts, counts.X.toarray() if dense else counts.X)
    root = zarr.open_group(write_zarr(adata, tmp_path / "a.zarr"), mode="r")
    source = as_source(ad.experimental.read_elem_lazy(root["X"], chunks=(400, -1))[::100])
    monkeypatch.setattr(resident, "_LARGEST_SAMPLED", 1000)
    monkeypatch.delattr(resident.DaskRows, "_compute")  # The estimate must come before any work.
    assert source.reading_bytes(10**6) >= (adata.X.nbytes if dense else 8 * adata.X.nnz)
