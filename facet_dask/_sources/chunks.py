"""Reading the long one-dimensional arrays of a sparse matrix, at the speed of the codec.

h5py decodes under a global lock, and zarr copies each chunk several times and reads a missing
one as zeros. So for the usual layouts the stored bytes go straight to the codec, on the calling
thread. Any other layout is decoded by the library.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import deflate
import numcodecs
import numpy as np
from numpy.typing import NDArray

from facet_dask._kernels.block import damaged
from facet_dask._sources.decoders import byte_order, decoder
from facet_dask._storage.failures import ABSENT_FILE
from facet_dask._storage.location import Location

MayBeFilled = Callable[[slice, Any], bool]

_ABSENT = np.iinfo(np.uint64).max
# Latency, not the codec, limits remote reads, so they run this far ahead.
_REMOTE_READ_AHEAD = 2**23


class ChunkReader(ABC):
    """Reads rising ranges, and decodes each chunk once however the ranges cut it."""

    def __init__(self, array: Any, location: Location) -> None:
        self._array, self._location = array, location
        self._name = f"{array.name.strip('/')} in {location}"
        self.size, self._chunk = array.shape[0], (array.chunks or (1,))[0]
        self._held_from, self._held = 0, np.empty(0, array.dtype)
        #: Reading ahead stops here.
        self.horizon: int = self.size

    def read(self, start: int, stop: int, *, ahead: bool = True) -> NDArray[Any]:
        """The values in a range. `ahead` says that the following ones will be wanted too."""
        if not 0 <= start <= stop <= self.size:
            raise damaged(self._name, "the indptr leads outside it")
        held = self._held[start - self._held_from :] if start >= self._held_from else self._held[:0]
        if len(held) < stop - start:
            origin = start if len(held) else start - start % self._chunk
            further = (ahead and self._location.remote) * _REMOTE_READ_AHEAD
            end = max(stop, min(stop + further, self.horizon, self.size))
            chunks = range((origin + len(held)) // self._chunk, -(-end // self._chunk))
            buffer = np.empty(chunks.stop * self._chunk - origin, self._array.dtype)
            buffer[: len(held)] = held
            out = buffer[len(held) :].reshape(-1, self._chunk)
            self._location.attempt(lambda: self._decode(chunks, out), self._array.name)
            self._held_from, self._held = origin, buffer
            held = buffer[start - origin :]
        return held[: stop - start]

    @abstractmethod
    def _decode(self, chunks: range, out: NDArray[Any]) -> None:
        """Fill each row of `out` with one chunk."""

    def _span(self, chunks: range) -> slice:
        return slice(chunks.start * self._chunk, min(chunks.stop * self._chunk, self.size))


class Hdf5Reader(ChunkReader):
    def __init__(self, array: Any, location: Location) -> None:
        from h5py import h5t, h5z

        super().__init__(array, location)
        settings = array.id.get_create_plist()
        filters = [settings.get_filter(n)[0] for n in range(settings.get_nfilters())]
        usual = filters in ([h5z.FILTER_DEFLATE], [h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE])
        # HDF5 has number formats that NumPy lacks, and converts them on reading.
        self._direct = usual and array.id.get_type() == h5t.py_create(array.dtype)
        self._chunked = array.chunks is not None
        # The shuffle filter stores all first bytes, then all second bytes, and so on.
        self._planes = array.dtype.itemsize if array.shuffle else 1

    def _decode(self, chunks: range, out: NDArray[Any]) -> None:
        if not self._direct:
            self._through_library(chunks, out)
            return
        for chunk, row in zip(chunks, out, strict=True):
            skipped_filters, stored = self._array.id.read_direct_chunk((chunk * self._chunk,))
            if skipped_filters:
                self._through_library(range(chunk, chunk + 1), row)
            else:
                planes = np.frombuffer(deflate.zlib_decompress(stored, row.nbytes), np.uint8)
                interleaved = row.view(np.uint8).reshape(-1, self._planes)
                np.stack(list(planes.reshape(self._planes, -1)), axis=1, out=interleaved)

    def _through_library(self, chunks: range, out: NDArray[Any]) -> None:
        span = self._span(chunks)
        values = out.reshape(-1)[: span.stop - span.start]
        self._array.read_direct(values, span)
        if self._chunked:
            self._refuse_unwritten(values, span.start)

    def _refuse_unwritten(self, values: NDArray[Any], start: int) -> None:
        """HDF5 reads such a chunk as zeros. Looking one up is slow, so zeros must come first."""
        for at in np.flatnonzero(values[:: self._chunk] == 0) * self._chunk:
            if not values[at : at + self._chunk].any():
                place = self._array.id.get_chunk_info_by_coord((start + at,))
                if place.byte_offset is None:
                    raise damaged(self._name, f"its chunk {(start + at) // self._chunk} is missing")


class ZarrReader(ChunkReader):
    """Zarr leaves out a chunk that holds only the fill value. `may_be_filled` says if one could."""

    def __init__(
        self, array: Any, location: Location, files: tuple[Any, str], may_be_filled: MayBeFilled
    ) -> None:
        super().__init__(array, location)
        self._fs, root = files
        self._folder = f"{root}/{array.path}" if root else array.path
        self._may_be_filled = may_be_filled
        self._per_file = (array.shards or array.chunks)[0] // self._chunk
        self._codec = decoder(array)
        self._tables: dict[int, NDArray[np.uint64]] = {}

    def _decode(self, chunks: range, out: NDArray[Any]) -> None:
        fetched = self._fetch([self._locate(chunk) for chunk in chunks])
        for chunk, stored, row in zip(chunks, fetched, out, strict=True):
            if stored is None:
                row[:] = fill = self._array.fill_value or 0
                if not self._may_be_filled(self._span(range(chunk, chunk + 1)), fill):
                    raise damaged(self._name, f"its chunk {chunk} is missing")
            elif self._codec:
                self._codec(stored, row)
        if not self._codec:
            span = self._span(chunks)
            out.reshape(-1)[: span.stop - span.start] = self._array[span]

    def absent_chunks(self) -> list[int]:
        chunks = range(-(-self.size // self._chunk))
        # A shard's table tells, and of a chunk with a file of its own the first byte does.
        found = [self._locate(chunk) for chunk in chunks]
        if self._array.shards is None:
            found = self._fetch([place and (place[0], 0, 1) for place in found])
        return [chunk for chunk, item in enumerate(found) if item is None]

    def _fetch(self, places: list[Any]) -> list[Any]:
        """The stored bytes at each place, or None if they are absent."""
        present = [place for place in places if place is not None]
        paths, starts, stops = ([place[part] for place in present] for part in range(3))
        stored = self._fs.cat_ranges(paths, starts, stops, on_error="return") if paths else []
        for item in stored:
            if isinstance(item, Exception) and not isinstance(item, ABSENT_FILE):
                raise item
        found = (None if isinstance(item, Exception) else item for item in stored)
        return [place and next(found) for place in places]

    def _locate(self, chunk: int) -> tuple[str, int | None, int | None] | None:
        file, within = divmod(chunk, self._per_file)
        path = f"{self._folder}/{self._array.metadata.encode_chunk_key((file,))}"
        if self._array.shards is None:
            return path, None, None
        if file not in self._tables:
            self._tables = {file: self._shard_table(path)}
        offset, length = map(int, self._tables[file][within])
        return None if offset == _ABSENT else (path, offset, offset + length)

    def _shard_table(self, path: str) -> NDArray[np.uint64]:
        """The offset and length of each chunk in a shard."""
        layout = self._array.metadata.codecs[0].to_dict()["configuration"]
        checked = any(codec["name"] == "crc32c" for codec in layout["index_codecs"])
        length, at_start = 16 * self._per_file + 4 * checked, layout["index_location"] == "start"
        span = {"start": 0, "end": length} if at_start else {"start": -length}
        try:
            stored = self._fs.cat_file(path, **span)
        except ABSENT_FILE:
            return np.full((self._per_file, 2), _ABSENT)
        stored = numcodecs.CRC32C().decode(stored) if checked else stored
        order = byte_order(layout["index_codecs"][0])
        return np.frombuffer(stored, f"{order}u8").reshape(self._per_file, 2)
