"""Starting a process that will do nothing but our work. This module needs no heavy library."""

import atexit
import gc
import multiprocessing
import os
import threading
from functools import cache
from importlib import import_module


@cache
def load_libraries() -> None:
    """Import the heavy libraries, and keep the garbage collector away from their objects.

    They live as long as the process. Searching them for garbage, as they are made and again at
    exit, takes longer than a small fit.
    """
    gc.disable()
    try:
        import_module("facet_dask._workflows.run")
    finally:
        gc.freeze()
        gc.enable()
    atexit.register(gc.freeze)  # numba imports much more when the first kernel runs.


def start_child() -> None:
    """Prepare a worker process, which must not outlive a parent that is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    load_libraries()
