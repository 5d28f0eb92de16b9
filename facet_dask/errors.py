"""What the package raises, warns and logs."""

from __future__ import annotations

import inspect
import logging
import warnings
from collections.abc import Collection
from itertools import islice

logger = logging.getLogger("facet_dask")


class FacetError(ValueError):
    """A problem with the input or the options. The message gives the cause and the remedy."""


class MemoryLimitError(FacetError):
    """The job cannot fit within the memory limit."""


class FacetWarning(UserWarning):
    """The result stands, but there is something that its user should know."""


def warn(message: str) -> None:
    """Issue a `FacetWarning` that points at the caller's own code."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("facet_dask"):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FacetWarning, stacklevel=level)


def format_list(items: Collection[object], limit: int = 5) -> str:
    """List the first few items for a message."""
    shown = ", ".join(map(str, islice(items, limit)))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"
