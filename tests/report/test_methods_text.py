"""The methods section is true of every kind of result."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from support import SMALL_FLAGS, any_concerns, at_stage, cli, fitted, write_h5ad

import facet_dask as fd


@pytest.fixture
def says(report_text):
    def check(adata, *phrases, never=(), **options):
        text = report_text(adata, "methods", **options)
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert [phrase for phrase in never if phrase in text] == []

    return check


def test_a_default_fit(counts, says):
    fd.tl.facet(counts)
    fd.tl.members(counts)
    counts.uns["facet"]["version"], counts.uns["facet"]["libraries"]["numpy"] = "0.0.7", "1.2.3"
    says(
        counts,
        "400 cells with facet-dask 0.0.7",
        "numpy 1.2.3",
        f"their number: {counts.uns['facet']['n_candidates']} were tried",
        "Each programme’s size",
        "on the linear scale",
        "at most 0.001",
        "Solari OS. Corrected block sparse",
        "Benjamini Y",
        never=["Stability", "regressed out", "scored with", "Liberzon"],
    )


def test_masks_exclusions_layers_and_batches(counts, says):
    counts.layers["umi"], counts.var["chosen"] = counts.X, np.arange(300) < 250
    counts.obs = counts.obs.assign(
        good=np.arange(400) < 350, lane=np.tile(["a", "b"], 200), age=np.linspace(0, 1, 400)
    )
    options = {"batch_key": "lane", "covariates": "age", "layer": "umi", "max_value": None}
    with any_concerns():
        fitted(
            counts, mask_obs="good", mask_var="chosen", exclude_genes=["mito", "gene3"], **options
        )
    says(
        counts,
        "fitted to 350 cells",
        "cells marked in the column “good”",
        "the layer “umi”",
        "genes marked in the column “chosen”",
        "Excluded were: mitochondrial genes, gene3.",
        "Of 249 eligible genes, 100 were selected",
        "scaled to unit variance.",
        "within the batches of “lane”",
        "The effects of age were regressed out",
        "at most 12 genes",
        never=["chose their number"],
    )


def test_values_that_came_logged_and_a_threshold(counts, says):
    fd.tl.facet(logged := at_stage(counts, "logged"), 3, gamma=0.2, scale=False)
    never = ["Counts were normalised", "unit variance", "size was", "at most"]
    says(logged, "came logged", "A-SQ", "γ = 0.2", "Genes were centred.", never=never)


def test_aspca(counts, says):
    fd.tl.aspca(counts, 3)
    says(counts, "3 principal components", "Johnstone IM", never=["Solari"], key="aspca")


def test_projected_cells(counts, expected, says, report_text):
    new = at_stage(counts[:50].copy(), "logged")
    new = new[:, new.var_names != fd.get.genes(expected)["gene"][0]].copy()
    with any_concerns():
        fd.tl.project(new, expected, normalize=False)
    phrases = "fitted to 400 cells", "The 50 cells shown", "values came logged", "lacked 1 of"
    says(new, *phrases, never=["files"])
    assert "fitted to other data" in report_text(new)


def test_one_file_of_a_joint_fit(counts, tmp_path, says):
    counts.layers["umi"] = counts.X
    files = [write_h5ad(counts[n::2], tmp_path / f"{n}.h5ad") for n in (0, 1)]
    cli("batch", *files, "-o", tmp_path / "out", "--joint", "--layer", "umi", *SMALL_FLAGS)
    part = fd.read(tmp_path / "out/0.facet.h5ad")
    says(part, "400 cells, pooled", "the layer “umi”", never=["scored with that model"])


def test_recurrent_programmes(says, report_text):
    adata = fd.Simulation(600, 300, 3, 12, depth=600, n_donors=3).to_anndata()
    fd.tl.recurrent(adata, "donor", min_samples=3)
    phrases = "each of the 3 samples of “donor”", "cosine of 0.3", "at least 3 samples"
    says(adata, *phrases, never=["converged", "principal components were"], key="recurrent")
    text = report_text(adata, key="recurrent")
    assert "Reliable: found in 3 of 3 samples" in text
    assert "own version" in text


def test_imported_programmes(counts, says, report_text):
    model = fd.read_programmes({"first": counts.var.query("programme == 0").index})
    with pytest.raises(fd.FacetError, match="no cells"):
        report_text(model)
    fd.tl.project(counts, model)
    phrases = "from a dictionary were scored in 400 cells", "weighted sum"
    says(counts, *phrases, never=["were fitted", "selected", "Solari", "least-squares"])


def test_format_1(says):
    adata = ad.read_h5ad(Path(__file__).parents[1] / "annotated/format-1.h5ad")
    phrases = "facet-dask 0.1.0.", "batch, age were regressed out", "±10", "prepared as above"
    says(adata, *phrases, never=["offset", "linear scale"])
