"""Reading gene sets, testing them, and the names that they suggest."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pytest
from scipy import stats
from support import fitted

import facet_dask as fd
from facet_dask._annotated.gene_sets import read_gene_sets
from facet_dask._annotated.results import Result
from facet_dask.get._enrichment import best_matches


def gmt(folder, text):
    (folder / "sets.gmt").write_text(text, encoding="utf-8")
    return folder / "sets.gmt"


def test_the_shipped_sets_are_whole():
    sizes = read_gene_sets(None).groupby("gene_set").size()
    assert (len(sizes), sizes["HALLMARK_INTERFERON_ALPHA_RESPONSE"]) == (199, 97)
    assert (sizes.filter(like="(3CA") == 50).sum() == 149


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("s\tsome words, and more, here\tA\tB-1\t\t\r\n\nempty\tna\n", [1, 1]),
        ("s\t\tA,1.0\tB-1,-0.5\n", [1, -0.5]),
        ('\ufeff"s"\t""\t"A, 2"\t"B-1,1e-2"\n', [2, 0.01]),
    ],
)
def test_gmt_files_as_people_save_them(tmp_path, text, weights):
    table = read_gene_sets(gmt(tmp_path, text))
    assert table.to_dict("list") == {
        "gene_set": ["s", "s"],
        "gene": ["A", "B-1"],
        "weight": weights,
    }


def test_a_gene_in_the_place_of_the_description_is_counted(tmp_path):
    with pytest.warns(fd.FacetWarning, match="where a description belongs"):
        table = read_gene_sets(gmt(tmp_path, "s\tA\tB\tC\n"), known=["a"])
    assert table["gene"].tolist() == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        ("s,na,gene1,gene2,gene3\n", "not a GMT file: line 1 does not have tabs"),
        ("s\tna\tgene1 gene2 gene3\n", "not a GMT file: line 1 does not have tabs"),
        ("s\tgene1\ns\tgene2\n", "not a GMT file: no line has three fields"),
        ("\n", "is empty"),
        ({"s": "gene1, gene2, gene3"}, "is one text"),
        ({"s": ["gene1", "gene2"]}, "the largest has 2"),
        ({"s": ["CD4", "CD8A", "CD3E"]}, "any of the data's genes. The sets were read well"),
        ({"s": ["gene0", "gene1", "gene2"]}, "detected in the fitted cells.*3 of their genes"),
        (None, "shipped sets hold human symbols"),
    ],
)
def test_errors_tell_malformed_sets_from_absent_genes(counts, tmp_path, sets, cause):
    counts.X = counts.X.multiply(np.arange(300) > 2).tocsr()
    with pytest.raises(fd.FacetError, match=cause):
        fd.get.enrichment(fitted(counts), gmt(tmp_path, sets) if isinstance(sets, str) else sets)


@pytest.mark.parametrize("with_members", [False, True])
@pytest.mark.parametrize("naming", ["symbol", "gene_ids"])
def test_the_background_is_every_detected_gene(counts, with_members, naming):
    counts.X = counts.X.multiply(np.arange(300) % 10 != 0).tocsr()
    counts.var["symbol"] = counts.var_names
    counts.var["gene_ids"] = [f"ENSG{n * n:011d}" for n in range(300)]
    fitted(counts, genes_per_comp=6)
    if with_members:
        fd.tl.members(counts)
    listed = (fd.get.members if with_members else fd.get.genes)(counts).query("component == 1")
    ours = counts.var_names.isin(listed["gene"])
    theirs = (np.arange(300) < 60) | counts.var_names.isin(listed["gene"][:4])
    table = fd.get.enrichment(counts, {"set": counts.var[naming][theirs]})
    row, detected = table.iloc[1], counts.X.toarray().any(axis=0)
    cells = stats.contingency.crosstab(ours[detected], theirs[detected]).count
    assert (row["set_size"], row["overlap"]) == (cells[:, 1].sum(), cells[1, 1])
    assert row["p_value"] == pytest.approx(stats.fisher_exact(cells, "greater").pvalue)
    assert set(row["genes"].split(", ")) == set(counts.var_names[ours & theirs])


@pytest.mark.parametrize(
    ("file", "gene", "name"),
    [("kang_ifnb_2800", "IFIT1", "interferon"), ("vangalen_aml", "TOP2A", "cycle|g2m|e2f")],
)
def test_known_programmes_get_a_name_and_random_genes_none(real_data, file, gene, name):
    adata = ad.read_h5ad(real_data / f"{file}.h5ad")[:: 1 + 2 * (file == "vangalen_aml")].copy()
    fd.tl.facet(adata)
    component = adata.varm["facet"][adata.var_names.get_loc(gene)].argmax()
    assert fd.get.programmes(adata)["best_match"].str.contains(name, case=False)[component]
    result, rng = Result.of(adata), np.random.default_rng(0)
    shuffled = rng.permuted(np.tile(result.model.loadings, 5), axis=0)
    assert not any(best_matches(replace(result, model=replace(result.model, loadings=shuffled))))


def test_members_of_projected_cells_are_tested_among_those_cells_genes(counts, expected):
    counts.var_names = "new-" + counts.var_names
    fd.tl.project(
        counts, expected, gene_map=dict(zip(counts.var_names, expected.var_names, strict=True))
    )
    fd.tl.members(counts)
    table = fd.get.enrichment(counts, {"planted": counts.var.query("programme == 0").index})
    assert table["overlap"].max() == 12
