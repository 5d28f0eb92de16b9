"""Count tables as people save them."""

import numpy as np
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
    "featureCounts": "Geneid,Chr,Start,Length,a,b,c\nCD3D,11,5,9,1,0,2\n"
    "NA,X,5,9,0,5,0\nMARCH1,4,5,9,300,0,1\n",
}
REFUSED = {
    "no header": (CLEAN.split("\n", 1)[1], "header"),
    "two headers": ("sample,x,x,y\n" + CLEAN, "two header lines"),
    "decimal comma": (CLEAN.replace(",", ";").replace("300", "1,300"), "Line 4.*'1,300'"),
    "thousands point": (CLEAN.replace("300", "1.300") + "LYZ,1,1,1\n" * 3, "1.300.*thousands"),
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
