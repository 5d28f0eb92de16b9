"""Finding the programmes that many samples have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from facet_dask._annotated.columns import column
from facet_dask._annotated.describing import describe_fit
from facet_dask._annotated.fitting import store_fit
from facet_dask._annotated.record import Names
from facet_dask._annotated.request import Request
from facet_dask._annotated.samples import levels_of
from facet_dask._annotated.storing import check_key
from facet_dask._annotated.studies import Recurrence
from facet_dask._core.types import Indices
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_count, check_positive
from facet_dask._options.table import Normalize, Selection
from facet_dask._pipeline.recurrent import Recurring, fit_recurrent
from facet_dask.errors import FacetError, collected_warnings, format_list, warn

if TYPE_CHECKING:
    from distributed import Client


@documented
def recurrent(
    adata: AnnData,
    sample: str = "file",
    *,
    min_samples: int | None = None,
    min_cells: int = 50,
    min_similarity: float = 0.3,
    n_comps: int | None = None,
    genes_per_comp: int | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
    covariates: str | Iterable[str] | None = None,
    rng: int | np.random.Generator | None = 0,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find programmes in each sample alone, and keep those that recur.

    Each sample is fitted on its own genes, so what only tells samples apart is never seen. Alike
    programmes are clustered and averaged, and every cell is scored on the averages. That takes four
    passes, however many samples there are.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    sample
        The `obs` column of samples. The default is the files of :func:`facet_dask.read_joint`.
    min_samples
        In how many samples a programme must be found. The default is a fifth of those that are
        fitted, but at least 2 and at most 5.
    min_cells
        Samples with fewer cells are scored, but not fitted.
    min_similarity
        The mean cosine from which programmes count as the same. A higher one gives more and finer
        programmes, each with fewer samples.
    n_comps
        The number of programmes in each sample. By default each sample's data choose it.
    genes_per_comp
        The genes in each of a sample's programmes, and the most in an average. By default the data
        choose.

    Returns
    -------
    The copy, if `copy` is set. It writes an ordinary result, which other functions find with
    `key="recurrent"`: `obsm["X_recurrent"]`, `obsm["recurrent_activity"]`, `varm["recurrent"]`
    and `uns["recurrent"]`. There, `["recurrence"]["similarity"]` is samples × programmes: the
    cosine between a programme and the sample's own version of it, or 0 if it has none.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(1_200, 2_000, 4, n_donors=4, n_private=1).to_anndata()
    >>> fd.tl.recurrent(adata, "donor")
    >>> fd.get.programmes(adata, key="recurrent")["n_samples"].tolist()
    [4, 4, 4, 4]
    """
    return _add_recurrent(adata, locals())


def _add_recurrent(adata: AnnData, arguments: Mapping[str, Any]) -> AnnData | None:
    for name in ("min_samples", "min_cells", "genes_per_comp"):
        if arguments[name] is not None:
            check_count(name, arguments[name])
    with collected_warnings() as warnings:
        request = Request.of(adata, arguments, for_activity=True)
        check_key(adata, "recurrent", arguments["key_added"])
        method, sample = request.method(arguments), arguments["sample"]
        codes, names = _samples(request, sample, max(arguments["min_cells"] or 0, 2))
        rule = _rule(arguments["min_samples"], arguments["min_similarity"], len(names))
        fit, similarity = fit_recurrent(
            request.data, request.preprocessing, method, request.resources, codes, rule
        )
    sizes = np.bincount(codes[codes >= 0])
    found = Recurrence(sample=sample, samples=names, n_cells=sizes, similarity=similarity)
    params = {name: value for name, value in method.as_given().items() if name in arguments}
    params |= {"sample": sample, "min_cells": arguments["min_cells"], **rule._asdict()}
    record = describe_fit(
        fit, request, params, method="recurrent", warnings=warnings, recurrence=found
    )
    return store_fit(adata, record, fit, request, arguments)


def _samples(request: Request, sample: str, min_cells: int) -> tuple[Indices, Names]:
    """The samples that are fitted, and each cell's number among them, or -1."""
    codes, names = levels_of(column(request.adata.obs, sample, "sample"))
    if (chosen := request.data.cells.mask) is not None:
        codes = np.where(chosen, codes, -1)
    sizes = np.bincount(codes + 1, minlength=len(names) + 1)[1:]
    if (is_fitted := sizes >= min_cells).sum() < 2:
        raise FacetError(
            f"Recurrence needs two samples of at least {min_cells} cells, and {sample!r} has "
            f"{is_fitted.sum()}. Choose another `sample`, or lower `min_cells`."
        )
    if len(small := names[~is_fitted & (sizes > 0)]):
        listed = format_list(small, 10)
        warn(f"Samples of under {min_cells} cells are scored, not fitted: {listed}.", routine=True)
    numbers = np.where(is_fitted, np.cumsum(is_fitted) - 1, -1)
    return np.append(numbers, -1)[codes], names[is_fitted]


def _rule(min_samples: int | None, min_similarity: float, n_samples: int) -> Recurring:
    check_positive("min_similarity", min_similarity)
    if min_similarity >= 1:
        raise FacetError(
            f"`min_similarity` is a cosine, and must be below 1, not {min_similarity}."
        )
    if min_samples is not None and not 2 <= min_samples <= n_samples:
        raise FacetError(
            f"`min_samples` must be from 2 to {n_samples}, the samples that have enough cells."
        )
    return Recurring(min_samples or int(np.clip(n_samples // 5, 2, 5)), float(min_similarity))
