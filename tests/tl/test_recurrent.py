"""`tl.recurrent` finds what samples share, wherever their cells lie, in a fixed number of reads."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from scipy import sparse
from support import any_concerns, write_h5ad

import facet_dask as fd
from facet_dask._core.consensus import consensus
from facet_dask._engine import groups
from facet_dask._engine.job import Reader
from facet_dask._engine.plan import on_own_threads

PLANTED = fd.Simulation(
    2_400, 1_500, 4, (20, 60), n_activities=2, n_donors=6, n_private=2, batch_effect=0.3
)
OPTIONS = {"n_top_genes": 400}


@pytest.fixture(scope="module")
def found():
    return fd.tl.recurrent(PLANTED.to_anndata(), "donor", **OPTIONS, copy=True)


@pytest.fixture
def shuffled():
    adata = PLANTED.to_anndata()
    return adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()


def assert_same(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual.varm["recurrent"], expected.varm["recurrent"], atol=tolerance)
    ours, theirs = (fd.get.scores(data, key="recurrent") for data in (actual, expected))
    np.testing.assert_allclose(ours.loc[theirs.index], theirs, atol=30 * tolerance)


def test_every_shared_programme_is_found_and_no_private_one(found):
    truth = PLANTED.membership / np.sqrt(PLANTED.membership.sum())
    cosines = truth.T @ found.varm["recurrent"]
    is_private = cosines.index.str.startswith("private")
    assert cosines.shape[1] == 6
    assert cosines[~is_private].max(axis=1).min() > 0.8
    assert cosines[is_private].max(axis=None) < 0.2


def test_the_samples_versions_are_those_of_separate_fits(found):
    record = found.uns["recurrent"]["recurrence"]
    assert record["samples"].tolist() == [f"donor{n}" for n in range(6)]
    alone = fd.tl.facet(found[found.obs["donor"] == "donor3"].copy(), **OPTIONS, copy=True)
    cosines = alone.varm["facet"].T @ found.varm["recurrent"]
    np.testing.assert_allclose(record["similarity"][3], cosines.max(axis=0), atol=0.02)
    assert fd.get.programmes(found, key="recurrent")["n_samples"].tolist() == [6] * 6


def test_scattered_cells_give_the_same_through_scratch_space(
    shuffled, tmp_path, block_values, monkeypatch
):
    block_values(50_000)
    in_order = shuffled[np.argsort(shuffled.obs["donor"].cat.codes, kind="stable")].copy()
    fd.tl.recurrent(in_order, "donor", **OPTIONS)
    monkeypatch.setattr(groups, "GATHERED_BYTES", 100_000)
    write_h5ad(shuffled, tmp_path / "in.h5ad")
    fd.tl.recurrent(adata := fd.read(tmp_path / "in.h5ad"), "donor", **OPTIONS)
    assert_same(adata, in_order, 1e-6)


def test_threads_change_no_bit(found):
    with on_own_threads(5):
        assert_same(fd.tl.recurrent(PLANTED.to_anndata(), "donor", **OPTIONS, copy=True), found, 0)


def test_reads_do_not_grow_with_the_samples(shuffled, block_values, monkeypatch):
    block_values(100_000)
    reads, counts, original = [], [], Reader.counts

    def counting(reader, number):
        reads.append(reader.job.source.shape == shuffled.shape)
        return original(reader, number)

    monkeypatch.setattr(Reader, "counts", counting)
    for n_samples in (2, 12):
        shuffled.obs["part"] = np.arange(shuffled.n_obs) % n_samples
        with on_own_threads(2):
            fd.tl.recurrent(shuffled, "part", n_top_genes=200)
        counts.append(sum(reads))
        reads.clear()
    assert counts[0] == counts[1] > 0


def test_the_samples_of_a_joint_read_are_fitted_on_the_workers(found, tmp_path):
    adata = PLANTED.to_anndata()
    for donor, cells in adata.obs.groupby("donor", observed=True):
        write_h5ad(adata[cells.index].copy(), tmp_path / f"{donor}.h5ad")
    joint = fd.read_joint(sorted(tmp_path.iterdir()))
    settings = {"processes": False, "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    workers = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **settings)
    with workers, Client(workers), get_task_stream() as stream:
        fd.tl.recurrent(joint, **OPTIONS)
    assert sum(str(task["key"]).startswith("groups-") for task in stream.data) >= 2
    assert_same(joint, found)


def test_the_result_is_an_ordinary_one(found, tmp_path):
    fd.write(found, tmp_path / "out.zarr")
    saved = fd.read(tmp_path / "out.zarr")
    tables = [fd.get.programmes(data, "cell_type", key="recurrent") for data in (saved, found)]
    pd.testing.assert_frame_equal(*tables)
    new = fd.tl.project(PLANTED.to_anndata()[:50], saved, key="recurrent", copy=True)
    np.testing.assert_allclose(
        new.obsm["recurrent_activity"], found.obsm["recurrent_activity"][:50], atol=1e-4
    )
    ax = fd.pl.recurrence(saved, show=False)
    similarity = found.uns["recurrent"]["recurrence"]["similarity"]
    np.testing.assert_array_equal(ax.collections[0].get_array(), similarity.T)
    plt.close("all")
    fd.write_report(saved, tmp_path / "page.html", key="recurrent")
    assert tables[0]["name"][0] in (tmp_path / "page.html").read_text("utf-8")


def test_small_masked_and_unlabelled_cells_are_scored_and_not_fitted(shuffled, caplog):
    donors = shuffled.obs["donor"].astype(object).replace({"donor4": None})
    shuffled.obs["donor"] = donors.mask(np.arange(len(donors)) < 10, "tiny")
    shuffled.obs["depth"] = np.log(shuffled.X.sum(axis=1))
    options = {"n_comps": 5, "genes_per_comp": 15, "covariates": "depth", **OPTIONS}
    fd.tl.recurrent(shuffled, "donor", mask_obs=donors != "donor0", **options)
    samples = shuffled.uns["recurrent"]["recurrence"]["samples"]
    assert samples.tolist() == ["donor1", "donor2", "donor3", "donor5"]
    assert "scored, not fitted: tiny." in caplog.text
    assert np.isfinite(shuffled.obsm["recurrent_activity"]).all()
    assert np.count_nonzero(shuffled.varm["recurrent"], axis=0).max() <= 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": "file"}, "the columns are"),
        ({"min_cells": 500}, "needs two samples"),
        ({"min_samples": 7}, "from 2 to 6"),
        ({"min_similarity": 1}, "below 1"),
        ({"memory_limit": "20MB"}, "Raise `memory_limit`"),
    ],
)
def test_what_cannot_work_is_refused(shuffled, options, message):
    with pytest.raises(fd.FacetError, match=message):
        fd.tl.recurrent(shuffled, **{"sample": "donor"} | options)


def test_empty_droplets_count_nowhere(found):
    cells = PLANTED.to_anndata()
    droplets = ad.AnnData(cells.X * 0, cells.obs[::-1].rename(index="empty{}".format), cells.var)
    both = ad.concat([cells, droplets[:1_500]])
    with any_concerns():
        fd.tl.recurrent(both, "donor", min_counts=20, **OPTIONS)
    assert_same(both, found)
    assert not both.obsm["X_recurrent"][cells.n_obs :].any()

    def tables(adata):
        adata.obs["arm"] = adata.obs["donor"].isin(["donor0", "donor1", "donor2"])
        yield fd.tl.compare(adata, "arm", sample="donor", key="recurrent")
        yield fd.get.associations(adata, "cell_type", key="recurrent")

    for ours, theirs in zip(tables(both), tables(found.copy()), strict=True):
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-3)


def test_nothing_recurs_in_noise():
    adata = fd.Simulation(1_500, 1_500, 0, n_donors=3, batch_effect=0.5).to_anndata()
    with pytest.raises(fd.FacetError, match="No programme recurs"):
        fd.tl.recurrent(adata, "donor", **OPTIONS)


def test_a_sample_that_has_a_programme_twice_has_one_vote():
    rows = np.array(
        [[1, 1, 1, 0, 0, 0], [1, 1, 0, 1, 0, 0], [0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 0]]
    )
    unit = sparse.csr_array(rows / np.linalg.norm(rows, axis=1, keepdims=True))
    genes, loadings, similarity = consensus(unit, np.array([0, 1, 2, 2]), 3, 2, 0.3, max_genes=None)
    assert genes.tolist() == [0, 1]
    np.testing.assert_allclose(loadings, np.full((2, 1), 0.5**0.5))
    np.testing.assert_allclose(similarity[:, 0], [(2 / 3) ** 0.5, (2 / 3) ** 0.5, 0])


def test_the_programmes_of_bone_marrow_recur_and_one_patients_do_not(real_data):
    adata = ad.read_h5ad(real_data / "vangalen_aml.h5ad")
    with any_concerns():
        fd.tl.recurrent(adata, "donor")
    leaders = fd.get.genes(adata, key="recurrent").query("rank <= 15").groupby("component")
    for markers in ("MKI67 TOP2A", "HBB AHSP", "CD3D IL7R", "MPO ELANE"):
        assert any(set(markers.split()) <= set(genes) for _, genes in leaders["symbol"])
    table = fd.get.programmes(adata, sample="donor", key="recurrent")
    assert "AML916" not in set(table["carried_by"])
    assert table["n_samples"].min() >= 3
