"""Programmes from elsewhere, against dense NumPy; and ours on their way out."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import at_stage, cli, write_h5ad

import facet_dask as fd


def standardised(counts):
    shares = counts.to_df().astype(float)
    shares = shares.div(shares.sum(axis=1), axis=0)
    values = ((shares - shares.mean()) / shares.std()).clip(-10, 10)
    return values - values.mean()


def planted(counts):
    return {f"set {n}": list(counts.var.query(f"programme == {n}").index) for n in range(4)}


def scores_of(cells, model, **options):
    return fd.get.scores(fd.tl.project(cells, model, copy=True, **options))


def test_each_gene_set_is_scored_on_its_own(counts, tmp_path):
    first = planted(counts)["set 0"]
    lines = [
        ["G2/M", "na", *map(str.upper, first), "ELSEWHERE"],
        ["twin", "", *first],
        ["weighted", "", f"{first[0]},3", f"{first[1]},-4"],
    ]
    (tmp_path / "sets.gmt").write_text("\n".join(map("\t".join, lines)))
    model = fd.read_programmes(tmp_path / "sets.gmt", ["G2/M", "weighted"])
    fd.tl.project(counts, model)
    values, scores = standardised(counts), fd.get.scores(counts)
    np.testing.assert_allclose(scores["G2_M"], values[first].sum(axis=1) / 12**0.5, atol=0.02)
    np.testing.assert_allclose(scores["weighted"], values[first[:2]] @ [0.6, -0.8], atol=0.02)
    np.testing.assert_allclose(counts.uns["facet"]["coverage"], [12 / 13, 1])
    assert list(counts.uns["facet"]["missing_genes"]) == ["ELSEWHERE"]
    twin = scores_of(counts, fd.read_programmes(tmp_path / "sets.gmt"))["twin"]
    np.testing.assert_allclose(twin, scores["G2_M"], atol=1e-4)


def test_every_container_gets_the_same_scores(container, counts):
    model = fd.read_programmes(planted(counts))
    expected, adata = scores_of(counts, model), container(counts)
    fd.tl.project(adata, model)
    np.testing.assert_allclose(fd.get.scores(adata), expected, atol=1e-4)


def test_scored_cells_are_a_reference_with_their_statistics(counts, tmp_path):
    fd.write(fd.read_programmes(planted(counts)), tmp_path / "model.h5ad")
    model = fd.read(tmp_path / "model.h5ad")
    fd.tl.project(counts, model)
    scores = fd.get.scores(counts)
    np.testing.assert_allclose(scores_of(counts[:3], counts), scores[:3], atol=1e-5)
    np.testing.assert_allclose(scores_of(at_stage(counts, "logged"), model), scores, atol=1e-3)
    assert fd.get.programmes(counts, "cell_type")["name"].tolist() == list(planted(counts))
    with pytest.raises(fd.FacetError, match="whole data set"):
        scores_of(counts[:1], model)


def test_a_set_without_any_of_the_genes_scores_zero(counts):
    model = fd.read_programmes(planted(counts) | {"absent": ["A", "B"]})
    with pytest.warns(fd.FacetWarning, match=r"absent \(0%\)"):
        scores = scores_of(counts, model)
    np.testing.assert_allclose(scores["absent"], 0, atol=1e-30)


@pytest.fixture
def spectra(counts):
    """Each cell type's mean, in transcripts per million."""
    shares = counts.to_df().astype(float)
    shares = 1e6 * shares.div(shares.sum(axis=1), axis=0)
    means = shares.groupby(counts.obs["cell_type"], observed=True).mean()
    means = means.set_axis(range(1, len(means) + 1))
    return {
        "gene_spectra_tpm": means,
        "starcat_spectra": (means / shares.std()).rename(index="GEP{}".format),
        "gene_spectra_score": (means - shares.mean()) / shares.std() / 1e3,
    }


def as_cnmf_writes(table, folder, kind):
    table.to_csv(path := folder / f"run.{kind}.k_4.dt_0_1.txt", sep="\t")
    return path


@pytest.mark.parametrize("turned", [False, True])
def test_spectra_are_scored_by_least_squares(counts, spectra, tmp_path, turned):
    table = spectra["starcat_spectra"].copy().assign(undefined=np.nan)
    path = as_cnmf_writes(table.T if turned else table, tmp_path, "starcat_spectra")
    table = table.dropna(axis=1).to_numpy()
    unit = table / np.linalg.norm(table, axis=1, keepdims=True)
    expected = np.linalg.lstsq(unit.T, standardised(counts).T)[0].T
    scores = scores_of(counts[:, ::-1].copy(), fd.read_programmes(path))
    np.testing.assert_allclose(scores, expected, atol=0.01 * expected.max())


@pytest.mark.parametrize("kind", ["gene_spectra_tpm", "starcat_spectra", "gene_spectra_score"])
def test_every_file_of_cnmf_finds_the_cell_types(counts, spectra, tmp_path, kind):
    scores = scores_of(counts, fd.read_programmes(as_cnmf_writes(spectra[kind], tmp_path, kind)))
    types = pd.get_dummies(counts.obs["cell_type"])
    assert scores.columns.tolist() == [f"GEP{n + 1}" for n in range(types.shape[1])]
    assert min(map(roc_auc_score, types.to_numpy().T, scores.to_numpy().T)) > 0.9


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.usages.k_2.dt_0_1.consensus.txt", "\t1\t2\ncell\t1\t2\n", "usages"),
        ("table.csv", "component,gene,loading\n0,CD4,0.5\n", "not a table of weights.*CD4"),
        ("table.tsv", "\tA\tB\tC\nx\t1\t2\t3\ny\t1\n", "differ in length"),
        ("table.tsv", "\tA\tB\tC\nx\t1\t2\t3\nx\t1\t0\t0\n", "Several programmes are called x"),
        ("model.h5ad", "", "fd.read"),
        ("sets.gmt", "".join(f"s{n}\t\tA\n" for n in range(1001)), "Choose some with `names`"),
    ],
    ids=range(6),
)
def test_other_files_are_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(fd.FacetError, match=cause):
        fd.read_programmes(tmp_path / name)


def test_ours_go_out_as_starcat_reads_them_and_come_back(expected, tmp_path):
    fd.export(expected, tmp_path / "ours.tsv", layout="starcat")
    table = pd.read_csv(tmp_path / "ours.tsv", index_col=0, sep="\t")
    positive = pd.DataFrame(expected.varm["facet"].clip(0), expected.var_names)
    assert table.index.tolist() == fd.get.scores(expected).columns.tolist()
    np.testing.assert_allclose(table.T.reindex(positive.index, fill_value=0), positive)
    pairs = fd.get.match(expected, fd.read_programmes(tmp_path / "ours.tsv"))
    assert pairs["name"].tolist() == pairs["second_name"].tolist() == table.index.tolist()
    np.testing.assert_allclose(pairs["cosine"], np.linalg.norm(positive, axis=0))


def test_the_commands_take_programmes_and_a_gene_map(counts, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fd.write(expected, "result.h5ad")
    cli("export", "result.h5ad", "-o", "ours.tsv", "--table", "starcat")
    wanted = scores_of(counts, fd.read_programmes("ours.tsv"))
    counts.var_names = "new-" + counts.var_names
    pd.DataFrame({"new": counts.var_names, "old": expected.var_names}).to_csv("map.csv")
    write_h5ad(counts, "in.h5ad")
    cli("project", "ours.tsv", "in.h5ad", "-o", "out.h5ad", "--gene-map", "map.csv")
    np.testing.assert_allclose(fd.get.scores(fd.read("out.h5ad")), wanted, atol=1e-5)


def test_the_hallmark_of_interferon_finds_the_stimulated_cells(real_data):
    adata = ad.read_h5ad(real_data / "kang_ifnb_2800.h5ad")
    with pytest.warns(fd.FacetWarning, match="Low coverage"):
        scores = scores_of(adata, fd.read_programmes("hallmark"))
    is_stimulated = adata.obs["sample"] == "STIM"
    assert roc_auc_score(is_stimulated, scores["HALLMARK_INTERFERON_ALPHA_RESPONSE"]) >= 0.95
