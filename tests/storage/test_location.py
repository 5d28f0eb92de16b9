"""Names, kinds and fingerprints of paths, and opening local files on any file system."""

import errno
import os

import h5py
import numpy as np
import pytest
from support import assert_same_fit, cli, write_h5ad, write_zarr, zipped

import facet_dask as fd
from facet_dask._storage.location import Location


@pytest.mark.parametrize(
    ("url", "shown", "child"),
    [
        ("https://h/a.zarr/?s=x/", "https://h/a.zarr", "https://h/a.zarr/X?s=x/"),
        ("https://me:pw@h/a.zarr#top", "https://h/a.zarr", "https://me:pw@h/a.zarr/X"),
        ("s3://bucket/a.zarr/", "s3://bucket/a.zarr", "s3://bucket/a.zarr/X"),
        ("/what?/a.zarr/", "/what?/a.zarr", "/what?/a.zarr/X"),
    ],
)
def test_the_parts_of_an_address(url, shown, child):
    location = Location.of(url)
    assert (repr(location), location.name, (location / "X").url) == (shown, "a.zarr", child)
    assert (location / "X").parent == location


def test_a_name_is_text_whatever_the_locale_made_of_it():
    assert Location.of("/caf\udcc3\udca9.h5ad").name == "café.h5ad"


def test_without_a_suffix_the_content_tells_the_kind(counts, tmp_path):
    write_h5ad(counts, tmp_path / "file")
    os.rename(zipped(write_zarr(counts, tmp_path / "store")), tmp_path / "archive")
    kinds = {
        name: (location.is_folder, location.is_zarr, location.is_zip)
        for name in ("file", "store", "archive", ".")
        for location in [Location.of(tmp_path / name)]
    }
    assert kinds == {
        "file": (False, False, False),
        "store": (True, True, False),
        "archive": (False, True, True),
        ".": (True, False, False),
    }


def test_the_fingerprint_follows_linked_folders(tmp_path):
    (tmp_path / "a.zarr").mkdir(), (tmp_path / "far").mkdir()
    (tmp_path / "a.zarr" / "data").symlink_to(tmp_path / "far")
    before = Location.of(tmp_path / "a.zarr").fingerprint()
    assert Location.of(tmp_path / "a.zarr").fingerprint() == before
    (tmp_path / "far" / "0").write_text("new")
    assert Location.of(tmp_path / "a.zarr").fingerprint() != before


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
@pytest.mark.parametrize("forced", [False, True], ids=["by default", "locks are forced"])
def test_a_file_system_without_locks(counts, number, forced, tmp_path, monkeypatch):
    path, original = write_h5ad(counts, tmp_path / "a.h5ad"), h5py._hl.files.make_fid

    def without_locks(name, mode, userblock, access, *rest, **options):
        if forced or access.get_file_locking()[0]:
            raise OSError(number, f"Unable to open file (unable to lock file, errno = {number})")
        return original(name, mode, userblock, access, *rest, **options)

    monkeypatch.setattr(h5py._hl.files, "make_fid", without_locks)
    if forced:
        with pytest.raises(fd.FacetError, match=r"no locks\. Set HDF5_USE_FILE_LOCKING=FALSE"):
            fd.read(path)
    else:
        np.testing.assert_array_equal(fd.read(path).X.compute().toarray(), counts.X.toarray())


def test_a_file_that_is_open_without_a_lock(counts, tmp_path):
    with h5py.File(path := write_h5ad(counts, tmp_path / "a.h5ad"), locking=False):
        assert fd.read(path).X.compute().sum() == counts.X.sum()


def test_a_url_that_reads_as_a_pattern_is_not_written(expected):
    fd.write(expected, "memory://results/out1.zarr")
    with pytest.raises(fd.FacetError, match="pattern"):
        fd.write(expected, "memory://results/out[1].zarr")
    assert_same_fit(fd.read("memory://results/out1.zarr"), expected, 0)


def test_mistyped_storage_options_are_not_shown():
    assert "5e1f" not in cli("plan", "a.h5ad", "--storage-options", "{secret: 5e1f}", ok=False)
