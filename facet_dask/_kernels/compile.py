"""How kernels are compiled and cached, and the threads that they run on."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from threadpoolctl import ThreadpoolController

from facet_dask._process.allocator import reusing_memory
from facet_dask._process.scope import process_wide
from facet_dask.errors import logger

_Function = TypeVar("_Function", bound="Callable[..., Any]")


def kernel(function: _Function) -> _Function:
    """Compile on first use: serial, without the GIL, and cached on disk where that is possible."""
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    try:
        compiled._cache = _Cache(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        compiled._cache = _NoCache()
    return cast("_Function", compiled)


class _Files(IndexDataCacheFile):
    """One file for each compiled form, named by a digest of all that went into it.

    numba numbers its files through an index, which two processes can corrupt. It also watches
    only a kernel's own source file, and so misses a change to what the kernel calls.
    """

    def load(self, key: object) -> Any:
        with suppress(OSError, EOFError, UnpicklingError):  # Absent, or cut short by a crash.
            return self._load_data(self._name(key))
        _announce("Later runs reuse them.")
        return None

    def save(self, key: object, data: Any) -> None:
        self._save_data(self._name(key), data)

    def _name(self, key: object) -> str:
        inputs = repr((key, self._source_stamp, numba.__version__))
        return self._data_name(int.from_bytes(hashlib.sha256(inputs.encode()).digest()[:10]))


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        sources = _digest_of_sources(Path(inspect.getfile(function)).parent)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, sources)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # A full disk only makes the next run compile again.
            super().save_overload(signature, compiled)


class _NoCache(NullCache):
    def load_overload(self, *_: Any) -> None:
        _announce("Set NUMBA_CACHE_DIR to a writable folder, and later runs reuse them.")


@cache
def _digest_of_sources(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("[!.]*.py")))
    return hashlib.sha256(sources).hexdigest()


@cache
def _announce(outlook: str) -> None:
    logger.info("Compiling kernels for this machine. %s", outlook)


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which must be loaded to be found.

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def kernel_scope() -> Iterator[None]:
    """Hold BLAS to one thread. Its thread count changes the bits, and Dask fills the cores."""
    # Some builds of BLAS have one limit for the process, and others one for each thread.
    with _process_settings(), _blas().limit(limits=1):
        yield


@process_wide
def _process_settings() -> Iterator[None]:
    """Only the thread that set OpenBLAS's limit may lift it, so one thread is kept for both."""
    with ThreadPoolExecutor(1) as keeper, reusing_memory():
        limit = keeper.submit(_blas().limit, limits=1).result()
        try:
            yield
        finally:
            keeper.submit(limit.restore_original_limits).result()
