"""A web server on 127.0.0.1 that can be told to behave as poor ones do."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from facet_dask._storage import address


class Handler(BaseHTTPRequestHandler):
    """It has no HEAD, like a signed link."""

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        file = server.folder / unquote(path).lstrip("/")
        server.requests.append(path)
        fault = server.fault(path, self.headers.get("Range"))
        if fault == "stall":
            server.closing.wait()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif query != server.query:
            self.send_error(403)
        elif path in server.redirects:
            self.answer(302, b"", {"Location": server.redirects[path]})
        elif file.is_file():
            self.send_file(file, cut=fault == "drop")
        elif file.is_dir() and server.listings:
            names = ["../", "?C=N", *(quote(p.name) + "/" * p.is_dir() for p in file.iterdir())]
            page = "".join(f'<a href="{name}">{name}</a>' for name in names)
            self.answer(200, page.encode(), {"Content-Type": "text/html"})
        else:
            self.send_error(server.absent)

    def send_file(self, file, *, cut):
        body, headers = file.read_bytes(), {"ETag": str(file.stat().st_mtime_ns)}
        if not (self.server.ranges and "Range" in self.headers):
            return self.answer(200, body, headers, cut=cut)
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        everything = range(len(body))
        part = (
            everything[int(first) : int(last or len(body)) + 1]
            if first
            else everything[-int(last) :]
        )
        headers["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{len(body)}"
        return self.answer(206 if part else 416, body[part.start : part.stop], headers, cut=cut)

    def answer(self, status, body, headers, *, cut=False):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    ranges, listings, absent, query = True, False, 404, ""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.requests, self.redirects = folder, [], {}
        self.closing = threading.Event()

    def fault(self, path, byte_range):
        """A status, "drop" or "stall" for a request that is to fail."""

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}" + (self.query and f"?{self.query}")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves `tmp_path`."""
    monkeypatch.setattr(address, "_RETRY_WAITS", (0.001,) * 4)
    with Server(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
