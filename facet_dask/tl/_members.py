"""Which of all genes belong to each programme."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from facet_dask._annotated.columns import mask, text
from facet_dask._annotated.genes import gene_names, identifiers, symbols
from facet_dask._annotated.matrix import Matrix
from facet_dask._annotated.record import Members
from facet_dask._annotated.rereading import every_gene, present_scale, scored_cells, scored_matrix
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask._core.types import Indices, Mask
from facet_dask._engine.design import Design
from facet_dask._engine.job import Cells
from facet_dask._options.docstrings import documented
from facet_dask._options.option import check_positive
from facet_dask._options.table import Resources
from facet_dask._pipeline.members import MemberSweep
from facet_dask.errors import FacetError, collected_warnings

if TYPE_CHECKING:
    from distributed import Client


@documented
def members(
    adata: AnnData,
    *,
    max_fdr: float = 0.001,
    min_effect: float = 0.15,
    key: str = "facet",
    client: Client | None = None,
    memory_limit: str | float | None = None,
) -> None:
    """Test every gene, selected or not, against every programme, in one pass.

    Each gene's logged expression is regressed on all activities, the depth, and any batches and
    covariates. A gene's own share of an activity does not count as evidence for it. The cells are
    the replicates, so this says what goes together in these cells, and not in other donors.

    Parameters
    ----------
    adata
        Data with a result, and its matrix.
    max_fdr
        The false discovery rate up to which a gene is a member, over all genes and programmes.
    min_effect
        A member's effect must also be at least this share of that of the programme's top five.

    Returns
    -------
    Nothing. It writes `uns[key]["members"]`, which :func:`facet_dask.get.members` shows.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(500, 2_000, 4).to_anndata()
    >>> fd.tl.facet(adata)
    >>> fd.tl.members(adata)
    >>> bool(adata.var["programme"][fd.get.members(adata)["gene"]].ge(0).mean() > 0.95)
    True
    """
    check_positive("max_fdr", max_fdr)
    check_positive("min_effect", min_effect or 1)
    result = Result.of(adata, key)
    with collected_warnings(result.warnings) as warnings:
        matrix, activity, model = scored_matrix(result), result.scores, result.model.thaw()
        columns, n_genes = _columns(result, matrix), matrix.source.shape[1]
        design = Design(tuple(found.term(adata.obs) for found in result.model.confounders))
        data = matrix.dataset(adata, Cells(mask=_fitted_cells(result), design=design))
        weights = model.loadings if model.unmixing is None else model.loadings @ model.unmixing
        everything = every_gene(model.transform.expression, n_genes)
        sweep = MemberSweep(everything, model.transform, weights[columns >= 0], design.width)
        resources = Resources(client=client, memory_limit=memory_limit)
        with data.engine(sweep.estimate.with_design(data.cells), resources) as engine:
            applied, kind = present_scale(result, engine)
            if kind == "scaled" != applied.kind:
                raise FacetError(
                    "The values have been scaled since they were scored. Put the counts or the "
                    "logged values back, or find the members before `sc.pp.scale`."
                )
            model = model.aligned(columns, n_genes, applied.expression, applied.linear)
            everything = every_gene(applied.expression, n_genes)
            sweep = replace(sweep, expressed=everything, own=model.linear or model.transform)
            inverse = design.inverse_gram(data.cells.chosen(0, adata.n_obs))
            evidence = sweep.measure(engine, inverse, data.n_cells)
            tested = (evidence.products.yy > 0) & matrix.is_gene
            activity = activity if data.cells.mask is None else activity[data.cells.mask]
            tests = evidence.test(activity, tested, signed=bool((model.loadings < 0).any()))

    pairs = tests.members(max_fdr, min_effect)
    found = Members(
        component=pairs[1],
        gene=text(gene_names(matrix.var)[pairs[0]]),
        symbol=text(symbols(matrix.var)[pairs[0]]),
        effect=tests.effects[pairs],
        statistic=tests.t[pairs],
        fdr=tests.fdr[pairs],
    )
    # Enrichment needs the genes that were tested, which in projected cells are not the fit's.
    shown, stable = (text(names(matrix.var)[tested]) for names in (symbols, identifiers))
    background = {"detected_symbols": shown, "detected_identifiers": stable}
    amend(result, members=found, warnings=warnings, **(background if result.projection else {}))


def _columns(result: Result, matrix: Matrix) -> Indices:
    """Where the model's genes are. In the fitted matrix they need not have usable names."""
    names, model = gene_names(matrix.var), result.model
    if len(names) == model.n_columns and (names[model.positions] == model.genes).all():
        return model.positions
    return result.columns_in(matrix.var)


def _fitted_cells(result: Result) -> Mask | None:
    """Cells that were left out of the fit are left out here too, if they can still be told."""
    chosen, obs = result.reading.get("mask_obs", ()), result.adata.obs
    usable = (
        chosen in obs.columns if isinstance(chosen, str) else np.shape(chosen) == (len(obs.index),)
    )
    fitted, kept = mask(obs, chosen, "mask_obs") if usable else None, scored_cells(result)
    return fitted if kept is None else kept if fitted is None else kept & fitted
