"""h5ad files and AnnData Zarr stores of every age."""

from __future__ import annotations

from collections.abc import MutableMapping
from functools import partial
from typing import Any

import anndata as ad
import pandas as pd

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._sources.elements import lazy_element
from facet_dask._storage.failures import ServerError
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, warn
from facet_dask.io._annotations import members, numbers_only, optional, read_element, read_frame
from facet_dask.io._carried import Annotations


def read_anndata(location: Location, root: Any) -> ad.AnnData:
    """The AnnData in a group, which need not be the top of its file."""

    def lazy(*names: str) -> Any:
        name = next((name for name in names if name in root), None)
        return None if name is None else lazy_element(location, root, name)

    def frame(name: str) -> pd.DataFrame:
        return location.attempt(lambda: read_frame(location, root[name]), name)

    if predates_encodings(root):
        (parts, raw_var), slots = _before_encodings(location), ["layers"]
    else:
        parts, slots = {"obs": frame("obs"), "var": frame("var")}, ["layers", *ALIGNED_SLOTS, "uns"]
        raw_var = frame("raw/var") if "raw/X" in root else None
    raw = None if raw_var is None else {"X": lazy("raw/X", "raw.X"), "var": raw_var}
    adata = ad.AnnData(lazy("X"), raw=raw, **parts)
    annotations = Annotations(location, root, partial(read_element, location))
    for slot in slots:
        _fill(location, root, slot, getattr(adata, slot), annotations)
    if raw:
        _fill(location, root, "raw/varm", adata.raw.varm, annotations)
    return adata


def predates_encodings(root: Any) -> bool:
    """Whether the file is from anndata 0.6 or earlier, in which `obs` is one array."""
    return hasattr(root["obs"], "dtype")


def _before_encodings(location: Location) -> tuple[dict[str, Any], pd.DataFrame | None]:
    """The annotations of such a file, which only anndata's own reader knows."""
    if location.remote or location.is_zarr:
        raise FacetError(
            f"{location} is from anndata 0.6 or earlier. Copy it to a local h5ad file."
        )
    backed = ad.read_h5ad(location.url, backed="r")
    try:
        parts = {slot: dict(getattr(backed, slot)) for slot in (*ALIGNED_SLOTS, "uns")}
        raw_var = None if backed.raw is None else backed.raw.var
        return {"obs": backed.obs, "var": backed.var, **parts}, raw_var
    finally:
        backed.file.close()


def _fill(
    location: Location,
    root: Any,
    slot: str,
    entries: MutableMapping[str, Any],
    annotations: Annotations,
) -> None:
    """Add a slot's entries. A fit needs none unless it asks, so even a damaged one is left out."""

    def add(name: str, path: str) -> None:
        with optional(location, f"{slot}/{name}"):
            if slot == "layers":
                entries[name] = numbers_only(lazy_element(location, root, path))
            else:
                entries[name] = annotations.read(path)

    for name, key in members(root[slot]).items() if slot in root else ():
        try:
            location.attempt(partial(add, name, f"{slot}/{key}"), f"{slot}/{name}")
        except ServerError:
            raise
        except FacetError as error:
            warn(f"Leaving out {slot}/{name}. {error}")
