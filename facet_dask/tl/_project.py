"""Scoring new cells with a frozen model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from anndata import AnnData

from facet_dask._annotated.gene_alignment import Alignment
from facet_dask._annotated.gene_map import GeneMap
from facet_dask._annotated.imported import lacks_statistics, score_imported
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.record import Record
from facet_dask._annotated.request import stated_base
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import check_key, store
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._engine.memory import MemoryEstimate
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_choice
from facet_dask._options.table import Normalize, Resources
from facet_dask._pipeline.model import Model
from facet_dask._pipeline.projection import score_new_cells
from facet_dask._pipeline.scoring import Scores
from facet_dask.errors import collected_warnings

if TYPE_CHECKING:
    from distributed import Client


@documented
def project(
    adata: AnnData,
    reference: AnnData,
    *,
    key: str = "facet",
    gene_map: GeneMap | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    normalize: Normalize = "auto",
    client: Client | None = None,
    memory_limit: str | float | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Score cells with the programmes of another fit, using only its statistics.

    Genes are matched by identifier, name or symbol, and never by position. A missing gene, or an
    unseen batch, takes the training mean. Programmes from :func:`facet_dask.read_programmes` have
    no statistics, so their genes are standardised among the cells of `adata`.

    Parameters
    ----------
    adata
        The new cells. Their `X` is read unless you choose otherwise, whatever the fit read.
    reference
        Data that hold a result, such as a file written by :func:`facet_dask.write`, or what
        :func:`facet_dask.read_programmes` returns.
    key
        The result's key in `reference.uns`.
    gene_map
        Which gene of `adata` is which of the reference, for orthologues or renamed genes: a
        dictionary, a table of two columns, or its CSV file. Other genes match by their own names,
        but not across letter case.
    normalize
        `"auto"` treats the values as the fit did, and refuses values of another kind. True says
        that they are counts, to be logged as the fit's values were. False says that they are
        logged already. Logged values in another base or at another total are converted where
        that is exact. True and False also overrule a refusal that is only for want of proof.
    key_added
        Store the scores under this key. The default is the reference's.

    Returns
    -------
    The copy, if `copy` is set. The slots are those of :func:`facet`. `uns[key]` also has
    `coverage`, the share of each programme's squared loading on genes that the new cells have,
    and `missing_genes`.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> new_cells = adata[:10].copy()
    >>> fd.tl.project(new_cells, adata)
    >>> new_cells.obsm["X_facet"].shape
    (10, 4)
    """
    check_choice("normalize", normalize, Normalize)
    result = Result.of(reference, key)
    if key_added is None and result.scores_key == key:
        key_added = key
    resources = Resources(client=client, memory_limit=memory_limit)
    with collected_warnings() as warnings:
        matrix = Matrix.choose(adata, layer, use_raw)
        check_key(adata, result.method, key_added)
        found = Alignment.of(result, matrix, gene_map, own=reference is adata)
        read: dict[str, Any] = {"layer": layer, "use_raw": use_raw, "normalize": normalize}
        record: Record
        if lacks_statistics(result):
            record, fit = score_imported(adata, result, found.columns, read | resources.values())
            model, scores = fit.model, fit.scores
            record = replace(record, warnings=warnings)
        else:
            applied = result.model.normaliser.for_new_cells(normalize)
            model, scores = _score(adata, found, layer, normalize, resources)
            read["normalize"], record = applied.keyword, replace(result, model=found.model)
            as_before = all(result.reading.get(name) == value for name, value in read.items())
            # Fitted cells that are read as before only get their scores back.
            if not (reference is adata and as_before and set(warnings) <= set(result.warnings)):
                record = replace(record, projection=read, warnings=warnings, comparisons=[])
    record = replace(record, coverage=found.coverage, missing_genes=found.missing)
    loadings = pd.DataFrame(model.wide_loadings()[: len(matrix.var.index)], index=matrix.var.index)
    return store(adata, record, scores, loadings, key_added, var=matrix.var, copy=copy)


def _score(
    adata: AnnData,
    found: Alignment,
    layer: str | None,
    normalize: Normalize,
    resources: Resources,
) -> tuple[Model, Scores]:
    """One pass, with the statistics of the fit."""
    stored = found.model
    terms = tuple(confounder.term(adata.obs, are_new=True) for confounder in stored.confounders)
    data = found.matrix.dataset(adata, Cells(design=Design(terms)))
    needs = replace(MemoryEstimate.of_scores(adata.n_obs, 2 * len(found.coverage)), once=True)
    with data.engine(needs, resources) as engine:
        model, scored = score_new_cells(
            stored.thaw(),
            stored.normaliser,
            engine,
            found.columns,
            n_counted=found.n_counted,
            normalize=normalize,
            log_base=stated_base(adata, layer),
        )
    return model, model.finish(scored.take(), data.cells.design)
