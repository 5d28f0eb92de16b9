"""Testing which programmes change with a condition."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from facet_dask._annotated.columns import text
from facet_dask._annotated.results import Result
from facet_dask._annotated.samples import Study
from facet_dask._annotated.storing import amend
from facet_dask._annotated.studies import Comparison
from facet_dask._core.contrasts import SampleMeans, estimate_effects
from facet_dask._core.types import Indices, Mask
from facet_dask._options.docstrings import documented
from facet_dask._options.option import as_names, check_count
from facet_dask.errors import FacetError, format_list, logger, warn


@documented
def compare(
    adata: AnnData,
    condition: str,
    *,
    sample: str,
    reference: str | float | None = None,
    within: str | None = None,
    covariates: str | Iterable[str] | None = None,
    min_cells: int = 5,
    moderate: bool = True,
    key: str = "facet",
) -> pd.DataFrame:
    """Test each programme's activity against a condition, with the sample as the unit.

    The activity is averaged in each sample at each level, and one linear model is fitted over all
    levels. A level is compared within samples if most samples hold both it and the reference, as
    with donors before and after a treatment or the replicates of a screen. No counts are read.

    Parameters
    ----------
    condition
        An `obs` column: labels, such as a diagnosis or a perturbation, or numbers, such as age.
        Cells without a value are left out.
    sample
        The `obs` column of replicates: donors, or a screen's replicates or guides.
    reference
        The level that the others are compared with. By default it is the one named like a control
        ("control", "healthy", "non-targeting" and so on), or else the first of two. With a
        reference, numbers count as labels.
    within
        An `obs` column, such as the cell type, in each of whose groups to compare separately.
    covariates
        `obs` columns to adjust for, such as sex or batch. Each sample takes its cells' mean.
    min_cells
        A sample counts at a level, in a group, only if it has so many cells there.
    moderate
        Give means of few cells less weight, and let programmes share evidence about their
        variance, which adds power when samples are few. False is ordinary least squares.

    Returns
    -------
    A row for each programme, group and level other than the reference.

    `component`, `name`, `group`, `level`
        What was compared. Without `within`, the group is `"all"`.
    `effect`, `ci_low`, `ci_high`
        The level minus the reference, in standard deviations of all cells' activity, with its 95%
        interval. For a numeric condition it is the change per unit.
    `p_value`, `fdr`
        A two-sided t-test, and Benjamini and Hochberg's rate over the whole table. They are NaN
        where either side has only one sample.
    `n_samples`, `n_cells`
        How many lie behind the row, at the level and the reference together.

    The comparison is also kept in `uns[key]`, unless `adata` is a view.

    Examples
    --------
    >>> import facet_dask as fd
    >>> study = fd.Simulation(1_200, 2_000, 3, n_activities=1, n_donors=8, condition_effect=3)
    >>> adata = study.to_anndata()
    >>> fd.tl.facet(adata, 4)
    >>> table = fd.tl.compare(adata, "condition", sample="donor", reference="control")
    >>> table[["level", "n_samples"]].drop_duplicates().values.tolist()
    [['treated', 8]]
    """
    check_count("min_cells", min_cells)
    result, covariates = Result.of(adata, key), as_names(covariates)
    if within is not None and within in (condition, sample):
        raise FacetError(f"`within` must not be {within!r}: name a column such as the cell type.")
    choices: dict[str, Any] = {"reference": reference, "within": within, "min_cells": min_cells}
    study = Study.of(result, condition, sample, covariates=covariates, **choices)
    parts = [_in_group(study, condition, *group, moderate=moderate) for group in study.by_group()]
    if not parts:
        sides = (
            f"{study.level_names[0]!r} and another level" if study.numbers is None else "two values"
        )
        raise FacetError(
            f"No group of cells has {sides} of {condition!r}, each with {min_cells} cells in a "
            "sample. Check `condition` and `within`, or lower `min_cells`."
        )
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    confounded = arrays.pop("confounded")
    comparison = Comparison(
        condition=condition,
        sample=sample,
        reference=study.level_names[0] if study.numbers is None else "",
        within=within or "",
        covariates=", ".join(covariates),
        n_obs=adata.n_obs,
        **arrays,
    )
    _refuse_erased(result, comparison)
    _refuse_untestable(comparison, confounded)
    _describe(comparison, study)
    if not adata.is_view:  # Writing to a view would copy its matrix.
        current = (old for old in result.comparisons if old.n_obs == adata.n_obs)
        others = [old for old in current if old.question != comparison.question]
        amend(result, comparisons=[*others, comparison])
    return comparison.table(result.names)


def _in_group(
    study: Study, condition: str, group: str, levels: Indices, means: SampleMeans, *, moderate: bool
) -> dict[str, Any]:
    """One group's rows of the arrays of a `Comparison`."""
    names = study.level_names[levels[1:]] if study.numbers is None else text([condition])
    found = estimate_effects(means, moderate=moderate)
    # A sample with one level says nothing in a comparison within samples.
    has_several = np.bincount(means.samples)[means.samples] > 1
    everything = np.ones_like(has_several)
    n_samples, n_cells = np.where(
        found.paired, _behind(means, has_several), _behind(means, everything)
    )
    counts = {"n_samples": n_samples, "n_cells": n_cells}
    return {"groups": text([group] * len(names)), "levels": names, **counts, **found._asdict()}


def _behind(means: SampleMeans, counted: Mask) -> Indices:
    """The samples and the cells of each level and the reference together, among some rows."""
    if means.numbers is not None:
        return np.array([[len(np.unique(means.samples[counted]))], [means.n_cells @ counted]])
    in_reference = np.bincount(means.samples, counted & (means.levels == 0))
    further = np.bincount(means.levels, counted * (1 - in_reference[means.samples]))[1:]
    cells = np.bincount(means.levels, counted * means.n_cells)
    return np.array([in_reference.sum() + further, cells[0] + cells[1:]], dtype=int)


def _refuse_erased(result: Result, found: Comparison) -> None:
    """A fit's covariates leave the activity, and take with them what would be compared."""
    removed = {term.name for term in result.model.confounders} - {result.params.get("batch_key")}
    for name in [found.condition] + [found.sample] * (not found.paired.all()):
        if name in removed:
            raise FacetError(
                f"The fit regressed out {name!r}, and with it the effect of {found.condition!r}. "
                "Fit again without that covariate; `batch_key` leaves the activity alone."
            )


def _refuse_untestable(found: Comparison, confounded: Mask) -> None:
    if lost := sorted(set(found.levels[confounded]) - set(found.levels[~confounded])):
        what = f" ({format_list(lost)})" if found.reference else ""
        raise FacetError(
            f"The condition {found.condition!r}{what} is confounded with the covariates "
            f"({found.covariates}): their effects cannot be told apart. Leave out the covariate "
            "that follows the condition, and bear in mind that it may explain what you find."
        )
    if np.isnan(found.error).all():
        raise FacetError(
            f"The design has no replicates: too few samples of {found.sample!r} stand behind the "
            f"levels of {found.condition!r}. A test needs two on each side, and one more for each "
            "covariate. Cells are not replicates; `fd.get.associations` describes them untested."
        )


def _describe(found: Comparison, study: Study) -> None:
    """Say how the design was read, and what could not be tested."""
    ways = {0: "unpaired", len(found.paired): "paired"}
    against = f" against {found.reference!r}" if found.reference else ", as a number"
    logger.info(
        "Compared %r%s, in %d samples of %r: %s.",
        found.condition,
        against,
        len(np.unique(study.samples)),
        found.sample,
        ways.get(int(found.paired.sum()), "paired where the samples allow"),
    )
    tested = np.isfinite(found.error).any(axis=1)
    untested = {"groups": set(study.group_names) - set(found.groups[tested])}
    if found.reference:
        untested["levels"] = set(study.level_names[1:]) - set(found.levels[tested])
    for kind, names in untested.items():
        if names:
            listed = format_list(sorted(names), 10)
            warn(f"These {kind} have too few samples to be tested: {listed}.", routine=True)
