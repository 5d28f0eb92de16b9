"""Reading choices, and writing without loss."""

import os
import zipfile
from itertools import combinations

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import reference
import zarr
from scipy import sparse
from support import (
    STAGES,
    assert_same_fit,
    at_stage,
    cli,
    fitted,
    with_matrix,
    write_10x_h5,
    write_h5ad,
    write_mtx,
    write_zarr,
)

import facet_dask as fd

WRITERS = {
    "a.h5ad": write_h5ad,
    "v2.zarr": lambda adata, path: write_zarr(adata, path, zarr_format=2),
    "v3.zarr": write_zarr,
}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def reopen(path):
    return ad.read_h5ad(path) if path.suffix == ".h5ad" else ad.read_zarr(path)


def test_without_x_the_choices_are_listed(counts, tmp_path):
    adata = ad.AnnData(obs=counts.obs, var=counts.var, layers={"spliced": counts.X}, raw=counts)
    with pytest.raises(fd.FacetError, match=r"no X.*layer='spliced', use_raw=True"):
        fitted(fd.read(write_h5ad(adata, tmp_path / "a.h5ad")))


def test_genomes_and_antibodies_of_a_10x_file(counts, tmp_path, caplog):
    kinds = ["Gene Expression"] * 290 + ["Antibody Capture"] * 10
    path = write_10x_h5(
        counts, tmp_path / "a.h5", kinds, ["human"] * 200 + ["mouse"] * 90 + [""] * 10
    )
    with pytest.raises(fd.FacetError, match=r"human, mouse.*genome"):
        fd.read(path)
    np.testing.assert_array_equal(
        fd.read(path, genome="mouse").X.compute().toarray(), counts.X[:, 200:290].toarray()
    )
    assert "Antibody Capture" in caplog.text


def test_samples_of_a_geo_folder_are_told_apart(counts, tmp_path):
    for prefix, cells in (("GSM1_", counts[:10]), ("GSM2_", counts[:20])):
        write_mtx(cells, tmp_path, prefix)
    with pytest.raises(fd.FacetError, match=r"GSM1_matrix\.mtx, GSM2_matrix\.mtx"):
        fd.read(tmp_path)
    assert fd.read(tmp_path / "GSM2_matrix.mtx").shape == (20, 300)


@pytest.mark.parametrize("name", ["gone.h5ad", "gone.zarr", "gone.csv", "gone", "gone.mtx"])
def test_a_missing_input_is_named(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"Cannot find .*{name}"):
        fd.read(tmp_path / name)


@pytest.mark.parametrize("name", ["a b [1]*.h5ad", "é::x#?.zarr"])
def test_odd_file_names_are_only_names(name, counts, expected, tmp_path):
    (write_zarr if name.endswith("zarr") else write_h5ad)(counts, tmp_path / "plain").rename(
        tmp_path / name
    )
    fd.write(fitted(fd.read(tmp_path / name)), tmp_path / f"out {name}")
    assert_same_fit(fd.read(tmp_path / f"out {name}"), expected)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("name", WRITERS)
def test_counts_are_never_overwritten_by_accident(counts, expected, name, tmp_path):
    path = WRITERS[name](counts, tmp_path / name)
    (link := tmp_path / f"link-{name}").symlink_to(path)
    adata, before = fitted(fd.read(path)), snapshot(tmp_path)
    for target in (path, link, *([path / "inner.zarr"] if path.is_dir() else [])):
        with pytest.raises(fd.FacetError, match="would overwrite the input"):
            fd.write(adata, target, overwrite=True)
    with pytest.raises(fd.FacetError, match="not an earlier result"):
        fd.write(expected, path)
    assert snapshot(tmp_path) == before
    fd.write(expected, path, overwrite=True)
    assert reopen(path).X is None


def matrix_on_disk(path):
    """What would change if the matrix were written again."""
    if path.is_dir():
        return {file: file.stat().st_mtime_ns for file in path.glob("X/**/*")}
    with h5py.File(path) as file:
        return path.stat().st_ino, file["X/data"].id.get_chunk_info(0).byte_offset


@pytest.mark.parametrize("name", WRITERS)
def test_results_are_added_in_place(counts, expected, name, tmp_path):
    counts.obsm["X_pca"] = np.ones((400, 2))
    path = WRITERS[name](counts, tmp_path / name)
    before = matrix_on_disk(path)
    for n_comps in (2, 4):
        fd.write(fitted(fd.read(path), n_comps=n_comps), path, inplace=True)
    stored = reopen(path)
    assert_same_fit(stored, expected)
    assert (stored.X != counts.X).nnz == 0
    assert set(stored.obsm) == {"X_pca", "X_facet", "facet_activity"}
    assert matrix_on_disk(path) == before
    pd.testing.assert_frame_equal(fd.get.genes(stored), fd.get.genes(expected), check_dtype=False)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(fd.FacetError, match="other obs_names"):
        fd.write(expected[::-1], path, inplace=True)


def test_convert_keeps_everything(counts, tmp_path, monkeypatch):
    monkeypatch.setattr(fd.io._convert, "_CHUNK", 2**10)
    monkeypatch.setattr(fd.io._convert, "_SHARD", 2**13)
    adata = with_matrix(counts, counts.X.tocsc())
    adata.raw = counts
    adata = adata[:, :200].copy()
    adata.layers["half"], adata.layers["velocity"] = adata.X / 2, np.full(adata.shape, np.nan)
    adata.obsm["X_umap"], adata.uns["note"] = np.ones((400, 2)), "kept"
    fd.convert(fd.read(write_h5ad(adata, tmp_path / "a.h5ad")), tmp_path / "a.zarr")
    stored = ad.read_zarr(tmp_path / "a.zarr")
    pairs = [
        (stored.X, adata.X),
        (stored.raw.X, counts.X),
        *((stored.layers[k], adata.layers[k]) for k in ("half", "velocity")),
    ]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(reference.dense(ours), reference.dense(theirs))
    assert (stored.X.format, stored.uns["note"], list(stored.obsm)) == ("csr", "kept", ["X_umap"])
    assert list(stored.raw.var["programme"]) == list(counts.var["programme"])
    with pytest.raises(fd.FacetError, match="exists"):
        fd.convert(adata, tmp_path / "a.zarr")


def test_convert_takes_a_path_and_refuses_a_limit_that_it_cannot_keep(counts, tmp_path):
    source, target = write_h5ad(counts, tmp_path / "a.h5ad"), tmp_path / "a.zarr"
    assert "--memory-limit" in cli("convert", source, "-o", target, "--memory-limit=50MB", ok=False)
    assert os.listdir(tmp_path) == ["a.h5ad"]
    fd.convert(source, target, memory_limit="100GB")
    assert (ad.read_zarr(target).X != counts.X).nnz == 0


@pytest.mark.parametrize(("n_genes", "stored"), [(2**16, np.uint16), (2**16 + 1, np.int32)])
def test_narrow_indices_reach_the_last_gene_in_plain_anndata(tmp_path, n_genes, stored):
    matrix = sparse.csr_matrix(([1.0, 2.0, 3.0], [0, 2**15, n_genes - 1], [0, 1, 3]), (2, n_genes))
    fd.convert(ad.AnnData(matrix), path := tmp_path / "a.zarr")
    group = zarr.open_group(path, mode="r")["X"]
    assert group["indices"].dtype == stored
    lazy = [ad.experimental.read_elem_lazy(group), fd.read(path).X]
    backed = ad.io.sparse_dataset(group)
    for found in (ad.read_zarr(path).X, backed[:2], backed[[0, 1]], *(x.compute() for x in lazy)):
        assert (found != matrix).nnz == 0


def test_a_failed_conversion_leaves_nothing(counts, tmp_path):
    with h5py.File(write_h5ad(counts, tmp_path / "a.h5ad"), "r+") as file:
        file["X/indices"][-1] = 999
    with pytest.raises(fd.FacetError, match="damaged"):
        fd.convert(fd.read(tmp_path / "a.h5ad"), tmp_path / "a.zarr")
    assert os.listdir(tmp_path) == ["a.h5ad"]


@pytest.mark.parametrize("join", ["inner", "outer"])
def test_joint_reading_equals_concatenation(counts, join, tmp_path, many_blocks):
    parts = {
        "a": counts[:150, :280].copy(),
        "b": with_matrix(counts, counts.X.tocsc())[150:, :10:-1].copy(),
    }
    joint = fd.read_joint(
        [write_h5ad(part, tmp_path / f"{name}.h5ad") for name, part in parts.items()], join=join
    )
    theirs = ad.concat(parts, join=join, label="file")[:, joint.var_names].copy()
    assert joint.n_vars == {"inner": 269, "outer": 300}[join]
    np.testing.assert_array_equal(joint.X.compute().toarray(), theirs.X.toarray())
    assert_same_fit(fitted(joint, batch_key="file"), fitted(theirs, batch_key="file"))


@pytest.mark.parametrize("stages", list(combinations(STAGES, 2)), ids="-".join)
def test_files_at_different_stages_are_not_fitted_or_scored_together(counts, stages, tmp_path):
    parts = [at_stage(counts, stage)[n::2].copy() for n, stage in enumerate(stages)]
    joint = fd.read_joint([write_h5ad(p, tmp_path / f"{n}.h5ad") for n, p in enumerate(parts)])
    cause = "mixes {}.* 200 cells and {}.* 200 cells".format(*stages)
    with pytest.raises(fd.FacetError, match=cause):
        fitted(joint)
    with pytest.raises(fd.FacetError, match=cause):
        fd.tl.project(joint, fitted(parts[0]))
    assert not fitted(joint, normalize=False).uns["facet"]["params"]["normalize"]


def test_stacking_takes_genes_alone_and_keeps_a_column_named_file(counts, tmp_path):
    typed, untyped = counts[:200, :290].copy(), counts[200:, 5:].copy()
    typed.var["feature_types"] = ["Antibody Capture"] * 5 + ["Gene Expression"] * 285
    typed.obs["file"] = "run1.fastq"
    paths = write_h5ad(typed, tmp_path / "a.h5ad"), write_h5ad(untyped, tmp_path / "b.h5ad")
    joint = fd.read_joint(paths, join="outer")
    assert joint.var_names.tolist() == counts.var_names[5:].tolist()
    assert fitted(joint).uns["facet"]["n_eligible_genes"] == 295
    assert (joint.X.compute()[:200, :285] != typed.X[:, 5:]).nnz == 0
    assert joint.obs.iloc[0][["file", "own_file"]].tolist() == ["a", "run1.fastq"]


def test_half_precision_is_converted_to_a_store_that_opens(counts, expected, tmp_path):
    fd.convert(with_matrix(counts, counts.X.toarray().astype(np.float16)), tmp_path / "a.zarr")
    assert_same_fit(fitted(ad.read_zarr(tmp_path / "a.zarr")), expected)


def test_a_result_uses_only_encodings_that_anndata_0_10_reads(counts, tmp_path):
    counts.obs["barcode"] = pd.array(counts.obs_names, dtype="string")
    counts.obsm["table"] = counts.obs[["barcode"]]
    fd.write(fitted(counts), path := tmp_path / "a.h5ad")
    encodings = set()
    with h5py.File(path) as file:
        file.visititems(lambda _, element: encodings.add(element.attrs["encoding-type"]))
    assert encodings == {
        *("dict", "dataframe", "categorical", "array", "string-array", "string", "numeric-scalar")
    }
    assert reopen(path).obs["barcode"].tolist() == counts.obs_names.tolist()


@pytest.mark.parametrize("name", ["a.h5ad.gz", "a.csv.xz", "a.zip"])
def test_an_archive_that_must_be_unpacked_says_so(name, tmp_path):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("matrix.mtx", "")
    with pytest.raises(fd.FacetError, match="Unpack it first"):
        fd.read(tmp_path / name)


@pytest.mark.parametrize(("prefix", "name"), [("GSM1_", "GSM1_counts"), ("", "UniqueAndMult-EM")])
def test_a_matrix_market_file_of_another_name_finds_its_lists(counts, prefix, name, tmp_path):
    write_mtx(counts, tmp_path, prefix)
    (tmp_path / f"{prefix}matrix.mtx").rename(path := tmp_path / f"{name}.mtx")
    assert fd.read(path).obs_names.tolist() == counts.obs_names.tolist()


def test_features_may_have_a_type_and_no_identifier(counts, tmp_path):
    lines = (f"{gene}\tGene Expression\n" for gene in counts.var_names)
    (write_mtx(counts, tmp_path) / "features.tsv").write_text("".join(lines))
    assert fd.read(tmp_path).var_names.tolist() == counts.var_names.tolist()
