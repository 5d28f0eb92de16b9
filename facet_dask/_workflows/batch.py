"""Many files: each fitted alone, or all with one model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from facet_dask._engine.plan import Allowance, local_threads, thread_share
from facet_dask._pipeline.scoring import Scores
from facet_dask._process.progress import track
from facet_dask._storage.location import Location
from facet_dask._workflows.run import Run
from facet_dask.errors import FacetError, MemoryLimitError, collected_warnings
from facet_dask.io._joint import sharing_names, stack

if TYPE_CHECKING:
    from distributed import Client

Status = Literal["fitted", "skipped", "failed"]

# One core does a file of this size in about the time that any fit takes.
_SMALL_FILE_BYTES = 100e6
_MAX_SIDE_BY_SIDE = 8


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
    """Small files side by side, each with a share of the memory; then the others in turn."""
    threads = sum(client.nthreads().values()) if client else local_threads()
    small = [number for number, run in enumerate(runs) if _is_small(run.source)]
    slots = max(min(threads, len(small), _MAX_SIDE_BY_SIDE), 1)
    outcomes: dict[int, Outcome] = {}
    room = Allowance.here(limit)

    def attempt(number: int, share: int) -> None:
        run, started = runs[number], perf_counter()
        memory = limit if share == 1 else room.limit - max(room.free, 0) * (share - 1) // share
        token = thread_share.set(max(local_threads() // share, 1))
        try:
            if run.earlier and run.is_met_by(run.earlier[0], run.signature):
                outcome = _summary(run, run.earlier[0], run.earlier[0].n_cells, "skipped")
            else:
                run.check()
                fitted = Result.of(run.execute(client=client, memory_limit=memory), run.key)
                outcome = _summary(run, fitted, fitted.n_cells, "fitted")
            after(run)
        except Exception as error:  # Whatever one file does, the others go on.
            if share > 1 and isinstance(error, MemoryLimitError):
                return  # It gets the whole limit later.
            outcome = _failure(run, error)
        finally:
            thread_share.reset(token)
        outcomes[number] = replace(outcome, seconds=_since(started))
        announce(outcomes[number])
        advance(1)

    with track("files", len(runs)) as advance:
        with ThreadPoolExecutor(slots) as pool:  # An error in `map` cancels what has not begun.
            list(pool.map(attempt, small, [slots] * len(small)))
        for number in range(len(runs)):
            if number not in outcomes:
                attempt(number, 1)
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


def _is_small(source: Location) -> bool:
    with suppress(FacetError):  # Its own attempt will say what is wrong.
        return source.size() < _SMALL_FILE_BYTES
    return True


def _summary(run: Run, record: Record, n_cells: int, status: Status) -> Outcome:
    explained, said = round(float(record.variance_ratio.sum()), 4), " ".join(record.warnings)
    return Outcome(repr(run.source), repr(run.target), status, n_cells, explained, message=said)


def _failure(run: Run, error: Exception) -> Outcome:
    cause = error if isinstance(error, FacetError) else f"{type(error).__name__}: {error}"
    return Outcome(repr(run.source), "", "failed", message=run.source.scrub(str(cause)))
