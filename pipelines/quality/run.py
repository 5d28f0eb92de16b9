"""Measure how good the default programmes are, and write the manual's tables.

FACET_DASK_DATA=... python pipelines/quality/run.py [SECTION...]
"""

import sys
import time
from functools import cache
from pathlib import Path

import designs
import measures
import numpy as np
import pandas as pd
from rivals import RIVALS, Factors, factorise

import facet_dask as fd

TABLES = Path(__file__).parents[2] / "docs/quality"
OURS = "facet-dask"
SEEDS = range(5)
NOISE_CELLS = (1_000, 3_000, 10_000, 30_000, 100_000)
# The share of same-batch neighbours that release 0.2.0 reached on the two protocols.
MIXOLOGY_TARGET = 0.594


def judged(value, *, least=-np.inf, most=np.inf, style=".2f"):
    """A figure that says so if it misses its target."""
    return f"{value:{style}}" if least <= value <= most else f"**{value:{style}} (missed)**"


def fitted(adata, **options):
    fd.tl.facet(adata := adata.copy(), **options)
    return adata


def planted():
    """Ours alone, on several seeds of each design."""
    for design in designs.PLANTED:
        runs = pd.DataFrame([_on_planted(designs.planted(design, seed)) for seed in SEEDS])
        truth, means = len(designs.planted(design).names), runs.mean()
        errors = (runs["number"] - truth).abs()
        yield {
            "Design": design,
            "Planted": truth,
            "Found": ", ".join(map(str, runs["number"])),
            "Within one": judged((errors <= 1).mean(), least=0.51, style=".0%"),
            "Largest error": judged(errors.max(), most=2, style="d"),
            "Cells": judged(means["cells"], least=0.95, style=".3f"),
            "Rare type's cells": judged(means["rare"], least=0.8),
            "Listed genes right": judged(means["listed"], least=0.9, style=".3f"),
            "Members' precision": judged(means["precision"], least=0.95, style=".3f"),
            "Members' recall": judged(means["recall"], least=0.9, style=".3f"),
        }


def _on_planted(simulation):
    adata = fitted(simulation.to_anndata())
    scores, weights = _scores_and_members(adata)
    cells = measures.planted_recovery(simulation, scores, weights)["cells"]
    precision, recall = measures.precision_and_recall(simulation, scores, fd.get.members(adata))
    return {
        "number": scores.shape[1],
        "cells": cells.mean(),
        "rare": cells.iloc[simulation.n_programmes - 1],
        "listed": measures.precision_and_recall(simulation, scores, fd.get.genes(adata))[0],
        "precision": precision,
        "recall": recall,
    }


def _scores_and_members(adata):
    fd.tl.members(adata)
    scores = fd.get.scores(adata)
    return scores, measures.as_weights(fd.get.members(adata), adata.var_names, scores.shape[1])


def planted_rivals():
    """All methods on the first seed of each design. The others are told the true number."""
    _on_planted(designs.planted("Typical"))  # Compiles, so that the times below do not.
    for design in designs.PLANTED:
        adata = (simulation := designs.planted(design)).to_anndata()
        started, truth = time.process_time(), len(simulation.names)
        ours = Factors(*_scores_and_members(fitted(adata)), time.process_time() - started)
        results = {OURS: ours} | {name: factorise(name, adata, truth) for name in RIVALS}
        # cNMF does not centre, and can spend a component on the background that all cells share.
        results["cNMF, one spare"] = factorise("cNMF", adata, truth + 1)
        for name, (scores, weights, seconds) in results.items():
            found = measures.planted_recovery(
                simulation, scores, weights, either_sign=name == "PCA"
            )
            yield {
                "Design": design,
                "Method": name,
                "Components": scores.shape[1],
                "Cells": f"{found['cells'].mean():.3f}",
                "Genes": f"{found['genes'].mean():.3f}",
                "Correlation with the activity": f"{found['correlation'].mean():.3f}",
                "CPU seconds": f"{seconds:.3g}",
            }


def noise():
    for n_cells in NOISE_CELLS:
        counts = [_number_found(designs.noise(n_cells, seed).to_anndata()) for seed in SEEDS]
        yield {
            "Cells": f"{n_cells:,}",
            "Programmes found": ", ".join(judged(count, most=0, style="d") for count in counts),
        }


def _number_found(adata):
    try:
        fd.tl.facet(adata)
    except fd.FacetError as error:
        if "n_comps" not in str(error):  # Any other refusal is no verdict on the noise.
            raise
        return 0
    return fd.get.scores(adata).shape[1]


@cache
def _real_fits():
    return {name: fitted(adata) for name, adata in designs.labelled()}


@cache
def _precisions(name):
    """Types × methods. The others are given as many components as we found."""
    adata = _real_fits()[name]
    ours, labels = fd.get.scores(adata), adata.obs["cell_type"]
    scores = {OURS: ours} | {r: factorise(r, adata, ours.shape[1]).scores for r in RIVALS}
    return pd.DataFrame(
        {
            method: measures.precision_by_type(found, labels, either_sign=method == "PCA")
            for method, found in scores.items()
        }
    )


def _beside_rivals(values):
    """Each method's figure, with the best in bold."""
    values = values.round(2)
    return {n: f"**{v:.2f}**" if v == values.max() else f"{v:.2f}" for n, v in values.items()}


def resolved():
    table = pd.DataFrame({name: _precisions(name).mean() for name in _real_fits()})
    table["Mean"] = table.mean(axis=1)
    numbers = {name: fd.get.scores(adata).shape[1] for name, adata in _real_fits().items()}
    for name, values in table.items():
        leads = values[OURS] - values
        yield {
            "Data": name,
            "Components": numbers.get(name, ""),
            **_beside_rivals(values),
            "Lead over PCA": judged(leads["PCA"], least=0.04, style="+.3f"),
            "Lead over cNMF": judged(leads["cNMF"], least=0, style="+.3f"),
        }


def rare():
    rows = {
        (name, label, (adata.obs["cell_type"] == label).sum()): _precisions(name).loc[label]
        for name, adata in _real_fits().items()
        for label in measures.rare_types(adata.obs["cell_type"])
    }
    rows["Mean", "", ""] = pd.DataFrame(rows.values()).mean()
    for (name, label, size), values in rows.items():
        yield {
            "Data": name,
            "Type": label,
            "Cells": size,
            **_beside_rivals(values),
            "Ours above 0.8 by": judged(values[OURS] - 0.8, least=0, style="+.2f"),
        }


def scores():
    """Ours alone: whether scores are specific, stable, and blind to depth."""
    table = pd.DataFrame({name: _on_real(adata) for name, adata in _real_fits().items()})
    table["Mean"] = table.mean(axis=1)
    for name, values in table.items():
        yield {
            "Data": name,
            "Nearest score's correlation": judged(values["neighbour"], most=0.35),
            "Stability": judged(values["stability"], least=0.62),
            "Shift at half depth, median": judged(values["median"], most=0.08, style=".3f"),
            "Shift, largest": judged(values["largest"], most=0.08, style=".3f"),
        }


def _on_real(adata):
    shifts = measures.half_depth_shift(adata, adata.obs["cell_type"])
    fd.tl.stability(adata)
    return {
        "neighbour": measures.neighbour_correlation(fd.get.scores(adata)),
        "stability": fd.get.programmes(adata)["stability"].mean(),
        "median": np.median(shifts),
        "largest": shifts.max(),
    }


def batches():
    pbmc3k = designs.real("pbmc3k")
    for seed in range(3):
        row, shares = _mixing(measures.unequal_split(pbmc3k, seed))
        change = judged(shares["batch_key"] - shares["none"], least=-0.03, most=0.03, style="+.3f")
        yield {"Data": f"pbmc3k, split {seed + 1}", **row, "Change": f"{change} from uncorrected"}
    row, shares = _mixing(designs.real("mixology_two_protocols"))
    change = judged(round(shares["batch_key"], 3) - MIXOLOGY_TARGET, most=0, style="+.3f")
    yield {"Data": "mixology_two_protocols", **row, "Change": f"{change} from {MIXOLOGY_TARGET}"}


def _mixing(adata):
    ways = {"none": {}, "covariates": {"covariates": "batch"}, "batch_key": {"batch_key": "batch"}}
    batch = adata.obs["batch"]
    shares = {
        way: measures.same_batch_share(fitted(adata, **options).obsm["X_facet"], batch)
        for way, options in ways.items()
    }
    row = {
        "Ideal": measures.ideal_same_batch_share(adata.obs["cell_type"], batch),
        "Uncorrected": shares["none"],
        "Centred": shares["covariates"],
        "`batch_key`": shares["batch_key"],
    }
    return {column: f"{share:.3f}" for column, share in row.items()}, shares


SECTIONS = {
    section.__name__: section
    for section in (planted, noise, scores, batches, resolved, rare, planted_rivals)
}


def main(names):
    if unknown := set(names) - set(SECTIONS):
        raise SystemExit(f"There is no section {min(unknown)!r}. Choose from {list(SECTIONS)}.")
    TABLES.mkdir(exist_ok=True)
    for name in names or SECTIONS:
        rows = []
        for row in SECTIONS[name]():
            print(name, *row.values(), sep=" | ", flush=True)
            rows.append(row)
        text = pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True)
        (TABLES / f"{name}.md").write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
