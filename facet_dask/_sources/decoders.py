"""Decoding a Zarr chunk straight into its place."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numcodecs
import numpy as np
from numpy.typing import NDArray

Decode = Callable[[bytes, NDArray[Any]], None]

_BLOSC, _ZSTD = numcodecs.Blosc(), numcodecs.Zstd()


def decoder(array: Any) -> Decode | None:
    """A decoder for little-endian chunks under at most one compressor, else None."""
    layout: Any = array.serializer.to_dict() if array.serializer else {"name": "bytes"}
    plain = layout["name"] == "bytes" and byte_order(layout) == "<"
    if array.filters or len(array.compressors) > 1 or not plain:
        return None
    if not array.compressors:
        return _copy
    (compressor,) = array.compressors
    name = getattr(compressor, "codec_id", None) or compressor.to_dict()["name"]
    return {"blosc": _blosc, "zstd": _zstd}.get(name)


def byte_order(codec: dict[str, Any]) -> str:
    """NumPy's sign for the order of a `bytes` codec."""
    return ">" if codec.get("configuration", {}).get("endian") == "big" else "<"


def _copy(stored: bytes, out: NDArray[Any]) -> None:
    if len(stored) != out.nbytes:
        raise ValueError("a chunk has the wrong size")
    out[:] = np.frombuffer(stored, out.dtype)


def _blosc(stored: bytes, out: NDArray[Any]) -> None:
    """Blosc trusts its header: it would read past a short input, and leave `out` part filled."""
    decoded_size, _, stored_size = struct.unpack_from("<3I", stored, 4)
    if decoded_size != out.nbytes or stored_size > len(stored):
        raise ValueError("a chunk has the wrong size")
    _BLOSC.decode(stored, out)


def _zstd(stored: bytes, out: NDArray[Any]) -> None:
    """numcodecs accepts an `out` that is too large, so only a frame of its size goes there."""
    if _zstd_frame_size(stored) == out.nbytes:
        _ZSTD.decode(stored, out)
    else:
        _copy(_ZSTD.decode(stored), out)


def _zstd_frame_size(stored: bytes) -> int:
    """The decoded size in the frame's header, or 0 if it states none."""
    flags = stored[4]
    one_segment = flags >> 5 & 1
    start = 6 - one_segment + (0, 1, 2, 4)[flags & 3]
    width = (one_segment, 2, 4, 8)[flags >> 6]
    return int.from_bytes(stored[start : start + width], "little") + 256 * (width == 2)
