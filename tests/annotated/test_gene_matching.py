"""Which gene is which. The right answer is always known from how the names were disguised."""

import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from support import fitted

import facet_dask as fd
from facet_dask._annotated import genes
from facet_dask._annotated.gene_labels import GeneLabels

N = 300
FAMILIAR = ["HLA-DRA", "MT-CO1", "NKX2-1", "7SK", "Y_RNA", "AL627309.1", "AL627309.3", "C1orf112"]
SYMBOLS = np.array(FAMILIAR + [f"{'ABCDEFG'[n % 7]}P{n * n}L" for n in range(8, N)], dtype=object)
IDS = np.array([f"ENSG{n * 7919 % 290_000:011d}" for n in range(1, N + 1)], dtype=object)
ENTREZ = np.array([str(n * 7919 % 900_000) for n in range(1, N + 1)], dtype=object)
SHUFFLE = np.random.default_rng(0).permutation(N)


def table(index=None, **columns):
    size = len(index if index is not None else next(iter(columns.values())))
    index = np.arange(size).astype(str) if index is None else index
    return pd.DataFrame({name: list(values) for name, values in columns.items()}, list(index))


def find(ours, theirs, gene_map=None):
    return genes.find(GeneLabels.of(ours), GeneLabels.of(theirs), gene_map)


def as_r_spells(names):
    return [re.sub(r"^(?=\d)", "X", re.sub(r"[^\w.]", ".", name)) for name in names]


DISGUISES = {
    "symbols": lambda s, i: table(s),
    "identifiers": lambda s, i: table(i),
    "versions": lambda s, i: table([f"{name}.{n % 17 + 1}" for n, name in enumerate(i)]),
    "prefixed symbols": lambda s, i: table("GRCh38_" + s),
    "prefixed by Seurat": lambda s, i: table([f"hg19-{n.replace('_', '-')}" for n in s]),
    "an unknown genome": lambda s, i: table("tumour___" + s, genome=["tumour"] * N),
    "prefixed identifiers": lambda s, i: table("tumour_" + i + ".4"),
    "make.names": lambda s, i: table(as_r_spells(s)),
    "mouse case": lambda s, i: table([name.capitalize() for name in s]),
    "Census": lambda s, i: table(feature_id=i, feature_name=s),
    "row numbers as identifiers": lambda s, i: table(s, gene_ids=range(N)),
    "made-up identifiers": lambda s, i: table(s, gene_ids=[f"gene_{n}" for n in range(N)]),
    "empty identifiers": lambda s, i: table(s, gene_ids=["NA"] * N),
    "gaps": lambda s, i: table(gene_id=np.where(np.arange(N) % 3, None, i), Symbol=s),
    "SeuratDisk": lambda s, i: table(_index=s),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_genes_are_found_in_every_disguise(disguise):
    plain, other = table(SYMBOLS, gene_ids=IDS), DISGUISES[disguise](SYMBOLS[SHUFFLE], IDS[SHUFFLE])
    np.testing.assert_array_equal(find(other, plain), SHUFFLE)
    np.testing.assert_array_equal(find(plain, other), np.argsort(SHUFFLE))
    np.testing.assert_array_equal(
        find(DISGUISES[disguise](SYMBOLS, IDS), other), np.argsort(SHUFFLE)
    )


@pytest.mark.parametrize("disguise", DISGUISES)
def test_a_gene_that_is_absent_is_not_found_in_its_place(disguise):
    symbols, ids = SYMBOLS.copy(), IDS.copy()
    symbols[[6, 50]], ids[[6, 50]] = ["AL627309.5", "OTHER"], ["ENSG00000999998", "ENSG00000999999"]
    rows = find(DISGUISES[disguise](SYMBOLS, IDS), DISGUISES[disguise](symbols, ids))
    np.testing.assert_array_equal(rows, np.where(symbols == SYMBOLS, np.arange(N), -1))


@pytest.mark.parametrize("pattern", ["{}", "V{}", "X{}", "Feature{}"])
@pytest.mark.parametrize("step", [1, 9])
def test_row_numbers_alone_are_refused(pattern, step):
    numbered = table([pattern.format(n * step) for n in range(N)])
    with pytest.raises(fd.FacetError, match="never matched by position"):
        find(numbered, numbered)


def test_entrez_identifiers_are_names_but_never_row_numbers():
    np.testing.assert_array_equal(find(table(ENTREZ[SHUFFLE]), table(ENTREZ)), SHUFFLE)
    assert (find(table(["7", "1", "100130426"]), table(feature_name=SYMBOLS)) == -1).all()


def test_identifiers_come_first_and_symbols_fill_their_gaps():
    symbols, ids = SYMBOLS.copy(), IDS.copy()
    symbols[[10, 11]], ids[20] = SYMBOLS[[11, 10]], "ENSG00000999999"
    rows = find(table(SYMBOLS, gene_ids=IDS), table(symbols, gene_ids=ids))
    np.testing.assert_array_equal(rows, np.arange(N))


def test_a_repeated_symbol_is_ambiguous_only_without_identifiers():
    twice = np.r_[SYMBOLS[:-1], SYMBOLS[:1]]
    both = table(IDS, symbol=twice)
    np.testing.assert_array_equal(find(both, both[1:]), np.arange(N) - 1)
    with pytest.raises(fd.FacetError, match="not unique: HLA-DRA"):
        find(table(SYMBOLS[:20]), both)


def test_the_flys_genes_differ_by_case():
    common = [name.capitalize() for name in SYMBOLS]
    assert find(table([*common, "dl", "nan"]), table([*common, "Dl", "nan"]))[-2:].tolist() == [
        -1,
        N + 1,
    ]


def test_of_two_genomes_only_the_right_one_is_searched():
    mouse = np.array([name.capitalize() for name in SYMBOLS], dtype=object)
    mixed = table([*("GRCh38_" + SYMBOLS[1:]), *("mm10___" + mouse)])
    np.testing.assert_array_equal(find(table(SYMBOLS), mixed), np.arange(N) - 1)
    np.testing.assert_array_equal(find(table(mouse), mixed), np.arange(N) + N - 1)
    np.testing.assert_array_equal(find(mixed, mixed[::-1]), np.arange(2 * N - 1)[::-1])


@pytest.mark.parametrize(
    "column",
    ["Gene", "Symbol", "SYMBOL", "gene_short_name", "GeneName", "hgnc_symbol", "gene_symbols-0"],
)
def test_symbols_are_found_in_the_columns_that_tools_write(column):
    var = table(IDS, GENENAME=[f"protein {n} of a kind" for n in range(N)], gene=IDS)
    assert genes.symbols(var).tolist() == IDS.tolist()
    assert genes.symbols(var.assign(**{column: SYMBOLS})).tolist() == SYMBOLS.tolist()


def test_a_vague_column_does_not_replace_symbols():
    assert genes.symbols(table(SYMBOLS, name=SYMBOLS[::-1])).tolist() == SYMBOLS.tolist()


@pytest.mark.parametrize("disguise", ["prefixed symbols", "make.names", "mouse case", "Census"])
def test_lists_and_families_are_found_in_every_disguise(disguise):
    found, unknown = genes.listed(DISGUISES[disguise](SYMBOLS, IDS), ["hla-dra", "mito", "TYPO"])
    assert (np.flatnonzero(found).tolist(), unknown) == ([0, 1], ["TYPO"])


@pytest.mark.parametrize("form", ["dict", "reversed", "series", "table", "csv", "numbered csv"])
def test_a_gene_map_pairs_what_it_names_and_nothing_by_case(form, tmp_path):
    mouse = np.array([f"Orth{name.lower()}" for name in SYMBOLS], dtype=object)
    mouse[0] = "Hla-dra"
    pairs = pd.DataFrame({"mouse": mouse[1:], "human": SYMBOLS[1:]})
    pairs.to_csv(tmp_path / "map.csv", index=form == "numbered csv")
    gene_map = {
        "dict": dict(pairs.to_numpy()),
        "reversed": dict(pairs.to_numpy()[:, ::-1]),
        "series": pairs.set_index("mouse")["human"],
        "table": pairs,
    }.get(form, tmp_path / "map.csv")
    rows = find(table(SYMBOLS), table(mouse[SHUFFLE]), gene_map)
    np.testing.assert_array_equal(rows, np.r_[-1, np.argsort(SHUFFLE)[1:]])


def test_a_gene_map_of_aliases_leaves_other_genes_to_their_names():
    old = np.r_[["OLD", "TWIN1", "TWIN2"], SYMBOLS[3:]]
    gene_map = {"OLD": SYMBOLS[0], "TWIN1": SYMBOLS[1], "TWIN2": SYMBOLS[1], "ABSENT": SYMBOLS[9]}
    with pytest.warns(fd.FacetWarning, match="one to one.*MT-CO1"):
        rows = find(table(SYMBOLS), table(old), gene_map)
    np.testing.assert_array_equal(rows, np.r_[0, -1, -1, 3:N])


@pytest.mark.parametrize(
    ("gene_map", "cause"), [({"a": "b"}, "names none"), (pd.DataFrame([[1, 2, 3]]), "two columns")]
)
def test_a_useless_gene_map_is_refused(gene_map, cause):
    with pytest.raises(fd.FacetError, match=cause):
        find(table(SYMBOLS), table(SYMBOLS), gene_map)


def test_the_network_uses_the_names_of_the_data(counts):
    counts.var = table(IDS, feature_name=SYMBOLS)
    listed, network = fd.get.genes(fitted(counts)), fd.get.network(counts)
    assert network["target"].tolist() == listed["gene"].tolist()
    assert network["weight"].tolist() == listed["loading"].tolist()
    new = ad.AnnData(counts.X, var=table("hg19_" + SYMBOLS))
    fd.tl.project(new, counts)
    assert fd.get.network(new)["target"].tolist() == ("hg19_" + listed["symbol"]).tolist()


def test_programmes_without_a_partner_stay_unmatched(counts, expected):
    lost = fd.get.genes(expected).query("component == 1")["gene"]
    other = fitted(
        counts,
        exclude_genes=counts.var_names[counts.var["programme"].isin(counts.var["programme"][lost])],
    )
    assert fd.get.match(expected, other)["component"].tolist() == [0, 2, 3]
    assert len(fd.get.match(expected, other, min_cosine=0)) == 4


def test_loadings_from_raw_reach_genes_that_var_names_otherwise(counts, expected):
    counts.raw = ad.AnnData(counts.X, var=table(_index=SYMBOLS))
    counts.var_names = SYMBOLS
    kept = fitted(counts[:, SHUFFLE[:200]].copy(), use_raw=True)
    np.testing.assert_array_equal(kept.varm["facet"], expected.varm["facet"][SHUFFLE[:200]])


def test_nameless_genes_go_only_with_their_own_data(counts, expected):
    counts.var = table(np.arange(N).astype(str))
    with pytest.raises(fd.FacetError, match="never matched by position"):
        fd.tl.project(counts.copy(), fitted(counts))
    fd.tl.project(counts, counts)
    np.testing.assert_array_equal(counts.obsm["X_facet"], expected.obsm["X_facet"])
    assert len(fd.get.match(counts, counts)) == 4


def test_an_antibody_is_not_the_gene_of_its_name(counts, expected):
    cells = ad.concat([counts[:, ::-1], counts], axis=1, index_unique="#", keys=["a", "b"])
    cells.var["feature_types"] = ["Antibody Capture"] * N + ["Gene Expression"] * N
    cells.var_names = cells.var_names.str[:-2]
    fd.tl.project(cells, expected)
    np.testing.assert_allclose(cells.obsm["X_facet"], expected.obsm["X_facet"], atol=1e-5)
