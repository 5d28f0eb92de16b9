"""Annotations that the fit does not need never stop a read."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from support import assert_same_fit, fitted, write_h5ad, write_loom

import facet_dask as fd


def replace_text(file, path, texts):
    """Store UTF-8 under the label ASCII, as R's libraries do."""
    attributes = dict(file[path].attrs)
    del file[path]
    encoded = [text.encode() for text in texts]
    file.create_dataset(path, data=encoded, dtype=h5py.string_dtype("ascii"))
    file[path].attrs.update(
        attributes | {"encoding-type": "string-array", "encoding-version": "0.2.0"}
    )


def test_text_is_utf8_whatever_its_label(counts, tmp_path):
    counts.obs["note"], counts.obs["kind"] = counts.obs_names, pd.Categorical(["a"] * 400)
    counts.uns["authors"] = np.array(["a"], dtype=object)
    cells = [f"é{n}" for n in range(400)]
    with h5py.File(path := write_h5ad(counts, tmp_path / "a.h5ad"), "a") as file:
        replace_text(file, "obs/_index", cells)
        replace_text(file, "obs/note", ["naïve"] * 400)
        replace_text(file, "obs/kind/categories", ["γδ T"])
        replace_text(file, "uns/authors", ["Müller"])
    adata = fd.read(path)
    assert list(adata.obs_names) == cells
    assert adata.obs.iloc[0][["note", "kind"]].tolist() == ["naïve", "γδ T"]
    assert list(adata.uns["authors"]) == ["Müller"]


@pytest.mark.parametrize("name", ["obs/odd", "var/odd", "obsm/odd", "layers/odd"])
@pytest.mark.parametrize("fault", ["shape", "encoding"])
def test_what_makes_no_sense_is_left_out_by_name(name, fault, counts, tmp_path):
    with h5py.File(path := write_h5ad(counts, tmp_path / "a.h5ad"), "a") as file:
        if fault == "shape":
            ad.io.write_elem(file[name.removesuffix("/odd")], "odd", np.ones((7, 2)))
        else:
            file.create_group(name).attrs.update({"encoding-type": "new", "encoding-version": "9"})
        if name in {"obs/odd", "var/odd"}:
            attributes = file[name].parent.attrs
            attributes["column-order"] = [*attributes["column-order"], "odd"]
    with pytest.warns(fd.FacetWarning, match=f"Leaving out {name}"):
        adata = fd.read(path)
    assert (list(adata.obs), list(adata.var)) == (list(counts.obs), list(counts.var))
    assert (adata.X.compute() != counts.X).nnz == 0


@pytest.mark.skipif(not hasattr(ad, "WriteCompat"), reason="anndata 0.14 brought this encoding")
@pytest.mark.filterwarnings("ignore:Leaving out obs/odd")
@pytest.mark.parametrize("odd_column", [False, True])
def test_names_that_are_stored_apart(odd_column, counts, tmp_path):
    counts.obs = pd.DataFrame({"odd": 0, "CD4/CD8": 2}, counts.obs_names)
    counts.layers["a/b"], counts.obsm["c/d"], counts.uns["e/f"] = counts.X * 2, np.ones((400, 2)), 3
    counts.write_h5ad(path := tmp_path / "a.h5ad", compat="0.14")
    if odd_column:
        with h5py.File(path, "a") as file:
            file["obs/column_1"].attrs["encoding-type"] = "new"
    adata = fd.read(path)
    pd.testing.assert_frame_equal(adata.obs, counts.obs.iloc[:, int(odd_column) :])
    assert (adata.layers["a/b"].compute() != counts.X * 2).nnz == 0
    assert (list(adata.obsm), adata.uns["e/f"]) == (["c/d"], 3)


def test_a_layer_of_strings(counts, expected, tmp_path):
    counts.layers["calls"] = np.full(counts.shape, "A/T", dtype=object)
    with pytest.warns(fd.FacetWarning, match="layers/calls.*no numbers"):
        adata = fd.read(write_h5ad(counts, tmp_path / "a.h5ad"))
    assert_same_fit(fitted(adata), expected)


def test_seuratdisks_raw_genes_have_their_names(counts, expected, tmp_path):
    counts.raw = counts.copy()
    with h5py.File(path := write_h5ad(counts, tmp_path / "a.h5ad"), "a") as file:
        del file["raw/var"]
        file["raw/var/_index"] = counts.var_names.to_numpy().astype("S")
        file["raw/var"].attrs["_index"] = np.array(["_index"], "S")
    adata = fitted(fd.read(path), use_raw=True)
    assert (list(adata.raw.var_names), list(adata.raw.var)) == (list(counts.var_names), [])
    np.testing.assert_allclose(adata.varm["facet"], expected.varm["facet"], atol=1e-5)


def test_scopes_compound_attributes_are_tables(counts, expected, tmp_path):
    with h5py.File(path := write_loom(counts, tmp_path / "a.loom"), "a") as file:
        file["row_attrs/Regulons"] = np.ones(300, [("SPI1(+)", "i8"), ("PAX5(+)", "i8")])
        file["col_attrs/Clusterings"] = np.array([(0.5, b"T")] * 400, [("_X", "f8"), ("0", "S3")])
    adata = fitted(fd.read(path))
    assert_same_fit(adata, expected)
    fd.write(adata, tmp_path / "result.h5ad")
    assert ad.read_h5ad(tmp_path / "result.h5ad").obsm["Clusterings"].iloc[0].tolist() == [0.5, "T"]
    assert list(adata.varm["Regulons"]) == ["SPI1(+)", "PAX5(+)"]


@pytest.mark.parametrize("attribute", ["Gene", "gene_symbol", "GeneName", "Transkript"])
def test_looms_genes_are_found_and_decoded(attribute, counts, tmp_path):
    names = ["&#946;Tub", "a&amp;b", "R&not", *counts.var_names[3:]]
    with h5py.File(path := write_loom(counts, tmp_path / "a.loom"), "a") as file:
        del file["row_attrs/Gene"]
        file["row_attrs/Chromosome"] = np.array(["X"] * 300, "S")
        file[f"row_attrs/{attribute}"] = np.array(names, "S")
    assert list(fd.read(path).var_names) == ["βTub", "a&b", "R&not", *names[3:]]


def test_h5seurat_with_missing_values_and_a_dense_matrix(counts, tmp_path):
    with h5py.File(path := tmp_path / "a.h5seurat", "w") as file:
        file["cell.names"] = np.array(["a", "b", "c"], "S")
        file["assays/RNA/features"] = np.array(["ACTB", "B2M"], "S")
        file["assays/RNA/counts"] = np.arange(6.0).reshape(3, 2)
        file["assays/RNA/meta.features"] = np.array([(b"x", 1), (b"y", 2)], "S1,i4")
        file["meta.data/type/levels"] = np.array(["T", "B"], "S")
        file["meta.data/type/values"] = np.array([2, -(2**31), 1], np.int32)
        file["meta.data/passed"] = np.array([1, 0, 2], np.int32)
        file["meta.data"].attrs["logicals"] = ["passed"]
    adata = fd.read(path)
    assert adata.X.compute().tolist() == [[0, 1], [2, 3], [4, 5]]
    assert adata.obs.astype(object).fillna("NA").to_dict("list") == {
        "passed": [True, False, "NA"],
        "type": ["B", "NA", "T"],
    }
    assert adata.var.to_dict("list") == {"f0": ["x", "y"], "f1": [1, 2]}
