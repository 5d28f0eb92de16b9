"""Web servers as they really behave: signed links, no HEAD, no listings, no ranges, stalls.

Only `Location.filesystem` imports this, as aiohttp is optional.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from html import unescape
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem
from fsspec.spec import AbstractBufferedFile

from facet_dask._storage.containers import ZARR_MARKERS
from facet_dask._storage.failures import NoRangesError
from facet_dask._storage.scratch import scratch_folder

_STALL_SECONDS = 30
# From a server without ranges, a file up to this size is fetched whole for each part of it.
_LARGEST_WHOLE = 2**25
_LINK = re.compile(r"""href=["']([^"']+)""", re.I)
_STRAY_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_ALLOWED_IN_PATHS = "%/:@!$&'()*+,;="


class WebFileSystem(HTTPFileSystem):
    """Paths are URLs without a query, so that names can be joined to them.

    `query` is added to every request. `zarr_root` is the store that the paths lie in, if any.
    """

    def __init__(self, query: str = "", zarr_root: str = "", **options: Any) -> None:
        # A slow download is fine, but a silent one is not.
        limit = options.get("client_kwargs", {}).get("timeout")
        limit = options.pop("timeout", limit or _STALL_SECONDS)
        if not isinstance(limit, aiohttp.ClientTimeout):
            limit = aiohttp.ClientTimeout(sock_connect=limit, sock_read=limit)
        super().__init__(timeout=limit, **options)
        self._query, self._zarr_root = query, zarr_root

    def encode_url(self, url: str) -> yarl.URL:
        """Escape only what must be: any other change would void a signature."""
        scheme, host, path = re.split(r"://([^/]*)", url, maxsplit=1)
        path = quote(_STRAY_PERCENT.sub("%25", path), _ALLOWED_IN_PATHS)
        query = "?" + quote(self._query, _ALLOWED_IN_PATHS + "?[]") if self._query else ""
        return yarl.URL(f"{yarl.URL(f'{scheme}://{host}')}{path}{query}", encoded=True)

    @asynccontextmanager
    async def _request(self, url: str, byte_range: str = "") -> AsyncIterator[Any]:
        """A GET, which is all that a signed link allows."""
        options = dict(self.kwargs)
        if byte_range:
            ours = {"Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
            options["headers"] = {**options.get("headers", {}), **ours}
        session = await self.set_session()
        async with session.get(self.encode_url(url), **options) as response:
            yield response

    async def _status(self, url: str) -> int:
        async with self._request(url, "0-0") as response:
            if response.status >= 500 or response.status == 429:
                response.raise_for_status()
            return int(response.status)

    async def _hides_absence(self) -> bool:
        """Whether 403 means "no such file" here, as in a bucket that forbids listings."""
        root = self._zarr_root
        if not root or await self._status(f"{root}/no-such-file") != 403:
            return False
        return min([await self._status(f"{root}/{name}") for name in ZARR_MARKERS]) < 300

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        first = start or 0
        if first == end:
            return b""
        byte_range = str(first) if first < 0 else f"{first}-{end - 1 if end else ''}"
        async with self._request(url, byte_range if first or end else "") as response:
            if response.status == 416:  # The range starts past the end.
                return b""
            if response.status != 403:
                self._raise_not_found_for_status(response, url)
                return await _part(response, first, end)
        if await self._hides_absence():
            raise FileNotFoundError(url)
        self._raise_not_found_for_status(response, url)
        raise AssertionError

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        async with self._request(url, "0-0") as response:
            if response.status == 416:
                return {"name": url, "type": "file", "size": 0, "partial": False}
            self._raise_not_found_for_status(response, url)
            headers, partial = response.headers, response.status == 206
            is_folder = response.url.path.endswith("/") and not url.endswith("/")
        total = headers.get("Content-Range", "").rpartition("/")[2]
        if partial and not total.isdigit():
            async with self._request(url) as response:
                self._raise_not_found_for_status(response, url)
        return {
            "name": url,
            "type": "directory" if is_folder else "file",
            "size": int(total) if total.isdigit() else response.content_length,
            "partial": partial and "Content-Encoding" not in headers,
            **{name: headers[name] for name in ("ETag", "Last-Modified") if name in headers},
        }

    async def _ls_real(self, url: str, detail: bool = True, **_: Any) -> list[Any]:
        """The links of the folder's page that lead straight into it."""
        url = url.rstrip("/")
        async with self._request(f"{url}/") as response:
            self._raise_not_found_for_status(response, url)
            is_page = response.content_type == "text/html"
            page = await response.text(errors="replace") if is_page else ""
        folder, entries = response.url.path.rstrip("/") + "/", {}
        for link in _LINK.findall(page):
            with suppress(ValueError):  # Not a URL.
                path = unquote(urlsplit(urljoin(quote(folder), unescape(link))).path)
                name, slash, deeper = path.removeprefix(folder).partition("/")
                if path.startswith(folder) and name and not deeper:
                    entries[f"{url}/{name}"] = "directory" if slash else "file"
        found = [{"name": name, "type": kind, "size": None} for name, kind in entries.items()]
        return found if detail else sorted(entries)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb":
            raise PermissionError("a web server can only be read")
        info, repeated = self.info(path), options.pop("repeated", False)
        if info["partial"] and info["size"]:
            return AbstractBufferedFile(self, path, size=info["size"], **options)
        if repeated and (info["size"] or 0) > _LARGEST_WHOLE:
            raise NoRangesError("the server does not send parts of files")
        with ExitStack() as stack:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch_folder()))
            self.get_file(path, copy)
            copy.seek(0)
            stack.pop_all()
        return copy


async def _part(response: Any, start: int, end: int | None) -> bytes:
    """The bytes that were asked for, whether or not the server kept to the range."""
    if response.status == 206 or not (start or end):
        return await response.read()
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if end and len(body) >= end:
            break
        if start and len(body) > _LARGEST_WHOLE:
            raise NoRangesError("the server does not send parts of files")
    return bytes(body[start:end])
