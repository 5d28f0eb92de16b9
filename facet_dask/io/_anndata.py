"""h5ad files and AnnData Zarr stores of every age."""

from __future__ import annotations

import math
from typing import Any

import anndata as ad

from facet_dask._annotated.storing import ALIGNED_SLOTS
from facet_dask._sources.dispatch import lazy_matrix, location_of
from facet_dask._sources.stored import stored_matrix
from facet_dask._storage.location import Location
from facet_dask.errors import FacetError, warn

_LARGEST_LOADED = 256e6


def read_anndata(location: Location, root: Any) -> ad.AnnData:
    def lazy(*names: str) -> Any:
        element = next((root[name] for name in names if name in root), None)
        if element is None:
            return None
        # An HDF5 link can lead to another file, and the element's name is its name there.
        return lazy_matrix(stored_matrix(location_of(element) or location, element))

    if predates_encodings(root):
        parts, raw = _before_encodings(location)
    else:
        parts = {name: _element(location, root, name) for name in ("obs", "var")}
        parts |= {slot: _mapping(location, root, slot) for slot in (*ALIGNED_SLOTS, "uns")}
        raw = {}
        if "raw/X" in root:
            raw = {"var": _element(location, root, "raw/var")}
            raw["varm"] = _mapping(location, root, "raw/varm")
    return ad.AnnData(
        X=lazy("X"),
        layers={name: lazy(f"layers/{name}") for name in root.get("layers", ())},
        raw={**raw, "X": lazy("raw/X", "raw.X")} if raw else None,
        **parts,
    )


def predates_encodings(root: Any) -> bool:
    """Whether the file is from anndata 0.6 or earlier, in which `obs` is one array."""
    return hasattr(root["obs"], "dtype")


def _before_encodings(location: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """The annotations of such a file, which only anndata's own reader knows."""
    if location.remote or location.is_zarr:
        raise FacetError(
            f"{location} is from anndata 0.6 or earlier. Copy it to a local h5ad file."
        )
    backed = ad.read_h5ad(location.url, backed="r")
    try:
        parts = {slot: dict(getattr(backed, slot)) for slot in (*ALIGNED_SLOTS, "uns")}
        raw = {} if backed.raw is None else {"var": backed.raw.var}
        return {"obs": backed.obs, "var": backed.var, **parts}, raw
    finally:
        backed.file.close()


def _element(location: Location, root: Any, name: str) -> Any:
    return location.attempt(lambda: ad.io.read_elem(root[name]), name)


def _mapping(location: Location, root: Any, slot: str) -> dict[str, Any]:
    """A slot's entries. One that the installed libraries cannot read does not stop a fit."""
    entries = {}
    reopens = not (location.remote or location.is_zip)
    for key in root.get(slot, ()):
        name = f"{slot}/{key}"
        try:
            if slot != "uns" and reopens and _is_large_matrix(root[name]):
                entries[key] = ad.experimental.read_elem_lazy(root[name])
            else:
                entries[key] = _element(location, root, name)
        except FacetError as error:
            warn(f"Leaving out {name}. {error}")
    return entries


def _is_large_matrix(element: Any) -> bool:
    encoding = element.attrs.get("encoding-type")
    if encoding not in {"array", "csr_matrix", "csc_matrix"}:
        return False
    values = element if encoding == "array" else element["data"]
    return bool(math.prod(values.shape) * values.dtype.itemsize > _LARGEST_LOADED)
