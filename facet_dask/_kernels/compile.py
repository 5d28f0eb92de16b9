"""How kernels are compiled, and the threads that they run on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from threadpoolctl import ThreadpoolController

from facet_dask._process.allocator import reusing_memory
from facet_dask._process.scope import process_wide
from facet_dask.errors import logger

_Function = TypeVar("_Function", bound="Callable[..., Any]")


def kernel(function: _Function) -> _Function:
    """Compile on first use: serial, without the GIL, and cached on disk where that is possible."""
    jit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"contract"})
    try:
        return cast("_Function", jit(cache=True)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        _NOTICE.outlook = "Set NUMBA_CACHE_DIR to a writable folder, and later runs reuse them."
        return cast("_Function", jit()(function))


class _CompileNotice(event.Listener):
    said = False
    outlook = "Later runs reuse them."

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].__module__.startswith("facet_dask"):
            self.said = True
            logger.info("Compiling kernels for this machine. %s", self.outlook)

    def on_end(self, ended: Any) -> None:
        pass


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has its own BLAS, which must be loaded to be found.

    return ThreadpoolController()


_NOTICE = _CompileNotice()


@process_wide
def kernel_scope() -> Iterator[None]:
    """BLAS on one thread: its thread count changes the bits, and Dask already fills the cores."""
    with (
        _blas().limit(limits=1, user_api="blas"),
        event.install_listener("numba:compile", _NOTICE),
        reusing_memory(),
    ):
        yield
