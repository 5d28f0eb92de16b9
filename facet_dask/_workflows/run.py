"""One file in, one result out: the step that `run` does once and `batch` many times."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata as ad

from facet_dask import io, tl
from facet_dask._annotated.request import Request
from facet_dask._engine.checkpoint import digest, kept_until_done
from facet_dask._pipeline.resample import check_halves
from facet_dask._storage.location import Location
from facet_dask._version import __version__
from facet_dask.errors import FacetError
from facet_dask.io._inplace import add_results, check_inplace
from facet_dask.io._tenx import with_labels
from facet_dask.io._write import check_output

_READ_OPTIONS = ("genome", "genes_in")
_RECORD = ("input", "signature", "n_cells", "scores_key", "variance_ratio", "warnings")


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
        content = "".join(file.fingerprint() for file in with_labels(self.source))
        options = sorted(self.options.items())
        return digest((__version__, content, options, self.stability))

    def stored(self) -> dict[str, Any]:
        """What a batch needs to know of the result that is at the target now, if any."""
        with suppress(FacetError, KeyError), self.target.open() as root:
            entries = root[f"uns/{self.key}"]
            record = {name: ad.io.read_elem(entries[name]) for name in _RECORD}
            return record | {"n_scored": root[f"obsm/{record['scores_key']}"].shape[0]}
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
        if self.stability:  # Not after the fit, which would then be lost.
            request = Request.of(adata, {k: v for k, v in options.items() if k != "key_added"})
            check_halves(request.data, request.preprocessing)
        tl.facet(adata, **options, **resources, checkpoint=checkpoint)
        if self.stability:
            tl.stability(adata, key=self.key, **resources)

    def write(self, adata: ad.AnnData, signature: str) -> None:
        adata.uns[self.key] |= {"input": repr(self.source), "signature": signature}
        if self.inplace:
            add_results(adata, [self.key], self.target)
        else:
            storage = self.target.storage_options
            io.write(adata, self.target.url, overwrite=self.overwrite, storage_options=storage)

    def default_checkpoint(self) -> Path:
        """Beside a local output, and in the working folder for a remote one."""
        folder = Path.cwd() if self.target.remote else Path(self.target.url).parent
        return folder / f".{self.target.name}.checkpoint"
