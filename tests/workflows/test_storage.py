"""Commands and workers on an object store."""

import json
import sys
from subprocess import DEVNULL

import anndata as ad
import fsspec
import pytest
import zarr
from support import (
    SMALL_FLAGS,
    assert_same_fit,
    cli,
    fitted,
    free_port,
    is_listening,
    running,
    simulated,
    wait_until,
    write_h5ad,
    write_zarr,
)

import facet_dask as fd
from facet_dask._storage.location import Location

SECRET = "dummy-secret-5e1f"


@pytest.fixture(scope="module")
def s3():
    port = free_port()
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
    with running(
        sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, stderr=DEVNULL
    ):
        wait_until(lambda: is_listening(port))
        fs = fsspec.filesystem("s3", **options)
        fs.mkdir("bucket")
        yield fs, options


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_s3_holds_input_and_output(s3, workers, counts, expected, suffix, tmp_path, monkeypatch):
    fs, options = s3
    monkeypatch.chdir(tmp_path)
    {"h5ad": write_h5ad, "zarr": write_zarr}[suffix](counts, f"in.{suffix}")
    fs.put(f"in.{suffix}", f"bucket/{suffix}/in.{suffix}", recursive=True)
    source, target = (f"s3://bucket/{suffix}/{name}.{suffix}" for name in ("in", "out"))
    flags = [*SMALL_FLAGS, "--storage-options", json.dumps(options), "--report"]
    said = cli("run", source, "-o", target, *flags, "-n", 2)
    said += cli("run", source, "-o", target, *flags, "--scheduler", workers.scheduler.address)
    assert_same_fit(fd.read(target, storage_options=options), expected, 0)
    fs.invalidate_cache()
    assert sorted(name.rpartition("/")[2] for name in fs.ls(f"bucket/{suffix}")) == sorted(
        [f"in.{suffix}", f"out.{suffix}", "out.html"]
    )
    fs.get(target, f"copy.{suffix}", recursive=True)
    stored = getattr(ad, f"read_{suffix}")(f"copy.{suffix}")
    assert SECRET not in said + repr(stored.uns) + repr(workers.get_worker_logs())


def test_a_batch_on_s3_notices_a_changed_object(s3, tmp_path, monkeypatch):
    fs, options = s3
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACET_DASK_STORAGE_OPTIONS", json.dumps(options))
    for seed, status in ((0, "fitted"), (None, "skipped"), (1, "fitted")):
        if seed is not None:
            fs.put(write_h5ad(simulated(seed=seed), "a.h5ad"), "bucket/many/a.h5ad")
        assert f"a.h5ad: {status}" in cli(
            "batch", "s3://bucket/many/*.h5ad", "-o", "s3://bucket/results", *SMALL_FLAGS
        )


def test_a_store_without_consolidated_metadata_is_listed(s3, counts, tmp_path):
    fs, options = s3
    counts.layers["twice"] = 2 * counts.X
    ad.io.write_elem(zarr.open_group(tmp_path / "a.zarr", mode="w"), "/", counts)
    fs.put(str(tmp_path / "a.zarr"), "bucket/plain/store", recursive=True)
    found = fd.read("s3://bucket/plain/store", storage_options=options)
    assert found.layers["twice"].compute().sum() == 2 * counts.X.sum()


def test_a_missing_object_is_an_error(s3, counts, tmp_path):
    fs, options = s3
    fd.convert(counts, "s3://bucket/damaged.zarr", storage_options=options)
    fs.rm("bucket/damaged.zarr/X/data/c/0")
    with pytest.raises(fd.FacetError, match=r"X/data in s3://bucket/damaged\.zarr"):
        fitted(fd.read("s3://bucket/damaged.zarr", storage_options=options))


def test_an_object_that_someone_else_has_replaced_is_read_afresh(s3, counts, tmp_path):
    fs, options = s3
    for n_cells in (100, 400):
        fs.put(str(write_h5ad(counts[:n_cells], tmp_path / "a.h5ad")), "bucket/fresh/no-suffix")
        folder = Location.of("s3://bucket/fresh", options)
        assert folder.listing() == ["no-suffix"]
        file = folder / "no-suffix"
        assert file.size() == (tmp_path / "a.h5ad").stat().st_size
        assert (
            fd.read(file.url, storage_options=options).X.compute().sum() == counts[:n_cells].X.sum()
        )
