"""Files on a web server give the local values, or an error that names the true cause."""

import logging
import os
import shutil
import traceback

import anndata as ad
import h5py
import numpy as np
import pytest
import zarr
from support import SMALL_FLAGS, assert_same_fit, cli, fitted, write_h5ad, write_zarr, zipped

import facet_dask as fd
from facet_dask._sources.dispatch import as_source
from facet_dask._sources.elements import lazy_element
from facet_dask._storage import address, web
from facet_dask._storage.location import Location

SECRET = "dummy-secret-5e1f"
# A server checks the signature against these very characters.
SIGNED = f"Credential=a%2Fb%7Ec&Signature={SECRET}%3D&path=/"
WRITERS = {
    "a.h5ad": write_h5ad,
    "a.zarr": lambda a, path: write_zarr(a, path, chunks=(9000,), shards=(27_000,)),
    "v2.zarr": lambda a, path: write_zarr(a, path, zarr_format=2, chunks=(9000,)),
    "a.zarr.zip": lambda a, path: zipped(write_zarr(a, path.with_suffix(""))),
}


@pytest.fixture
def annotated(counts):
    counts.layers["twice"] = 2 * counts.X
    counts.obsm["per cent #1"] = np.arange(800.0).reshape(400, 2)
    counts.obs["zeros"] = 0  # Zarr leaves its chunk out.
    return counts


def assert_reads_as(url, expected):
    found = fd.read(url)
    for layer in (None, "twice"):
        ours, theirs = (a.layers[layer] if layer else a.X for a in (found, expected))
        np.testing.assert_array_equal(ours.compute().toarray(), theirs.toarray())
    np.testing.assert_array_equal(found.obsm["per cent #1"], expected.obsm["per cent #1"])
    assert found.obs.to_dict("list") == expected.obs.to_dict("list")


@pytest.mark.parametrize("name", WRITERS)
def test_a_signed_link_without_a_suffix_into_a_closed_bucket(server, annotated, name, tmp_path):
    os.rename(WRITERS[name](annotated, tmp_path / name), tmp_path / "my 123")
    server.query, server.absent = SIGNED, 403
    assert_reads_as(server.url("my 123"), annotated)


def test_a_link_that_leads_to_another(server, annotated, tmp_path):
    write_h5ad(annotated, tmp_path / "a.h5ad")
    server.redirects["/files/123"] = "/a.h5ad"
    assert_reads_as(server.url("files/123"), annotated)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_without_ranges_small_files_are_read_and_large_ones_refused(
    server, annotated, name, tmp_path, monkeypatch
):
    WRITERS[name](annotated, tmp_path / name)
    server.ranges = False
    assert_reads_as(server.url(name), annotated)
    monkeypatch.setattr(web, "_LARGEST_WHOLE", 1000)
    with pytest.raises(fd.FacetError, match=r"does not send parts.*Download it"):
        fd.read(server.url(name))


@pytest.mark.parametrize("ranges", [False, True])
def test_a_file_of_any_size_can_be_read_through(server, ranges, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_bytes(content := bytes(range(256)) * 1000)
    monkeypatch.setattr(web, "_LARGEST_WHOLE", 1000)
    server.ranges = ranges
    location = Location.of(server.url("a.csv"))
    assert (location.size(), location.head(3)) == (len(content), content[:3])
    with location.open_file() as file:
        assert file.read() == content
        file.seek(-5, os.SEEK_END)
        assert file.read(9) == content[-5:]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_without_consolidated_metadata_nothing_is_lost(server, annotated, zarr_format, tmp_path):
    root = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=zarr_format)
    ad.io.write_elem(root, "/", annotated)
    with pytest.raises(fd.FacetError, match="consolidate_metadata"):
        fd.read(server.url("a.zarr"))
    server.listings = True
    assert_reads_as(server.url("a.zarr"), annotated)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize("fault", [503, "drop"])
def test_a_passing_fault_is_retried(server, annotated, name, fault, tmp_path):
    WRITERS[name](annotated, tmp_path / name)
    failed = set()

    def fails_once(*request):
        is_new = request not in failed
        failed.add(request)
        return fault if is_new else None

    server.fault = fails_once
    assert_reads_as(server.url(name), annotated)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [(503, "answered 503.*again later"), (403, "answered 403.*expired"), ("drop", "connection")],
)
def test_a_lasting_fault_is_named(server, counts, name, fault, cause, tmp_path):
    WRITERS[name](counts, tmp_path / name)
    server.query = SIGNED
    opened = fd.read(server.url(name))
    server.fault = lambda *_: fault
    for read in (opened.X.compute, lambda: fd.read(server.url(name))):
        with pytest.raises(fd.FacetError, match=cause) as raised:
            read()
        assert "damaged" not in str(raised.value)
        assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_a_failed_read_is_not_taken_for_a_missing_element(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["padding"] = np.zeros(2**23, np.uint8)
        file.create_group("layers").attrs["long"] = np.zeros(5000)
    server.fault = lambda _, byte_range: None if byte_range.startswith("bytes=0-") else 503
    with pytest.raises(fd.FacetError, match="503"), Location.of(server.url("a.h5")).open() as root:
        root.get("layers")


def test_a_stalled_server_is_announced_and_given_up(server, monkeypatch, caplog):
    monkeypatch.setattr(address, "_QUIET_SECONDS", 0.01)
    server.fault = lambda *_: "stall"
    with (
        caplog.at_level(logging.WARNING),
        pytest.raises(fd.FacetError, match=r"Timeout.*connection"),
    ):
        fd.read(server.url("a.h5ad"), storage_options={"timeout": 0.05})
    assert "Still waiting for http://127.0.0.1" in caplog.text


@pytest.mark.parametrize("absent", [403, 404])
@pytest.mark.parametrize("array", ["data", "indices"])
def test_a_lost_chunk_is_found_while_reading_ahead(server, counts, absent, array, tmp_path):
    os.remove(write_zarr(counts, tmp_path / "a.zarr", chunks=(9000,)) / f"X/{array}/c/2")
    server.absent = absent
    source = as_source(fd.read(server.url("a.zarr")).X)
    with pytest.raises(fd.FacetError, match="chunk 2 is missing"), source.open() as read:
        [read(start, start + 20) for start in range(0, 400, 20)]


@pytest.mark.parametrize("cells", [slice(None), slice(390)], ids=["whole", "sliced"])
def test_a_lost_chunk_behind_a_remote_array_of_anndata(server, counts, cells, tmp_path):
    os.remove(write_zarr(counts, tmp_path / "a.zarr", chunks=(9000,)) / "X/data/c/2")
    matrix = ad.experimental.read_elem_lazy(zarr.open_group(server.url("a.zarr"), mode="r")["X"])
    with pytest.raises(fd.FacetError, match="chunk 2 is missing"):
        fitted(ad.AnnData(matrix[cells]))


def test_a_link_to_another_file_is_not_followed_into_this_one(server, counts, tmp_path):
    with h5py.File(write_h5ad(counts, tmp_path / "a.h5ad"), "r+") as file:
        file["layers/other"] = h5py.ExternalLink("other.h5ad", "/X")
    location = Location.of(server.url("a.h5ad"))
    with location.open() as root, pytest.raises(fd.FacetError, match="links to another file"):
        lazy_element(location, root, "layers/other")


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_a_file_that_was_written_anew_is_noticed(server, counts, name, tmp_path):
    WRITERS[name](counts, tmp_path / name)
    source = as_source(fd.read(server.url(name)).X)
    server.requests.clear()
    source.verify()
    assert len(server.requests) <= 2
    WRITERS[name](counts[::-1].copy(), tmp_path / name)
    with pytest.raises(fd.FacetError, match="written anew"):
        source.verify()


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
def test_run_needs_no_listing_and_keeps_no_secret(server, counts, expected, name, tmp_path):
    WRITERS[name](counts, tmp_path / name)
    (tmp_path / "cut.h5ad").write_bytes(b"not HDF5")
    server.query, server.absent = SIGNED, 403
    for tried in ("gone.h5ad", "cut.h5ad", name):
        url = server.url(tried).replace("//", f"//someone:{SECRET}@", 1)
        said = cli("run", url, "-o", tmp_path / "out.h5ad", *SMALL_FLAGS, ok=tried == name)
        assert SECRET not in said
    assert SECRET.encode() not in (tmp_path / "out.h5ad").read_bytes()
    assert_same_fit(ad.read_h5ad(tmp_path / "out.h5ad"), expected, 0)


def test_a_listing_has_the_names_in_the_folder_alone(server, tmp_path):
    (tmp_path / "a" / "deeper").mkdir(parents=True)
    (tmp_path / "a" / "50% é.tsv").write_text("x")
    server.query = SIGNED
    folder = Location.of(server.url("a/"))
    assert folder.listing() is None
    server.listings = True
    assert folder.listing() == ["50% é.tsv", "deeper"]
    file = folder / "50% é.tsv"
    assert (file.name, file.head(), file.parent) == ("50% é.tsv", b"x", folder)
    assert (folder.is_folder, folder.is_zarr, file.is_folder) == (True, False, False)
    shutil.rmtree(tmp_path / "a")
    assert not file.exists()
