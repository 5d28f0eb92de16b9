"""One file in, one result out: the step that `run` does once and `batch` many times."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anndata as ad

import facet_dask
from facet_dask import io, tl
from facet_dask._blocks.checkpoint import digest, kept_until_done
from facet_dask.errors import FacetError
from facet_dask.io._inplace import check_inplace
from facet_dask.io._write import check_output

if TYPE_CHECKING:
    from collections.abc import Mapping

    from facet_dask._blocks.location import Location

_READ_OPTIONS = ("genome", "genes_in")
_RECORD = ("input", "signature", "n_cells", "variance_ratio", "warnings")
_MTX_LABELS = re.compile(r"(barcodes|features|genes)\.tsv(\.gz)?$")


@dataclass(frozen=True)
class Run:
    """`options` holds the keywords of `read` and `tl.facet` that decide the result."""

    source: Location
    target: Location
    options: Mapping[str, Any] = field(default_factory=dict)
    stability: bool = False
    inplace: bool = False
    overwrite: bool = False

    @property
    def key(self) -> str:
        return str(self.options.get("key_added") or "facet")

    def check(self) -> None:
        """Refuse a bad output before any work."""
        if self.inplace:
            check_inplace(self.target)
        else:
            check_output(self.target, [self.source], overwrite=self.overwrite)

    def read(self) -> ad.AnnData:
        chosen = {name: self.options.get(name) for name in _READ_OPTIONS}
        return io.read(self.source.url, storage_options=self.source.storage_options, **chosen)

    @cached_property
    def signature(self) -> str:
        """Changes with the input's content, the options and the release."""
        content = "".join(file.fingerprint() for file in _files_of(self.source))
        options = sorted(self.options.items())
        return digest((facet_dask.__version__, content, options, self.stability))

    def stored(self) -> dict[str, Any]:
        """What a batch needs to know of the result that is at the target now, if any."""
        with suppress(FacetError, KeyError), self.target.open() as root:
            entries = root[f"uns/{self.key}"]
            return {name: ad.io.read_elem(entries[name]) for name in _RECORD}
        return {}

    def execute(self, *, checkpoint: str | Path | None = None, **resources: Any) -> ad.AnnData:
        """Read, fit and write."""
        # The signature comes first, so that an input that changes meanwhile is fitted again.
        signature, adata = self.signature, self.read()
        checkpoint = checkpoint or self.default_checkpoint()
        with kept_until_done(checkpoint):
            self.fit(adata, checkpoint=checkpoint, **resources)
            self.write(adata, signature)
        return adata

    def fit(self, adata: ad.AnnData, *, checkpoint: str | Path, **resources: Any) -> None:
        options = {k: v for k, v in self.options.items() if k not in _READ_OPTIONS}
        tl.facet(adata, **options, **resources, checkpoint=checkpoint)
        if self.stability:
            tl.stability(adata, key=self.key, **resources)

    def write(self, adata: ad.AnnData, signature: str) -> None:
        adata.uns[self.key] |= {"input": repr(self.source), "signature": signature}
        io.write(
            adata,
            self.target.url,
            inplace=self.inplace,
            overwrite=self.overwrite,
            storage_options=self.target.storage_options,
        )

    def default_checkpoint(self) -> Path:
        """Beside a local output, and in the working folder for a remote one."""
        folder = Path.cwd() if self.target.remote else Path(self.target.url).parent
        return folder / f".{self.target.name}.checkpoint"


def _files_of(source: Location) -> list[Location]:
    """The input, and for a Matrix Market file the lists of genes and barcodes beside it."""
    if ".mtx" not in source.name:
        return [source]
    folder = replace(source, url=os.path.dirname(source.url))
    fs, path = folder.attempt(folder.filesystem)
    names = sorted(map(os.path.basename, folder.attempt(lambda: fs.ls(path, detail=False))))
    labels = filter(_MTX_LABELS.search, names)
    return [source, *(replace(source, url=f"{folder.url}/{name}") for name in labels)]
