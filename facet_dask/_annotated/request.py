"""From an AnnData and the keywords of a call to the inputs of the pipeline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
from anndata import AnnData

from facet_dask._annotated import genes
from facet_dask._annotated.columns import as_names, mask
from facet_dask._annotated.confounders import Confounder
from facet_dask._annotated.matrix import Matrix
from facet_dask._core.method import Method, seed_of
from facet_dask._core.types import Mask
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.plan import Resources
from facet_dask._pipeline.dataset import Dataset
from facet_dask._pipeline.fit import count_components, expected_genes
from facet_dask._pipeline.preprocess import Preprocessing
from facet_dask.errors import FacetError, format_list, logger, warn

_DATA_KEYWORDS = (
    *("layer", "use_raw", "mask_obs", "mask_var", "exclude_genes", "include_genes"),
    *("batch_key", "covariates", "normalize", "target_sum", "n_top_genes", "selection"),
    *("scale", "max_value"),
)
_NAME_KEYWORDS = ("exclude_genes", "include_genes", "covariates")
_SOLVER_KEYWORDS = (
    *("gamma", "weights", "refit", "solver", "route", "screening", "n_init", "tol", "max_iter"),
)
_METHOD_KEYWORDS = {*_SOLVER_KEYWORDS, "model", "genes_per_comp", "rng"}
_KEYWORDS = {*_DATA_KEYWORDS, *_METHOD_KEYWORDS, "n_comps", *(f.name for f in fields(Resources))}


@dataclass(frozen=True)
class Request:
    """A call's keywords, checked against the data. Those that are absent take their defaults."""

    options: Mapping[str, Any]
    matrix: Matrix
    data: Dataset
    preprocessing: Preprocessing
    confounders: list[Confounder]

    @classmethod
    def of(cls, adata: AnnData, options: Mapping[str, Any]) -> Request:
        if unknown := options.keys() - _KEYWORDS:
            raise TypeError(f"Unexpected keywords: {format_list(sorted(unknown))}.")
        # An iterator can be read only once.
        options = {**options, **{name: as_names(options.get(name)) for name in _NAME_KEYWORDS}}
        matrix = Matrix.choose(adata, options.get("layer"), bool(options.get("use_raw")))
        preprocessing = replace(_preprocessing(options), log_base=_log_base(adata))
        chosen = mask(adata.obs, options.get("mask_obs"), "mask_obs")
        if chosen is not None and chosen.sum() < 2:
            raise FacetError(f"`mask_obs` leaves {chosen.sum()} cells, and a fit needs two.")
        named = [(name, "batch_key") for name in as_names(options.get("batch_key"))]
        if len(named) > 1:
            raise FacetError("`batch_key` takes one column. Give the others as `covariates`.")
        named += [(name, "covariates") for name in options["covariates"]]
        confounders = [Confounder.learn(adata.obs, n, chosen, option=option) for n, option in named]
        terms = tuple(confounder.term(adata.obs) for confounder in confounders)
        cells = Cells(mask=chosen, design=Design(terms))
        if options.get("batch_key") is not None:
            cells = replace(cells, batches=terms[0].values, n_batches=terms[0].width)

        eligible, forced = _candidates(matrix, options)
        if preprocessing.n_top_genes == "auto" and "highly_variable" in matrix.var.columns:
            logger.info("Using the genes marked in var['highly_variable'].")
            eligible = eligible & mask(matrix.var, "highly_variable", "highly_variable")
            preprocessing = replace(preprocessing, n_top_genes="all")
        if not (eligible | forced).any() and len(eligible):
            raise FacetError(
                "No gene is left by `mask_var`, `exclude_genes` and var['highly_variable']. "
                "Loosen them, or give `n_top_genes` a number."
            )
        data = replace(matrix.dataset(adata, cells), eligible=eligible, forced=forced)
        return cls(options, matrix, data, preprocessing, confounders)

    @staticmethod
    def without_method(options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Refuse FACET's own keywords, for a call that would ignore them."""
        if unused := options.keys() & _METHOD_KEYWORDS:
            raise TypeError(f"Unexpected keywords: {format_list(sorted(unused))}.")
        return options

    @property
    def resources(self) -> Resources:
        return Resources(
            **{field.name: self.options.get(field.name) for field in fields(Resources)}
        )

    @property
    def n_comps(self) -> int:
        n_genes = expected_genes(self.data, self.preprocessing)
        return count_components(self.options.get("n_comps"), self.data.n_cells, n_genes)

    def method(self, **overrides: Any) -> Method:
        options = {**self.options, **overrides}
        return Method(
            n_comps=replace(self, options=options).n_comps,
            model=options.get("model") or ("nonneg" if options.get("gamma") is None else "sq"),
            n_nonzero=options.get("genes_per_comp"),
            seed=seed_of(options.get("rng", 0)),
            **{name: options[name] for name in _SOLVER_KEYWORDS if name in options},
        )

    def params(self, method: Method | None = None) -> dict[str, Any]:
        """Keywords that repeat the call, in a form that h5ad and Zarr store. None is left out."""
        params: dict[str, Any] = {name: self.options.get(name) for name in _DATA_KEYWORDS}
        # As given, so that what "auto" found in `var` is looked up again.
        params |= {k: v for k, v in asdict(_preprocessing(self.options)).items() if k in params}
        params["use_raw"] = bool(params["use_raw"])
        for name in _NAME_KEYWORDS:
            params[name] = np.array(params[name], dtype=object)
        if not isinstance(params["mask_obs"], str):
            params["mask_obs"] = self.data.cells.mask
        if not isinstance(params["mask_var"], str):
            params["mask_var"] = mask(self.matrix.var, params["mask_var"], "mask_var")
        if method is not None:
            params |= {
                name: getattr(method, name) for name in ("n_comps", "model", *_SOLVER_KEYWORDS)
            }
            params |= {"rng": method.seed, "genes_per_comp": method.genes_per_comp}
        stored = {k: np.asarray(v) if np.ndim(v) else v for k, v in params.items()}
        return {k: v for k, v in stored.items() if v is not None and np.size(v)}


def _preprocessing(options: Mapping[str, Any]) -> Preprocessing:
    given = {f.name: options[f.name] for f in fields(Preprocessing) if f.name in options}
    given = {k: v.item() if isinstance(v, np.generic) else v for k, v in given.items()}
    for name, meaning in (("n_top_genes", "all"), ("max_value", np.inf)):
        if given.get(name, meaning) is None:
            given[name] = meaning
    return Preprocessing(**given)


def _log_base(adata: AnnData) -> float:
    """As scanpy's `log1p` records it."""
    record = adata.uns.get("log1p")
    base = record.get("base") if isinstance(record, dict) else None
    return np.e if base is None else float(base)


def _candidates(matrix: Matrix, options: Mapping[str, Any]) -> tuple[Mask, Mask]:
    """The genes that may be selected, and those that must be."""
    excluded, unknown = genes.listed(matrix.var, options["exclude_genes"])
    if unknown:
        warn(f"`exclude_genes` names genes that the data lack: {format_list(unknown)}.")
    forced, unknown = genes.listed(matrix.var, options["include_genes"])
    if unknown:
        raise FacetError(f"`include_genes` names genes that the data lack: {format_list(unknown)}.")
    allowed = mask(matrix.var, options.get("mask_var"), "mask_var")
    eligible = matrix.is_gene & ~excluded
    return eligible if allowed is None else eligible & allowed, forced & matrix.is_gene
