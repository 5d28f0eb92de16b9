"""Short names for inputs, safe to use as file names."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence

from facet_dask._storage.location import FILE_SUFFIXES, Location

_SUFFIXES = re.compile(rf"(\.(zarr|{FILE_SUFFIXES}))+$", re.I)


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text).strip("._-")[:150] or "input"


def with_digest(name: str, location: Location) -> str:
    return f"{name}-{hashlib.sha256(repr(location).encode()).hexdigest()[:8]}"


def distinct_names(locations: Sequence[Location]) -> list[str]:
    """Base names; with the folder where those clash, and with a digest where even that does."""
    names = [safe_name(_SUFFIXES.sub("", location.name)) for location in locations]
    for extend in (_with_folder, with_digest):
        uses = Counter(name.casefold() for name in names)
        names = [
            extend(name, location) if uses[name.casefold()] > 1 else name
            for name, location in zip(names, locations, strict=True)
        ]
    return names


def _with_folder(name: str, location: Location) -> str:
    return safe_name(f"{os.path.basename(os.path.dirname(repr(location)))}_{name}")
