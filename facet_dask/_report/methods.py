"""A methods section that is true of a result, and the references that it cites."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from facet_dask._annotated.results import Result
from facet_dask._pipeline.model import MAX_LINEAR_VALUE

_REFERENCES = {
    "Benjamini and Hochberg, 1995": "Benjamini Y, Hochberg Y (1995). Controlling the false "
    "discovery rate: a practical and powerful approach to multiple testing. Journal of the Royal "
    "Statistical Society B 57:289–300.",
    "Gavish et al., 2023": "Gavish A et al. (2023). Hallmarks of transcriptional intratumour "
    "heterogeneity across a thousand tumours. Nature 618:598–606.",
    "Johnstone and Lu, 2009": "Johnstone IM, Lu AY (2009). On consistency and sparsity for "
    "principal components analysis in high dimensions. Journal of the American Statistical "
    "Association 104:682–693.",
    "Liberzon et al., 2015": "Liberzon A et al. (2015). The Molecular Signatures Database (MSigDB) "
    "hallmark gene set collection. Cell Systems 1:417–425.",
    "(Solari)": "Solari OS. Corrected block sparse spectral optimization: exact models, finite "
    "identification, and local dynamics.",
    "Wolf et al., 2018": "Wolf FA, Angerer P, Theis FJ (2018). SCANPY: large-scale single-cell "
    "gene expression data analysis. Genome Biology 19:15.",
}
_SELECTIONS = {
    "variance": "variance above the trend with the mean (after Johnstone and Lu, 2009)",
    "dispersion": "normalised dispersion, as in scanpy (Wolf et al., 2018)",
}
_COLLECTIONS = {
    "hallmark": "the hallmark gene sets (Liberzon et al., 2015)",
    "3ca": "the tumour meta-programmes (Gavish et al., 2023)",
}
_FAMILIES = {"mito": "mitochondrial", "ribo": "ribosomal protein", "hemoglobin": "haemoglobin"}
_MODELS = {
    "nonneg": "keeping each programme’s largest positive loadings",
    "ht": "keeping each programme’s largest loadings of either sign",
    "sq": "soft-thresholding the loadings (model A-SQ)",
    "sum": "soft-thresholding the loadings (model A-SUM)",
}


def methods_of(result: Result, *, has_suggestions: bool) -> tuple[list[str], list[str]]:
    """The paragraphs, and their references."""
    parts = [
        [*_cells(result), *_genes(result), *_scaling(result)],
        [*_programmes(result), *_activity(result), *_new_cells(result)],
        [*_checks(result, has_suggestions), *_comparisons(result)],
    ]
    paragraphs = [" ".join(sentences) for sentences in parts if sentences]
    cited = [full for short, full in _REFERENCES.items() if short in " ".join(paragraphs)]
    return paragraphs, cited


def is_projected(result: Result) -> bool:
    """Whether the model was made from other cells than these."""
    return result.projection is not None and result.coverage is not None


def is_joint(result: Result) -> bool:
    """Whether these cells are one of several files that were fitted together."""
    return result.projection is not None and result.coverage is None


def _listed(values: Any) -> str:
    return ", ".join(v if isinstance(v, str) else f"{v:,g}" for v in np.ravel(values).tolist())


def _matrix(reading: dict[str, Any]) -> str:
    if reading.get("layer"):
        return f"the layer “{reading['layer']}”"
    return "the matrix raw.X" if reading.get("use_raw") else "the matrix X"


def _cells(result: Result) -> Iterator[str]:
    params, cells = result.params, f"{result.n_cells:,} cells"
    libraries = ", ".join(f"{name} {number}" for name, number in (result.libraries or {}).items())
    software = f"facet-dask {result.version}" + f" ({libraries})" * bool(libraries)
    if result.method == "imported":
        source = _COLLECTIONS.get(params["programmes"], params["programmes"])
        yield f"Programmes from {source} were scored in {cells} with {software}."
    else:
        pooled = ", pooled from one or more files of which this is one," * is_joint(result)
        yield f"Programmes were fitted to {cells}{pooled} with {software}."
    if "mask_obs" in params:
        yield f"Only cells {_chosen_by(params['mask_obs'])} were fitted."
    if "min_counts" in params:
        yield f"Cells with under {params['min_counts']:,g} counts were left out, with scores of 0."
    # A joint fit records its matrix with the scores, and a later projection replaces that.
    reading = result.reading if is_joint(result) else params
    if not is_projected(result) or reading.get("layer") or reading.get("use_raw"):
        yield f"Values were read from {_matrix(reading)}."
    yield result.model.normaliser.describe()


def _chosen_by(mask: object) -> str:
    return f"marked in the column “{mask}”" if isinstance(mask, str) else "chosen by a mask"


def _genes(result: Result) -> Iterator[str]:
    params, model, count = result.params, result.model, f"{len(result.genes):,}"
    if result.method == "imported":
        yield f"Of the programmes’ genes, {count} were present and varied."
        return
    if model.left_out is not None and len(model.left_out):
        yield f"Genes that some files lacked ({len(model.left_out):,}) were left out."
    if model.zero_filled is not None and len(model.zero_filled):
        yield f"Genes that some files lacked ({len(model.zero_filled):,}) counted as zero there."
    if "mask_var" in params:
        yield f"Only genes {_chosen_by(params['mask_var'])} were eligible."
    if "exclude_genes" in params:
        given = np.ravel(params["exclude_genes"]).tolist()
        names = [f"{_FAMILIES[name]} genes" if name in _FAMILIES else name for name in given]
        yield f"Excluded were: {_listed(names)}."
    eligible, ranking = f"{result.n_eligible_genes:,}", _SELECTIONS[params["selection"]]
    if not result.ranked:
        yield f"The fit used {count} genes, without ranking them."
    elif result.recurrence:
        yield f"Of {eligible} eligible genes, each sample selected its own by {ranking}."
    else:
        yield f"Of {eligible} eligible genes, {count} were selected by {ranking}."
    if "include_genes" in params:
        yield f"They include {_listed(params['include_genes'])} by choice."


def _scaling(result: Result) -> Iterator[str]:
    model, batch = result.model, result.params.get("batch_key")
    clipped = f", and clipped at ±{model.max_value:g}" * bool(np.isfinite(model.max_value))
    yield "Genes were centred" + f" and scaled to unit variance{clipped}" * model.scale + "."
    regressed = [confounder.name for confounder in model.confounders]
    # Format 1 treated batches as any other covariate.
    if batch is not None and model.embedding_shift is not None:
        regressed = regressed[1:]
        yield (
            f"Programmes were found within the batches of “{batch}”. Each batch’s offset, judged "
            "from cells in the same state, was removed from the embedding and not the activity."
        )
    if regressed:
        yield f"The effects of {_listed(regressed)} were regressed out."


def _programmes(result: Result) -> Iterator[str]:
    params, count = result.params, len(result.names)
    if result.method == "aspca":
        denoised = ", and loadings within the noise were set to zero" * bool(params["denoise"])
        yield (
            f"Following adaptive sparse PCA (Johnstone and Lu, 2009), {count} principal components "
            f"were computed{denoised}."
        )
    elif found := result.recurrence:
        number = f"{params['n_comps']}" if "n_comps" in params else "as many as stood above noise"
        yield (
            f"In each of the {len(found.samples)} samples of “{found.sample}” with at least "
            f"{params['min_cells']:,} cells ({found.n_cells.sum():,} cells in all), programmes "
            f"({number}) were found by FACET block sparse PCA (Solari) with positive loadings. "
            f"{_sizes(params)} They were clustered by average linkage down to a cosine of "
            f"{params['min_similarity']:g}. The {count} clusters that were found in at least "
            f"{params['min_samples']} samples were each averaged, over the genes that a third of "
            "those samples, and at least two, had chosen."
        )
    elif result.method == "facet":
        yield from _facet(result)


def _facet(result: Result) -> Iterator[str]:
    params, count = result.params, len(result.names)
    settings = {"gamma": "γ =", "weights": "weights"}
    given = " and ".join(f"{s} {_listed(params[n])}" for n, s in settings.items() if n in params)
    yield (
        f"FACET block sparse PCA (Solari) found {count} programme{'s' * (count != 1)}, "
        f"{_MODELS[params['model']]}{f', with {given}' * bool(given)}."
    )
    if "n_comps" not in params:
        yield (
            f"The data chose their number: {result.n_candidates} were tried, as judged from the "
            "eigenvalues of the genes’ correlations, and those were kept whose own variance, "
            "beyond sequencing depth, exceeded what the method finds in independent genes."
        )
    if "gamma" not in params:
        yield _sizes(params)
    if params["refit"]:
        yield "The loadings were then optimised again on the chosen genes."
    solver = "L-BFGS" if params["solver"] == "lbfgs" else params["solver"]
    starts = f"best of {params['n_init']} starts, " * (params["n_init"] > 1)
    yield (
        f"The {solver} solver {'converged' if result.converged else 'did not converge'} in "
        f"{result.n_iter:,} iterations ({starts}tolerance {params['tol']:g}, seed {params['rng']})."
    )


def _sizes(params: dict[str, Any]) -> str:
    if "genes_per_comp" in params:
        return f"Programmes had at most {_listed(params['genes_per_comp'])} genes."
    return (
        "Each programme’s size was set from a first fit, by the genes that correlated with it "
        "beyond chance, not faintly, and not merely through other programmes."
    )


def _activity(result: Result) -> Iterator[str]:
    model, normaliser = result.model, result.model.normaliser
    values = "the values prepared as above"
    if model.linear_mean is not None:
        scale = " on the linear scale" * (normaliser.linear != normaliser.expression)
        values = f"its values{scale}, standardised by gene and clipped at ±{MAX_LINEAR_VALUE:g}"
    if model.unmixed:
        yield f"A cell’s activities are the least-squares fit of all programmes to {values}."
    else:
        yield f"A cell’s activity in each programme is a weighted sum of {values}."


def _new_cells(result: Result) -> Iterator[str]:
    if not is_projected(result):
        return
    yield (
        f"The {result.adata.n_obs:,} cells shown here were scored with that model and its "
        f"statistics, from {_matrix(result.reading)}."
    )
    if result.reading["normalize"] != result.params["normalize"]:
        yield (
            f"Their counts were first normalised to {result.model.normaliser.target_sum:,.10g} per "
            "cell and log-transformed."
            if result.reading["normalize"]
            else "Their values came logged, and were scored on the fit’s scale."
        )
    if result.missing_genes is not None and (count := len(result.missing_genes)):
        yield f"They lacked {count:,} of the model’s genes, which took the fitted cells’ mean."


def _checks(result: Result, has_suggestions: bool) -> Iterator[str]:
    if result.stability is not None:
        whole = f", with each “{result.stability_by}” kept whole" * bool(result.stability_by)
        yield (
            "Stability is the mean cosine between a programme’s versions in two disjoint halves of "
            f"the fitted cells{whole}, over {result.n_refits} refits."
        )
    if result.members is not None and len(result.members.fdr):
        rate = max(np.ceil(1000 * result.members.fdr.max()), 1) / 1000
        terms = ["sequencing depth", *(f"“{c.name}”" for c in result.model.confounders)]
        yield (
            "Members were found by regressing each gene on all activities, with cells as "
            f"replicates, adjusting for {_listed(terms)}. "
            f"All have a false discovery rate of at most {rate:g} (Benjamini and Hochberg, 1995)."
        )
    if has_suggestions:
        yield (
            "Names were suggested by the overlap of leading genes with "
            f"{' and '.join(_COLLECTIONS.values())}."
        )


def _comparisons(result: Result) -> Iterator[str]:
    for found in result.comparisons:
        clauses = [
            f"“{found.condition}” was tested"
            + (f" against “{found.reference}”" if found.reference else " as a number"),
            f"within each “{found.within}”" * bool(found.within),
            f"by a linear model of the mean activity in each “{found.sample}”",
            "paired" * bool(found.paired.all())
            or "paired where possible" * bool(found.paired.any()),
            f"adjusting for {found.covariates}" * bool(found.covariates),
        ]
        yield f"The condition {', '.join(filter(None, clauses))}."
    if result.comparisons:
        yield (
            "Two-sided t-tests were corrected over all programmes, groups and levels of a "
            "comparison (Benjamini and Hochberg, 1995)."
        )
