"""Reading from web servers."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anndata as ad
import numpy as np
import pytest
import zarr
from support import (
    SMALL_FLAGS,
    assert_same_fit,
    cli,
    fitted,
    write_h5ad,
    write_zarr,
)

import facet_dask as fd
from facet_dask._sources.dispatch import as_source
from facet_dask._storage import location

SECRET = "dummy-secret-5e1f"


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    """A web server for `tmp_path` that answers the first request for each chunk with 503."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            file = tmp_path / self.path.split("?")[0].lstrip("/")
            if not file.is_file():
                return self.send_error(404)
            is_count = self.command == "GET" and "/X/" in self.path and "/c/" in self.path
            downloads.extend([self.path] * is_count)
            if is_count and downloads.count(self.path) == 1:
                return self.send_error(503)
            body = file.read_bytes()
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            body = body[int(first) : int(last or len(body)) + 1] if first else body[-int(last) :]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    monkeypatch.setattr(location, "_RETRY_WAITS", (0.01,) * 4)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", downloads
        server.shutdown()


@pytest.mark.parametrize("layout", [{"chunks": (9000,)}, {"chunks": (3000,), "shards": (60_000,)}])
def test_a_passing_503_is_retried(flaky, counts, expected, layout, tmp_path):
    host, downloads = flaky
    write_zarr(counts, tmp_path / "a.zarr", **layout)
    assert_same_fit(fitted(fd.read(f"http://{host}/a.zarr")), expected, 0)
    assert len(downloads) > len(set(downloads))


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr/X/indptr/c/1"])
def test_a_busy_server_is_not_taken_for_a_missing_file(flaky, counts, name, tmp_path, monkeypatch):
    host, _ = flaky
    write_h5ad(counts, tmp_path / "a.h5ad")
    store = write_zarr(counts, tmp_path / "a.zarr", chunks=(9000,))
    layout = {"chunks": (50,), "shards": (200,), "overwrite": True}
    zarr.create_array(store / "X/indptr", data=counts.X.indptr, **layout)
    zarr.consolidate_metadata(store)
    source = as_source(fd.read(f"http://{host}/{name.split('/')[0]}").X)
    respond, refusals = BaseHTTPRequestHandler.send_response, iter([503, 503])

    def busy_twice(handler, status, *rest):
        respond(handler, next(refusals, status) if handler.path == f"/{name}" else status, *rest)

    monkeypatch.setattr(BaseHTTPRequestHandler, "send_response", busy_twice)
    with source.open() as read:
        second_shard = read(200, 399).to_scipy(300).toarray()
    np.testing.assert_array_equal(second_shard, counts.X[200:399].toarray())
    assert not list(refusals)


def test_a_url_that_reads_as_a_pattern_is_not_written(expected):
    fd.write(expected, "memory://results/out1.zarr")
    with pytest.raises(fd.FacetError, match="pattern"):
        fd.write(expected, "memory://results/out[1].zarr")
    assert_same_fit(fd.read("memory://results/out1.zarr"), expected, 0)


def test_credentials_in_a_url_stay_out_of_messages_and_results(flaky, counts, expected, tmp_path):
    host, _ = flaky
    write_h5ad(counts, tmp_path / "a.h5ad")
    (tmp_path / "cut.h5ad").write_bytes(b"not HDF5")
    for name in ("gone.h5ad", "cut.h5ad", "a.h5ad"):
        url = f"http://someone:{SECRET}@{host}/{name}?signature={SECRET}"
        said = cli("run", url, "-o", tmp_path / "out.h5ad", *SMALL_FLAGS, ok=name == "a.h5ad")
        assert SECRET not in said
    assert SECRET.encode() not in (tmp_path / "out.h5ad").read_bytes()
    assert_same_fit(ad.read_h5ad(tmp_path / "out.h5ad"), expected, 0)
    assert SECRET not in cli(
        "plan", "a.h5ad", "--storage-options", f"{{secret: {SECRET}}}", ok=False
    )
