"""A path or URL: its parts, its file system, and reading from it without showing a secret."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from urllib.parse import quote, unquote

import fsspec

from facet_dask._storage.credentials import bare_urls, scrubbed
from facet_dask._storage.failures import explained, may_pass
from facet_dask.errors import FacetError, logger

_T = TypeVar("_T")
_RETRY_WAITS = (0.2, 0.8, 3.2, 6.4)
_QUIET_SECONDS = 10
_URL = re.compile(r"[A-Za-z][\w+.-]+://")
_WEB_URL = re.compile(r"(https?://[^?#]*?)/*(?:\?([^#]*))?(?:#.*)?$", re.I | re.S)
_OBJECT_STORES = ("s3://", "s3a://", "gs://", "gcs://")
_thread = threading.local()


def as_text(path: str, errors: str = "replace") -> str:
    """A name from the file system as real text, whatever the locale made of its bytes."""
    return path.encode(errors="surrogateescape").decode(errors=errors)


@dataclass(frozen=True, repr=False)
class Address:
    """An absolute path or a URL, with its fsspec options. It prints without credentials."""

    url: str
    storage_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            os.fsencode(self.url)
        except UnicodeEncodeError:  # Under an ASCII locale, files still have UTF-8 names.
            if not self.remote:
                name = os.fsdecode(self.url.encode(errors="surrogateescape"))
                object.__setattr__(self, "url", name)

    @classmethod
    def of(
        cls, path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> Self:
        url = os.fspath(path).removeprefix("file://")
        if not _URL.search(url):
            url = os.path.abspath(os.path.expanduser(url))  # Workers may be in another folder.
        whole = cls(url, dict(storage_options or {}))
        return whole._at(whole._path.rstrip("/") or url)

    def __repr__(self) -> str:
        return bare_urls(self._path) if self.remote else as_text(self.url)

    def __truediv__(self, name: str) -> Self:
        return self._at(f"{self._path.rstrip('/')}/{quote(name) if self.is_web else name}")

    @property
    def parent(self) -> Self:
        return self._at(os.path.dirname(self._path))

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(unquote(repr(self)) if self.is_web else repr(self))

    @property
    def remote(self) -> bool:
        return not os.path.isabs(self.url)

    @property
    def is_web(self) -> bool:
        return bool(_WEB_URL.match(self.url))

    @property
    def _path(self) -> str:
        return web[1] if (web := _WEB_URL.match(self.url)) else self.url

    @property
    def _query(self) -> str:
        return web[2] or "" if (web := _WEB_URL.match(self.url)) else ""

    def _at(self, path: str) -> Self:
        """Another path, with this one's query and options."""
        return type(self)(f"{path}?{self._query}" if self._query else path, self.storage_options)

    def filesystem(self, *, zarr: bool = False) -> tuple[Any, str]:
        """An fsspec file system, and this path in it. `zarr` says that it is a store's root."""
        options = dict(self.storage_options)
        if not self.remote:  # Not through the URL parser, to which "::" has a meaning.
            return fsspec.filesystem("file"), self.url
        if self.is_web:
            from facet_dask._storage.web import WebFileSystem

            return WebFileSystem(self._query, self._path if zarr else "", **options), self._path
        if self.url.startswith(_OBJECT_STORES):
            options["use_listings_cache"] = False  # It would hide what others have written since.
        return fsspec.core.url_to_fs(self.url, **options)

    def attempt(self, read: Callable[[], _T], element: str = "") -> _T:
        """Read, with back-off if the storage is remote, and explain a failure."""
        waits = iter(_RETRY_WAITS if self.remote else ())
        with self._announcing_delay():
            while True:
                try:
                    return read()
                except (FacetError, MemoryError):
                    raise
                except Exception as error:  # Each storage library and codec has its own types.
                    if not may_pass(error) or (wait := next(waits, None)) is None:
                        what = f"{element.strip('/')} in {self}" if element else repr(self)
                        raise explained(error, what, self.scrub(str(error))) from None
                time.sleep(wait)

    @contextmanager
    def _announcing_delay(self) -> Iterator[None]:
        """Say what is taking so long, once for attempts that lie within each other."""
        if not self.remote or getattr(_thread, "is_timed", False):
            yield
            return
        timer = threading.Timer(_QUIET_SECONDS, logger.warning, ["Still waiting for %s.", self])
        timer.daemon = _thread.is_timed = True
        try:
            timer.start()
            yield
        finally:
            _thread.is_timed = False
            timer.cancel()

    def scrub(self, text: str) -> str:
        """Remove this address's credentials from a library's message."""
        return scrubbed(text, self.url if self.remote else "", self.storage_options)
