"""Every use of anndata's private API. It has no public way to learn these things."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

#: The function behind the arrays of `read_lazy`, after which Dask names them.
LAZY_READER = "make_dask_chunk"


def view_origin(view: Any) -> tuple[Any, Any, Any]:
    """The AnnData that a view was taken from, and the cells and genes that it selects."""
    cells, genes = (i if isinstance(i, slice) else np.asarray(i) for i in (view._oidx, view._vidx))
    return view._adata_ref, cells, genes


def lazy_reader_origin(task: Any) -> tuple[Any, str] | None:
    """If `read_lazy` made this task: the HDF5 path or Zarr group it reads, and the element."""
    if not (isinstance(task, partial) and getattr(task.func, "__name__", "") == LAZY_READER):
        return None
    holder, name = task.args[:2]
    return (holder, str(name)) if isinstance(holder, Path) else (holder.group, holder.group.path)
