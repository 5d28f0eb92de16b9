"""Programmes that one sample carries are flagged, and are unstable between samples."""

import numpy as np

import facet_dask as fd


def test_only_private_programmes_are_flagged():
    simulation = fd.Simulation(2_400, 1_500, 3, 40, n_donors=4, n_private=2, donor_spread=0.3)
    adata = simulation.to_anndata()
    fd.tl.facet(adata, 5, n_top_genes=400)
    planted = (simulation.membership.T.astype(float) @ adata.varm["facet"]).idxmax()
    owners = [name.replace("private", "donor") * name.startswith("private") for name in planted]
    assert sorted(owners) == ["", "", "", "donor0", "donor1"]
    assert "one sample" not in "".join(fd.get.programmes(adata)["flags"])
    assert fd.get.programmes(adata, sample="donor")["carried_by"].tolist() == owners

    fd.tl.stability(adata, groupby="donor", n_refits=4)
    table, is_private = fd.get.programmes(adata), np.array(owners) != ""
    assert table["flags"].str.contains("one sample").tolist() == is_private.tolist()
    assert table["stability"][is_private].max() < 0.3 < 0.8 < table["stability"][~is_private].min()


def test_a_sample_is_not_flagged_for_being_large(expected):
    adata = expected.copy()
    for smaller in (0, 4, 80):
        adata.obs["donor"] = np.arange(adata.n_obs) < smaller
        assert set(fd.get.programmes(adata, sample="donor")["carried_by"]) == {""}
