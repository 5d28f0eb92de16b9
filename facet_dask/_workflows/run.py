"""One file in, one result out: the step that `run` does once and `batch` many times."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata as ad

from facet_dask import io, tl
from facet_dask._annotated.columns import column, mask
from facet_dask._annotated.record import Record
from facet_dask._annotated.request import Request
from facet_dask._annotated.results import Result
from facet_dask._annotated.samples import name_samples
from facet_dask._annotated.storing import amend
from facet_dask._engine.checkpoint import digest, kept_until_done
from facet_dask._options.table import ReadOptions, Resources
from facet_dask._pipeline.resample import check_halves
from facet_dask._report.measuring import measure_for_report, untried_measures
from facet_dask._storage.drafts import recover
from facet_dask._storage.location import Location
from facet_dask._version import __version__
from facet_dask.errors import FacetError, MemoryLimitError, collected_warnings, warn
from facet_dask.io._inplace import add_results, check_inplace, check_same_cells
from facet_dask.io._manifest import annotate
from facet_dask.io._matrix_market import with_labels
from facet_dask.io._storable import storable_annotations
from facet_dask.io._write import check_output


@dataclass(frozen=True)
class Run:
    """`options` holds the keywords of `read` and `tl.facet` that decide the result.

    `annotations` are given to every cell. `sample` and `groupby` name columns of `obs`.
    """

    source: Location
    target: Location
    options: Mapping[str, Any] = field(default_factory=dict)
    annotations: Mapping[str, Any] = field(default_factory=dict)
    sample: str | None = None
    groupby: Sequence[str] = ()
    stability: bool = False
    report: bool = False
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
        """Open the input, and say now what would go wrong in writing its result."""
        chosen = ReadOptions.among(self.options).values()
        adata = io.read(self.source.url, storage_options=self.source.storage_options, **chosen)
        annotate(adata, self.annotations)
        if not self.inplace:
            storable_annotations(adata, zarr=self.target.is_zarr)
        elif self.target != self.source:
            check_same_cells(adata, self.target)
        return adata

    @cached_property
    def signature(self) -> str:
        """Changes with the input's content, the options and the release."""
        content = "".join(file.fingerprint() for file in with_labels(self.source))
        options = sorted(self.options.items())
        study = sorted(self.annotations.items()), self.sample
        return digest((__version__, content, options, study, self.stability))

    @cached_property
    def earlier(self) -> tuple[Record, int] | None:
        """The result that was at the target, if any, and the number of cells that it scored."""
        if not self.target.remote:
            recover(os.path.realpath(self.target.url))
        with suppress(FacetError, KeyError), self.target.open() as root:
            record = Record.from_uns(ad.io.read_elem(root[f"uns/{self.key}"]))
            return record, root[f"obsm/{record.scores_key}"].shape[0]
        return None

    def is_met_by(self, record: Record, signature: str) -> bool:
        """Whether an earlier result has all that this run would make."""
        return record.signature == signature and not (self.report and untried_measures(record))

    def execute(self, *, checkpoint: str | Path | None = None, **resources: Any) -> ad.AnnData:
        """Read, fit and write."""
        checkpoint = checkpoint or self.default_checkpoint()
        with collected_warnings(), kept_until_done(checkpoint):
            # The signature comes first, so that an input that changes meanwhile is fitted again.
            signature, adata = self.signature, self.read()
            self.fit(adata, checkpoint=checkpoint, **resources)
            self.write(adata, signature)
        return adata

    def fit(self, adata: ad.AnnData, *, checkpoint: str | Path | None, **resources: Any) -> None:
        options = {k: v for k, v in self.options.items() if k not in ReadOptions.table()}
        # Nothing is refused after the fit, which would then be lost.
        for name in self.groupby:
            column(adata.obs, name, "groupby")
        split_by = self._splitting_column(adata)
        if self.stability:
            request = Request.of(adata, options)
            method = request.method(options)
            check_halves(request.data, request.preprocessing, Resources.among(resources), method)
        tl.facet(adata, **options, **resources, checkpoint=checkpoint)
        if split_by:
            name_samples(Result.of(adata, self.key), split_by)
        if self.stability:
            self._measure_stability(adata, split_by, **resources)
        if self.report:
            measure_for_report(adata, self.key, **resources)

    def _measure_stability(self, adata: ad.AnnData, split_by: str | None, **resources: Any) -> None:
        try:
            tl.stability(adata, groupby=split_by, key=self.key, **resources)
        except MemoryLimitError as error:  # The fit is still worth writing.
            result = Result.of(adata, self.key)
            with collected_warnings(result.warnings) as warnings:
                warn(f"Stability was not measured: {error}", routine=True)
            amend(result, warnings=warnings)

    def _splitting_column(self, adata: ad.AnnData) -> str | None:
        """The column of samples, unless the fitted cells are all of one, as in a batch's files."""
        if self.sample is None:
            return None
        samples = column(adata.obs, self.sample, "sample")
        chosen = mask(adata.obs, self.options.get("mask_obs"), "mask_obs")
        if (samples if chosen is None else samples[chosen]).nunique() > 1:
            return self.sample
        warn(f"The cells are of one sample of {self.sample!r}: none are compared.", routine=True)
        return None

    def write(self, adata: ad.AnnData, signature: str) -> None:
        amend(Result.of(adata, self.key), input=repr(self.source), signature=signature)
        if self.inplace:
            add_results(adata, [self.key], self.target)
        else:
            storage = self.target.storage_options
            io.write(adata, self.target.url, overwrite=self.overwrite, storage_options=storage)

    def default_checkpoint(self) -> Path:
        """Beside a local output, and in the working folder for a remote one."""
        folder = Location.of(".") if self.target.remote else self.target.parent
        return Path((folder / f".{self.target.name}.checkpoint").url)
