"""The file that describes a job queue."""

from __future__ import annotations

import re
from typing import Any

import yaml

from facet_dask._storage.location import Location
from facet_dask._storage.text import open_text
from facet_dask.errors import FacetError, format_list

QUEUES = {
    name.lower(): f"{name}Cluster"
    for name in ("SLURM", "PBS", "SGE", "LSF", "OAR", "Moab", "HTCondor")
}


def read_cluster_file(path: str) -> tuple[str, int, dict[str, Any]]:
    """The kind of queue, the number of jobs, and the keywords of its dask-jobqueue class.

    The file is YAML or JSON: flat with a `type`, or nested as in Dask's own `jobqueue.yaml`.
    """
    location = Location.of(path)

    def load() -> Any:
        with open_text(location) as lines:
            # Every scalar as text: YAML would read the walltime 10:00:00 as the number 36000.
            try:
                return yaml.load("".join(lines), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise FacetError(f"{path} is not valid YAML: {error}") from None

    options = _settings(location.attempt(load))
    if not isinstance(options, dict):
        raise FacetError(f"{path} must hold settings, as lines such as `type: slurm`.")
    if isinstance(options.get("jobqueue"), dict):
        options |= options.pop("jobqueue")
    if sections := [name for name in QUEUES if isinstance(options.get(name), dict)]:
        options = {"type": sections[0], **options.pop(sections[0]), **options}
        if "name" in options:  # Dask's setting is the keyword `job_name`; `name` is another.
            options.setdefault("job_name", options.pop("name"))
    kind = str(options.pop("type", "")).lower().removesuffix("cluster")
    if kind not in QUEUES or len(sections) > 1:
        raise FacetError(
            f"{path} must name one queue, as in `type: slurm`: {format_list(QUEUES, 9)}."
        )
    n_jobs = options.pop("jobs", 1)
    if not isinstance(n_jobs, int) or n_jobs < 1 or "n_workers" in options:
        raise FacetError(f"In {path}, set the size of the cluster with `jobs`, a whole number.")
    return kind, n_jobs, options


def _settings(node: Any) -> Any:
    """Keys as Python keywords in any letter case, and plain numbers and flags as such."""
    if isinstance(node, dict):
        keys = [key.strip().lower().replace("-", "_") for key in node]
        if repeated := {key for key in keys if keys.count(key) > 1}:
            raise FacetError(f"The cluster file sets {format_list(repeated)} twice. Keep one.")
        found = zip(keys, map(_settings, node.values()), strict=True)
        return {key: value for key, value in found if value is not None}
    if not isinstance(node, str):
        return node
    if re.fullmatch(r"0|[1-9]\d*", node):
        return int(node)
    return {"true": True, "false": False, "null": None, "~": None, "": None}.get(node.lower(), node)
