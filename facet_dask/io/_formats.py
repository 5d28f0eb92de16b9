"""Telling an input's format, from the user's word, its name or its first bytes."""

from __future__ import annotations

import re
from typing import Literal, TypeAlias

from facet_dask._storage.location import Location
from facet_dask._storage.text import unpacked
from facet_dask.errors import FacetError, format_list

Format: TypeAlias = Literal[
    "h5ad", "zarr", "10x_h5", "loom", "h5mu", "h5seurat", "mtx", "csv", "tsv", "rds"
]
#: How a file is opened. In an HDF5 file or a Zarr store, the groups then tell the formats apart.
Family: TypeAlias = Literal["groups", "matrix market", "table", "r"]

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("h5ad", "zarr", "10x_h5", "loom", "h5mu", "h5seurat"), "groups"),
    "mtx": "matrix market",
    "csv": "table",
    "tsv": "table",
    "rds": "r",
}
TABLE_SUFFIX = re.compile(r"\.(csv|tsv|txt|tab)(\.gz|\.bz2)?$", re.I)
_SUFFIXES: dict[Family, re.Pattern[str]] = {
    "groups": re.compile(r"\.(h5ad|zarr|zip|h5|loom|h5mu|h5seurat)$", re.I),
    "matrix market": re.compile(r"\.(mtx|tar|tgz)(\.gz)?$", re.I),
    "table": TABLE_SUFFIX,
    "r": re.compile(r"\.(rds|rda|rdata)(\.gz)?$", re.I),
}
_PACKED_SUFFIX = re.compile(r"\.((h5ad|h5|loom)\.(gz|bz2)|xz|zst|7z|rar)$", re.I)
_FOREIGN_SUFFIX = re.compile(r"\.(xlsx?|qs2?|parquet)$", re.I)
# An HDF5 file may start with a block of other content, as an h5mu file does.
_HDF5 = re.compile(rb"(.{512}|.{1024}|.{2048})?\x89HDF", re.S)
_SIGNATURES: dict[Family, re.Pattern[bytes]] = {
    "matrix market": re.compile(rb".{257}ustar", re.S),
    "r": re.compile(rb"(RD[XA]\d\n)?(X\n\0\0\0|A\r?\n)[\x02\x0323]"),
    "table": re.compile(rb"[^\0]*\Z"),
}
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.I)
_HEAD_BYTES = 4096


def family_of(location: Location, format: str | None) -> Family:
    if format is not None:
        if format not in FAMILIES:
            raise FacetError(
                f"`format` must be one of {format_list(FAMILIES, 20)}, not {format!r}."
            )
        return FAMILIES[format]
    if foreign := _FOREIGN_SUFFIX.search(location.name):
        raise FacetError(f"{location} is a {foreign[0]} file. Save it as h5ad, rds or CSV first.")
    if _PACKED_SUFFIX.search(location.name):
        raise _packed(location)
    if location.is_zarr:
        return "groups"
    if location.is_folder:
        return "matrix market"
    by_name = (family for family, suffix in _SUFFIXES.items() if suffix.search(location.name))
    return next(by_name, None) or _by_content(location)


def _by_content(location: Location) -> Family:
    if _HDF5.match(location.head(_HEAD_BYTES)):
        return "groups"
    with location.open_file() as file:
        head = unpacked(file).read(_HEAD_BYTES)
    if _HDF5.match(head):
        raise _packed(location)
    if _WEB_PAGE.match(head):
        raise FacetError(f"{location} is a web page. Give the address that downloads the file.")
    if head.startswith(b"%%MatrixMarket"):
        raise FacetError(
            f"{location} is a Matrix Market file, which names no genes. Save it as matrix.mtx in a "
            "folder with its lists of genes and barcodes."
        )
    for family, signature in _SIGNATURES.items():
        if signature.match(head):
            return family
    raise FacetError(
        f"Cannot tell the format of {location} from its name or its content. If it is one of "
        f"{format_list(FAMILIES, 20)}, say so with `format`."
    )


def _packed(location: Location) -> FacetError:
    return FacetError(f"{location} cannot be read while it is compressed. Unpack it first.")
