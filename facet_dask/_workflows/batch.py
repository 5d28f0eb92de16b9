"""Many files: each fitted alone, or all with one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from facet_dask._annotated.record import Record
from facet_dask._annotated.results import Result
from facet_dask._annotated.storing import store
from facet_dask._engine.checkpoint import digest, kept_until_done
from facet_dask._pipeline.scoring import Scores
from facet_dask._process.progress import track
from facet_dask._workflows.run import Run
from facet_dask._workflows.whole_files import Fitted, fit_on_workers
from facet_dask.errors import FacetError, collected_warnings, warn
from facet_dask.io._joint import sharing_names, stack

if TYPE_CHECKING:
    from distributed import Client

Status = Literal["fitted", "skipped", "failed"]

# One core does a file of this size in about the time that any fit takes.
_SMALL_FILE_BYTES = 100e6


@dataclass(frozen=True)
class Outcome:
    """A row of the summary. `message` is the cause of a failure, or the result's warnings."""

    input: str
    output: str
    status: Status
    n_cells: int = 0
    variance_ratio: float = np.nan
    seconds: float = 0.0
    message: str = ""


def fit_each(
    runs: Sequence[Run],
    *,
    client: Client | None,
    limit: str | None,
    after: Callable[[Run], None],
    announce: Callable[[Outcome], None],
) -> list[Outcome]:
    """Small files on worker processes; then the others in turn, and any that a worker failed."""
    outcomes: dict[int, Outcome] = {}

    def attempt(number: int, fitted: Fitted | None = None) -> None:
        run, started = runs[number], perf_counter() - (fitted.seconds if fitted else 0)
        try:
            record: Record | None
            status: Status = "fitted"
            if fitted:
                record = _write(run, fitted)
            elif record := _finished(run):
                status = "skipped"
            else:
                run.check()
                record = Result.of(run.execute(client=client, memory_limit=limit), run.key)
            outcome = _summary(run, record, record.n_cells, status)
            after(run)
        except Exception as error:  # Whatever one file does, the others go on.
            outcome = _failure(run, error)
        outcomes[number] = replace(outcome, seconds=_since(started))
        announce(outcomes[number])
        advance(1)

    with track("files", len(runs)) as advance:
        small = {number: run for number, run in enumerate(runs) if _suits_a_worker(run)}
        for number, fitted in fit_on_workers(small, client, limit):
            attempt(number, fitted)
        for number in range(len(runs)):
            if number not in outcomes:
                attempt(number)
    return [outcomes[number] for number in range(len(runs))]


def fit_jointly(
    runs: Mapping[str, Run],
    *,
    client: Client | None,
    limit: str | None,
    after: Callable[[Run], None],
) -> list[Outcome]:
    """One model for all files. Each output holds it, with its own cells' scores."""
    first, started = next(iter(runs.values())), perf_counter()
    if any(run.options != first.options for run in runs.values()):
        raise FacetError("A joint fit has one set of options. Remove those of single files.")
    signature = digest([(name, run.signature) for name, run in runs.items()])
    earlier = [run.earlier for run in runs.values()]
    results = [found for found in earlier if found and first.is_met_by(found[0], signature)]
    status: Status = "skipped" if len(results) == len(runs) else "fitted"
    if status == "fitted":
        for run in runs.values():
            run.check()
        with collected_warnings(), kept_until_done(first.default_checkpoint()):
            results = _fit_parts(runs, signature, client=client, memory_limit=limit)
    for run in runs.values():
        after(run)
    return [
        replace(_summary(run, *result, status), seconds=_since(started))
        for run, result in zip(runs.values(), results, strict=True)
    ]


def _fit_parts(
    runs: Mapping[str, Run], signature: str, **resources: Any
) -> list[tuple[Record, int]]:
    """Fit the stacked files, and write each one's share. Returns the result with each size."""
    run, written = next(iter(runs.values())), list[tuple[Record, int]]()
    parts = sharing_names((name, each.read()) for name, each in runs.items())
    options = dict(run.options)
    matrix: dict[str, Any] = {
        name: options.pop(name) for name in ("layer", "use_raw") if name in options
    }
    joint = stack(parts, join="inner", **matrix)
    replace(run, options=options).fit(joint, checkpoint=run.default_checkpoint(), **resources)
    result = Result.of(joint)
    loadings = pd.DataFrame(joint.varm["facet"], index=joint.var_names)
    projection = {"use_raw": False, **matrix, "normalize": result.params["normalize"]}
    for name in runs:
        part = parts.pop(name)  # With its copy of the result, each is let go once it is written.
        own = (joint.obs["file"] == name).to_numpy()
        scores = Scores(result.embedding[own], result.scores[own])
        if "file" not in part.obs:
            part.obs["file"] = name
        store(
            part,
            replace(result, projection=projection),
            scores,
            loadings,
            key_added=None,
            var=joint.var,
        )
        runs[name].write(part, signature)
        written.append((result, part.n_obs))
    return written


def _since(started: float) -> float:
    return round(perf_counter() - started, 2)


def _finished(run: Run) -> Record | None:
    """The earlier result, if it has all that this run would make."""
    return run.earlier[0] if run.earlier and run.is_met_by(run.earlier[0], run.signature) else None


def _suits_a_worker(run: Run) -> bool:
    with suppress(Exception):  # Its own attempt will say what is wrong.
        if run.source.size() < _SMALL_FILE_BYTES and not _finished(run):
            run.check()
            return bool(run.signature)  # It is now cached, and travels with the run.
    return False


def _write(run: Run, fitted: Fitted) -> Record:
    with collected_warnings():
        for message in fitted.warnings:
            warn(message, routine=True)
        run.write(fitted.adata, run.signature)
    return Result.of(fitted.adata, run.key)


def _summary(run: Run, record: Record, n_cells: int, status: Status) -> Outcome:
    explained, said = round(float(record.variance_ratio.sum()), 4), " ".join(record.warnings)
    return Outcome(repr(run.source), repr(run.target), status, n_cells, explained, message=said)


def _failure(run: Run, error: Exception) -> Outcome:
    cause = error if isinstance(error, FacetError) else f"{type(error).__name__}: {error}"
    return Outcome(repr(run.source), "", "failed", message=run.source.scrub(str(cause)))
