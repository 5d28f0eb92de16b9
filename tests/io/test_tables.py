"""Count tables as people save them."""

import numpy as np
import pandas as pd
import pytest

import facet_dask as fd
from facet_dask.io import _counts_table

CLEAN = "gene,a,b,c\nCD3D,1,0,2\nNA,0,5,0\nMARCH1,300,0,1\n"
SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "empty middle columns": "gene,,,a,b,c\nCD3D,,,1,0,2\nNA,,,0,5,0\nMARCH1,,,300,0,1\n",
    "upper case": CLEAN.replace("gene", "GENE"),
    "title": "Counts of 2026\n\n" + CLEAN,
    "padded title": "Counts of 2026,,,\n" + CLEAN,
    "title with commas": "Counts, donor 1, 2026\n" + CLEAN,
    "title above semicolons": "Counts, donor 1\n" + CLEAN.replace(",", ";"),
    "comment": "# Program:featureCounts; a,b,c,d,e\n" + CLEAN,
    "R": CLEAN.replace("gene,a,b,c", '"a","b","c"'),
    "R with a title": "Counts\n" + CLEAN.replace("gene,a,b,c", '"a","b","c"'),
    "pandas": CLEAN.replace("gene", ""),
    "pandas with an index": ",gene,a,b,c\n0,CD3D,1,0,2\n1,NA,0,5,0\n2,MARCH1,300,0,1\n",
    "filtered, with an index": ",gene,a,b,c\n3,CD3D,1,0,2\n7,NA,0,5,0\n8,MARCH1,300,0,1\n",
    "HTSeq": CLEAN + "__no_feature,900,80,70\n__ambiguous,9,8,7\n",
    "STAR": CLEAN.replace("CD3D", "N_unmapped,900,80,70\nCD3D"),
    "biomaRt": "gene,chromosome_name,a,b,c,gene_length\nCD3D,11,1,0,2,900\n"
    "NA,X,0,5,0,800\nMARCH1,4,300,0,1,700\n",
    "exponents": CLEAN.replace("300", "3e+02"),
    "all quoted, with an empty column": "".join(
        '"' + line.replace(",", '","') + '",""\n' for line in CLEAN.splitlines()
    ),
    "text at the end": "gene,a,b,c,note\nCD3D,1,0,2,T cells\nNA,0,5,0,\nMARCH1,300,0,1,E3\n",
    "a line break": 'gene,note,a,b,c\nCD3D,"T\ncells",1,0,2\nNA,5",0,5,0\nMARCH1,x,300,0,1\n',
    "names in the last column": "kind,a,b,c,gene\nx,1,0,2,CD3D\nx,0,5,0,NA\ny,300,0,1,MARCH1\n",
    "an index at the end": "gene,a,b,c,ID\nCD3D,1,0,2,915\nNA,0,5,0,7\nMARCH1,300,0,1,55016\n",
    "a row of clusters": CLEAN.replace("CD3D", "cluster,1,1,2\nCD3D"),
    "whole numbers with decimal commas": CLEAN.replace(",", ";").replace("300", "300,0"),
    "featureCounts": "Geneid,Chr,Start,Length,a,b,c\nCD3D,11,5,9,1,0,2\n"
    "NA,X,5,9,0,5,0\nMARCH1,4,5,9,300,0,1\n",
}
REFUSED = {
    "no header": (CLEAN.split("\n", 1)[1], "header"),
    "two headers": ("sample,x,x,y\n" + CLEAN, "two header lines"),
    "decimal comma": (CLEAN.replace(",", ";").replace("300", "1,300"), "Line 4.*'1,300'"),
    "thousands point": (
        (CLEAN.replace("300", "1.300") + "LYZ,1,1,1\n" * 3).replace(",", ";"),
        "1.300.*thousands",
    ),
    "points and commas": ("gene;a;b\nx;0,5;1.234\ny;1;2\n", "Line 2.*'0,5'"),
    "header in a comment": ("# gene,a,b,c\nCD3D,0,0,2\nLYZ,1,0,2\n", "header"),
    "clusters for a header": ("cluster,1,1,2\nCD3D,0,0,2\nLYZ,1,0,2\n", "header"),
    "no header, and a gap": ("CD3D,0,0,NA\nLYZ,1,0,2\nB2M,1,0,2\n", "Line 1.*'NA'"),
    "one line for each count": ("geneID,x,y,MIDCount\nB2M,1,2,3\nB2M,2,2,1\n", "Pivot"),
    "cell without values": ("gene,a,b\nx,,1\ny,,2\n", "column 'a'"),
    "missing value": (CLEAN.replace(",5,", ",,"), "Line 3.*column 'b'"),
    "short row": (CLEAN + "LYZ,1\n", "Line 5"),
    "footnote": (CLEAN + "Source: GEO\n", "Line 5"),
    "totals": (CLEAN + "Total,301,5,3\n", "totals"),
    "leading totals": ("gene,Total,a,b\nx,3,1,2\ny,7,3,4\n", "totals"),
    "margins": ("gene,a,b,All\nx,1,2,3\nAll,1,2,3\n", "totals"),
    "cell of NA": ("gene,a,b\nx,NA,1\ny,NA,2\n", "column 'a'"),
    "empty": ("", "no table"),
}


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "counts.csv").write_bytes(text.encode(encoding))
    return fd.read(tmp_path / "counts.csv", **options)


@pytest.mark.parametrize("variant", SAME)
def test_variants_read_like_the_clean_table(variant, tmp_path):
    adata = read(tmp_path, SAME[variant], genes_in="rows")
    assert (list(adata.obs_names), list(adata.var_names)) == (
        ["a", "b", "c"],
        ["CD3D", "NA", "MARCH1"],
    )
    assert adata.X.toarray().tolist() == [[1, 0, 300], [0, 5, 0], [2, 0, 1]]


@pytest.mark.parametrize("variant", REFUSED)
def test_what_is_unclear_is_named(variant, tmp_path):
    text, cause = REFUSED[variant]
    with pytest.raises(fd.FacetError, match=cause):
        read(tmp_path, text, genes_in="rows")


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(fd.FacetError, match="not UTF-8"):
        read(tmp_path, CLEAN, "utf-16")


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("gene,a,b,c\nx,1,2,3\ny,4,5,6", (3, 2)),
        ("barcode,a,b,c\nx,1,2,3\ny,4,5,6", (2, 3)),
        (",ACTB,B2M,c\nx,1,2,3\ny,4,5,6", (2, 3)),
        (",a,b,c\nENSG00000000003,1,2,3\nENSG00000000005,4,5,6", (3, 2)),
        (",a,b,c\nAAACATACAACCAC-1,1,2,3\nAAACATTGAGCTAC-1,4,5,6", (2, 3)),
        ("ACTB,B2M,c\n1,2,3\n1,5,6", (2, 3)),
        (",a,b,c\nx,1,2,3\ny,4,5,6", None),
        ("gene,ACTB,B2M,c\nx,1,2,3\ny,4,5,6", None),
    ],
)
def test_orientation_comes_from_plain_names_or_from_the_option(text, shape, tmp_path):
    if shape:
        assert read(tmp_path, text).shape == shape
    else:
        with pytest.raises(fd.FacetError, match="genes_in"):
            read(tmp_path, text)
        np.testing.assert_array_equal(
            read(tmp_path, text, genes_in="columns").X.toarray()[1], [4, 5, 6]
        )


def test_a_table_past_the_limit_is_refused(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(_counts_table.MAX_TABLE_BYTES + 10**9)
    with pytest.raises(fd.FacetError, match=r"limit.*10 GB"):
        fd.read(tmp_path / "huge.csv")


def test_numbers_that_describe_cells_are_no_genes(tmp_path, caplog):
    adata = read(tmp_path, "barcode,nUMI,GC,B2M,cluster\nx,3,1,2,7\ny,9,4,5,8\n")
    assert (list(adata.var_names), adata.X.toarray().tolist()) == (["GC", "B2M"], [[1, 2], [4, 5]])
    assert adata.obs.to_dict("list") == {"nUMI": [3, 9], "cluster": [7, 8]}
    assert "Not counting nUMI, cluster" in caplog.text


COUNTS = pd.DataFrame(
    np.random.default_rng(0).poisson(1, (30, 8)),
    columns=["ACTB", "B2M", "CD3D", "LYZ", "GC", "y", "row", "bin"],
)
NUMBERS, PLACES = 7 + 911 * np.arange(30), np.random.default_rng(1).uniform(0, 900, 30)
# What stands before the genes and after them, and the name of the second cell.
VENDORS = {
    "BD Rhapsody": ({"Cell_Index": NUMBERS}, {"CD4|CD4|AHS0032|pAbO": NUMBERS[::-1]}, "918"),
    "Vizgen": ({"cell": NUMBERS + 10**18}, {"Blank-1": 1, "Blank-2": 0}, str(10**18 + 918)),
    "CosMx": ({"fov": NUMBERS // 9000 + 1, "cell_ID": NUMBERS % 9}, {"NegPrb3": 1}, None),
    "Xenium": (
        {"cell_id": NUMBERS, "x_centroid": PLACES, "y_centroid": 5},
        {"cell_area": 9},
        "918",
    ),
    "Visium": (
        {"spot": NUMBERS, "in_tissue": 1, "array_row": 3, "pxl_col_in_fullres": 4},
        {},
        "918",
    ),
    "Seurat": (
        {"": NUMBERS[::-1], "nCount_RNA": 9, "orig.ident": "a"},
        {"UMAP_1": -PLACES},
        "25515",
    ),
    "unknown headings": (
        {"id": NUMBERS, "nr": NUMBERS + 1, "east": PLACES},
        {"north": PLACES},
        "918",
    ),
    "MERFISH": (
        {"Cell_ID": NUMBERS, "Bregma": 0.2, "Sex": "F", "Neuron_cluster_ID": ""},
        {},
        "918",
    ),
    "labels at the end": ({"barcode": NUMBERS}, {"type": "T cell", "leiden": 3}, "918"),
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_vendors_columns_never_become_genes(vendor, tmp_path):
    before, after, second = VENDORS[vendor]
    table = pd.concat([pd.DataFrame(before), COUNTS.assign(**after)], axis=1)
    adata = read(tmp_path, "####\n## Sample: s\n####\n" + table.to_csv(index=False))
    # CosMx gathers what lies between its cells in cell 0.
    is_cell = table.get("cell_ID", table.index + 1) != 0
    assert list(adata.var_names) == list(COUNTS)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS[is_cell])
    assert adata.obs_names[1] == (second or "2_1")


@pytest.mark.parametrize("before", [["x", "y"], ["X", "Y", "Z"], ["cell", "x", "y"]])
def test_positions_are_kept_as_annotations(before, tmp_path):
    genes = COUNTS.iloc[:, :5]
    places = pd.DataFrame(dict.fromkeys(before, NUMBERS[::-1]))
    adata = read(tmp_path, pd.concat([places, genes], axis=1).to_csv(index=False))
    np.testing.assert_array_equal(adata.X.toarray(), genes)
    np.testing.assert_array_equal(adata.obs[before[-1]], NUMBERS[::-1])


@pytest.mark.parametrize("labels", [1, 2])
def test_a_missing_header_eats_no_gene(labels, tmp_path):
    table = COUNTS.T
    if labels == 2:
        table = table.reset_index().set_axis([f"ENSG0000000000{n}" for n in range(8)])
    adata = read(tmp_path, table.to_csv(sep="\t", header=False))
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    assert list(adata.var_names) == list(table.index)
    assert list(adata.var.get("symbol", adata.var_names)) == list(COUNTS)


def test_a_table_of_numbers_alone_is_read_whole(tmp_path):
    adata = read(tmp_path, COUNTS.to_csv(header=False, index=False), genes_in="columns")
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)


@pytest.mark.parametrize("names", [range(30), [f"1_{n}" for n in range(30)]])
def test_numbered_cells_are_a_header(names, tmp_path):
    adata = read(tmp_path, COUNTS.set_axis(names).T.to_csv())
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS)
    assert list(adata.obs_names) == list(map(str, names))


@pytest.mark.parametrize(
    ("sep", "decimal", "value"), [(",", ".", 1.234), ("\t", ".", 12.5), (";", ",", 0.25)]
)
def test_a_rare_decimal_is_a_number(sep, decimal, value, tmp_path, monkeypatch):
    monkeypatch.setattr(_counts_table, "_BLOCK_VALUES", 70)
    table = COUNTS.astype(float)
    table.iloc[3, 6] = value
    adata = read(tmp_path, table.T.to_csv(sep=sep, decimal=decimal))
    np.testing.assert_array_equal(adata.X.toarray(), table)
