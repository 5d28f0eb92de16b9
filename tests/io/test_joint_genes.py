import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import fitted, write_h5ad

import facet_dask as fd

N = 300
SYMBOLS = np.array([f"{'ABCDEFG'[n % 7]}P{n * n}-L" for n in range(N)], dtype=object)
IDS = np.array([f"ENSG{n * 7919 % 290_000:011d}" for n in range(1, N + 1)], dtype=object)
NAMINGS = {
    "symbols": pd.DataFrame(index=SYMBOLS),
    "dotted": pd.DataFrame(index=[name.replace("-", ".") for name in SYMBOLS]),
    "versions": pd.DataFrame(index=IDS + ".3"),
    "10x": pd.DataFrame({"gene_ids": IDS}, SYMBOLS),
    "census": pd.DataFrame({"feature_id": IDS, "feature_name": SYMBOLS}),
    "mouse": pd.DataFrame({"gene_ids": [n.replace("ENSG", "ENSMUSG") for n in IDS]}, SYMBOLS),
    "numbers": pd.DataFrame(index=range(N)),
}


def files(counts, namings, folder):
    """The cells in parts, each with its own names, and all but the first in another order."""
    paths = []
    for number, cells in enumerate(np.array_split(np.arange(counts.n_obs), len(namings))):
        order = np.random.default_rng(number).permutation(N) if number else np.arange(N)
        var = NAMINGS[namings[number]].iloc[order]
        if isinstance(NAMINGS[namings[number]].index, pd.RangeIndex):
            var = var.set_axis(np.arange(N).astype(str))
        part = ad.AnnData(counts.X[cells][:, order], counts.obs.iloc[cells], var)
        paths.append(write_h5ad(part, folder / f"{number}.h5ad"))
    return paths


@pytest.mark.parametrize(
    ("namings", "names"),
    [
        (["census", "census"], IDS),
        (["symbols", "census"], SYMBOLS),
        (["versions", "10x"], IDS + ".3"),
        (["symbols", "versions", "dotted", "10x"], SYMBOLS),
    ],
)
def test_files_that_name_their_genes_differently_are_joined(counts, tmp_path, namings, names):
    joint = fd.read_joint(files(counts, namings, tmp_path), join="outer")
    np.testing.assert_array_equal(joint.X.compute().toarray(), counts.X.toarray())
    assert joint.var_names.tolist() == names.tolist()
    fd.tl.facet(joint, 2)
    assert set(fd.get.genes(joint)["symbol"]) <= set(SYMBOLS)
    assert {name[:15] for name in joint.uns["facet"]["model"]["identifiers"]} <= set(IDS)


@pytest.mark.parametrize("join", ["inner", "outer"])
@pytest.mark.parametrize(
    ("namings", "cause"),
    [
        (["numbers", "numbers"], "never matched by position"),
        (["symbols", "versions"], "only 0 genes in common"),
        (["10x", "mouse"], "ENSG in 0, ENSMUSG in 1"),
    ],
)
def test_files_whose_genes_cannot_be_told_are_refused(counts, tmp_path, namings, cause, join):
    with pytest.raises(fd.FacetError, match=cause):
        fd.read_joint(files(counts, namings, tmp_path), join=join)


@pytest.mark.filterwarnings("ignore::facet_dask.errors.FacetWarning")
@pytest.mark.parametrize("join", ["inner", "outer"])
def test_a_joint_fits_own_files_get_their_scores_back(counts, tmp_path, join):
    paths = files(counts, ["10x", "census"], tmp_path)
    write_h5ad(ad.read_h5ad(paths[1])[:, 60:].copy(), paths[1])
    fd.write(fitted(fd.read_joint(paths, join=join)), tmp_path / "joint.h5ad")
    joint = fd.read(tmp_path / "joint.h5ad")
    parts = [fd.tl.project(fd.read(path), joint, copy=True) for path in paths]
    for key in ("X_facet", "facet_activity"):
        scores = np.vstack([part.obsm[key] for part in parts])
        np.testing.assert_allclose(scores, joint.obsm[key], atol=1e-4)
