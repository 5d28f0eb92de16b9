"""The cells of a study, averaged by group, sample and level of a condition."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from facet_dask._annotated.columns import column, is_numeric, text
from facet_dask._annotated.confounders import labels
from facet_dask._annotated.rereading import scored_cells
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import amend
from facet_dask._core.contrasts import SampleMeans
from facet_dask._core.linear_model import indicators
from facet_dask._core.types import Floats, Indices, Mask
from facet_dask.errors import FacetError, format_list, logger

ALL_CELLS = "all"
_CONTROLS = (
    "baseline|control|ctrl|dmso|healthy|mock|non.?targeting|normal|ntc?|unstim(ulated)?|untreated|"
    "vehicle|wild.?type|wt"
)
# A numeric condition may be a dose or a time, with a few values in a sample, but no more.
_MAX_VALUES_IN_A_SAMPLE = 20
_MAX_COVARIATE_LEVELS = 500
# One sample carries a programme if the others have under this part of their share of its cells.
_LEFT_TO_OTHERS, _FEWEST_ACTIVE = 0.2, 10


def levels_of(values: pd.Series) -> tuple[Indices, NDArray[np.object_]]:
    """Each cell's level, or -1 if it has none, and the levels' names in the column's own order."""
    codes, found = pd.factorize(values, sort=values.dtype != object)
    merged, names = labels(pd.Series(found))
    order = np.arange(len(names)) if values.dtype == object else pd.unique(merged)
    order = order[~names[order].str.strip().isin(["", "inf", "-inf"])]
    places = np.append(pd.Index(order).get_indexer(merged), -1)
    return places[codes], text(names[order])


def carriers(result: Result, sample: str) -> NDArray[np.object_]:
    """For each programme, the one sample that holds nearly all its most active cells, or ""."""
    codes, names = levels_of(column(result.adata.obs, sample, "sample"))
    found, scores = text([""] * len(result.names)), result.scores
    known = (codes >= 0) & _scored(result)
    codes = codes[known]
    if np.count_nonzero(sizes := np.bincount(codes)) < 2 or len(codes) < 2 * _FEWEST_ACTIVE:
        return found
    for component in range(len(found)):
        activity = scores[known, component].astype(np.float64)
        squares = np.maximum(activity - activity.mean(), 0) ** 2
        if not squares.any():
            continue
        # The number of equally active cells that would be as concentrated.
        count = max(int(squares.sum() ** 2 / (squares @ squares)), _FEWEST_ACTIVE)
        active = np.bincount(codes[np.argpartition(-activity, count)[:count]], minlength=len(sizes))
        left = (1 - active / count) / (1 - sizes / len(codes))
        # A sample that holds most cells would hold most of any few by chance.
        is_telling = count * (1 - sizes / len(codes)) >= _FEWEST_ACTIVE / 2
        if (sole := np.flatnonzero((left < _LEFT_TO_OTHERS) & is_telling)).size:
            found[component] = names[sole[0]]
    return found


def _scored(result: Result) -> Mask:
    """The cells that count: droplets below `min_counts` have rows, but no activity."""
    kept = scored_cells(result)
    return np.ones(result.adata.n_obs, bool) if kept is None else kept


def name_samples(result: Result, sample: str) -> None:
    """Record which column holds the samples, and which programmes only one of them carries."""
    amend(result, sample=sample, carried_by=carriers(result, sample))


@dataclass(frozen=True, kw_only=True)
class Study:
    """A row for each group, sample and level with enough cells, sorted in that order.

    Activity is in standard deviations of all cells, from their mean. Level 0 is the reference,
    unless the condition is numeric: then `numbers` holds each level's value.
    """

    group_names: NDArray[np.object_]
    level_names: NDArray[np.object_]
    numbers: Floats | None
    groups: Indices
    samples: Indices
    levels: Indices
    n_cells: Indices
    activity: Floats
    squares: Floats  # Of the cells' deviations from their row's mean.
    covariates: Floats

    @classmethod
    def of(
        cls,
        result: Result,
        condition: str,
        sample: str,
        *,
        reference: Any,
        within: str | None,
        covariates: Sequence[str] = (),
        min_cells: int,
    ) -> Study:
        obs = result.adata.obs
        for option, name in {"condition": condition, "sample": sample, "within": within}.items():
            if not isinstance(name, Hashable):
                raise FacetError(f"`{option}` takes the name of one column. Join several into one.")
        levels, level_names, numbers = _condition(column(obs, condition, "condition"), reference)
        samples, _ = levels_of(column(obs, sample, "sample"))
        groups, group_names = np.zeros_like(samples), text([ALL_CELLS])
        if within is not None:
            groups, group_names = levels_of(column(obs, within, "within"))
        codes, scored = np.array([groups, samples, levels]), _scored(result)
        cells = np.flatnonzero((codes >= 0).all(axis=0) & scored)
        if not len(cells):
            named = " and ".join(repr(name) for name in (condition, sample, within) if name)
            raise FacetError(f"No cell has a value in each of {named}. Choose other columns.")
        if n_unlabelled := scored.sum() - len(cells):
            logger.info("Left out %d cells that lack a label.", n_unlabelled)
        shape = tuple(codes.max(axis=1) + 1)
        keys, rows, sizes = np.unique(
            np.ravel_multi_index(tuple(codes[:, cells]), shape),
            return_inverse=True,
            return_counts=True,
        )
        groups, samples, levels = np.unravel_index(keys, shape)
        if numbers is not None:
            _refuse_values_of_cells(condition, samples, levels)
        if not (kept := sizes >= min_cells).any():
            raise FacetError(
                f"No sample of {sample!r} has {min_cells} cells at one level of {condition!r}. "
                "`sample` must name the replicates, such as donors. Or lower `min_cells`."
            )
        cells, rows = cells[kept[rows]], (np.cumsum(kept) - 1)[rows[kept[rows]]]
        activity, squares = _moments(result.scores, scored, cells, rows)
        terms = [_covariate(column(obs, name, "covariates"), cells, rows) for name in covariates]
        return cls(
            group_names=group_names,
            level_names=level_names,
            numbers=numbers,
            groups=groups[kept],
            samples=samples[kept],
            levels=levels[kept],
            n_cells=sizes[kept],
            activity=activity,
            squares=squares,
            covariates=np.hstack([activity[:, :0], *terms]),
        )

    def by_group(self) -> Iterator[tuple[str, Indices, SampleMeans]]:
        """Each group that has something to compare: its name, its levels, and its means."""
        found, starts = np.unique(self.groups, return_index=True)
        for group, rows in zip(found, map(slice, starts, [*starts[1:], None]), strict=True):
            present, levels = np.unique(self.levels[rows], return_inverse=True)
            if len(present) < 2 or (self.numbers is None and present[0] != 0):
                continue
            n_cells = self.n_cells[rows]
            means = SampleMeans(
                samples=np.unique(self.samples[rows], return_inverse=True)[1],
                levels=levels,
                n_cells=n_cells,
                activity=self.activity[rows],
                covariates=self.covariates[rows],
                cell_variance=self.squares[rows].sum(axis=0) / max(int((n_cells - 1).sum()), 1),
                numbers=None if self.numbers is None else self.numbers[present],
            )
            yield self.group_names[group], present, means


def _condition(
    values: pd.Series, reference: Any
) -> tuple[Indices, NDArray[np.object_], Floats | None]:
    """Each cell's level, the names with the reference first, and the values if they are numbers."""
    codes, names = levels_of(values)
    if len(names) < 2:
        raise FacetError(
            f"The column {values.name!r} has {f'only {names[0]!r}' if len(names) else 'no values'}"
            ", so there is nothing to compare. Choose another `condition`."
        )
    if reference is None and is_numeric(values):
        return codes, names, names.astype(float)
    first = _reference(str(values.name), names, reference)
    order = np.append(first, np.delete(np.arange(len(names)), first))
    return np.append(np.argsort(order), -1)[codes], names[order], None


def _reference(condition: str, names: NDArray[np.object_], reference: Any) -> int:
    choices = format_list([repr(name) for name in names], 20)
    if reference is not None:
        for spelling in (str(reference), labels(pd.Series([reference]))[1][0]):
            if spelling in names:
                return list(names).index(spelling)
        raise FacetError(f"`reference` is {reference!r}, but {condition!r} has: {choices}.")
    controls = np.flatnonzero(pd.Index(names).str.fullmatch(_CONTROLS, case=False))
    if len(controls) == 1 or len(names) == 2:
        return int(controls[0]) if len(controls) == 1 else 0
    raise FacetError(f"Name the `reference` level of {condition!r}: one of {choices}.")


def _refuse_values_of_cells(condition: str, samples: Indices, levels: Indices) -> None:
    held = np.bincount(np.unique([samples, levels], axis=1)[0]).max()
    if held > _MAX_VALUES_IN_A_SAMPLE:
        raise FacetError(
            f"{condition!r} takes {held:,} values within one sample, so it describes cells and "
            "not samples. Cut it into a few levels, or see `fd.get.associations`."
        )


def _moments(
    scores: NDArray[Any], scored: Mask, cells: Indices, rows: Indices
) -> tuple[Floats, Floats]:
    """Each row's mean and sum of squared deviations, of the standardised scores."""
    sizes = np.bincount(rows)
    means, squares = np.zeros((2, len(sizes), scores.shape[1]))
    # One programme at a time: a double-precision copy of them all would be the largest array.
    for component in range(scores.shape[1]):
        every = scores[scored, component].astype(np.float64)
        values = (scores[cells, component] - every.mean()) / (every.std(ddof=1) or 1)
        means[:, component] = mean = np.bincount(rows, values) / sizes
        squares[:, component] = np.bincount(rows, (values - mean[rows]) ** 2)
    return means, squares


def _covariate(values: pd.Series, cells: Indices, rows: Indices) -> Floats:
    """Each row's standardised mean of a number, or its share of cells with each label."""
    values, sizes = values.iloc[cells], np.bincount(rows)[:, None]
    if is_numeric(values):
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        _refuse_gaps(values, np.count_nonzero(~np.isfinite(numbers)))
        means = np.bincount(rows, numbers - numbers[0])[:, None] / sizes
        return (means - means.mean()) / (means.std() or 1)
    codes, names = levels_of(values)
    _refuse_gaps(values, np.count_nonzero(codes < 0))
    if len(names) > _MAX_COVARIATE_LEVELS:
        raise FacetError(
            f"The covariate {values.name!r} has {len(names):,} levels, and the limit is "
            f"{_MAX_COVARIATE_LEVELS}. If they are the replicates, name it as `sample`."
        )
    counts: sparse.csr_array = indicators(rows, len(sizes)).T @ indicators(codes, len(names))
    return counts.toarray()[:, 1:] / sizes


def _refuse_gaps(values: pd.Series, n_missing: int | np.intp) -> None:
    if n_missing:
        raise FacetError(
            f"The covariate {values.name!r} is missing in {n_missing:,} cells. Fill those values "
            "in, or leave their samples out."
        )
