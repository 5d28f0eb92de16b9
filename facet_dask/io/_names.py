"""Short names for inputs, safe to use as file names."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from facet_dask._storage.location import FILE_SUFFIXES, Location

_SUFFIXES = re.compile(rf"(\.(zarr|rda|rdata|{FILE_SUFFIXES}))+$", re.I)
_MAX_BYTES = 150  # File systems allow 255, and suffixes and drafts add to the name.


def safe_name(text: str) -> str:
    """Letters of any script, with their accents in one spelling, digits, and `_.+-`."""
    composed = unicodedata.normalize("NFC", text)
    kept = (c if unicodedata.category(c)[0] in "LMN" or c in "_.+-" else " " for c in composed)
    name = "_".join("".join(kept).split()).strip("._-")
    return name.encode()[:_MAX_BYTES].decode(errors="ignore") or "input"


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
    return safe_name(f"{location.parent.name}_{name}")
