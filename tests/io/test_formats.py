"""Other tools' layouts, genomes and modalities, and formats without a suffix."""

import gzip
import shutil
import tarfile

import anndata as ad
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from scipy import io as mmio
from scipy import sparse
from support import assert_same_fit, fitted, write_10x_h5, write_h5ad, write_loom, write_mtx

import facet_dask as fd
from facet_dask._storage.location import Location
from facet_dask.io._matrix_market import with_labels
from facet_dask.io._names import safe_name

# Square, so that a matrix that is read the wrong way round still fits its lists.
S, U, A = np.random.default_rng(0).poisson(2, (3, 3, 3))
CELLS, IDS, SYMBOLS = ["c1", "c2", "c3"], ["E1", "E2", "E3"], ["CD3D", "NA", "LYZ"]
USA_IDS = [gene + end for end in ("", "-U", "-A") for gene in IDS]
PARSE_GENES = ["gene_id,gene_name,genome", "E1,CD3D,hg38", "E2,NA,hg38", "E3,,hg38"]
# The files of a folder, its counts, and its genes.
FOLDERS = {
    "kallisto": (
        {
            "cells_x_genes.mtx": S,
            "cells_x_genes.barcodes.txt": CELLS,
            "cells_x_genes.genes.txt": IDS,
        },
        S,
        IDS,
    ),
    "kallisto nac": (
        {"x.mature.mtx": S, "x.nascent.mtx": U, "x.ambiguous.mtx": A, "x.total.mtx": S + U + A}
        | {"x.barcodes.txt": CELLS, "x.genes.txt": IDS, "x.genes.names.txt": SYMBOLS},
        S + A,
        SYMBOLS,
    ),
    "alevin-fry": (
        {
            "alevin/quants_mat.mtx": S,
            "alevin/quants_mat_rows.txt": CELLS,
            "alevin/quants_mat_cols.txt": IDS,
        },
        S,
        IDS,
    ),
    "alevin-fry USA": (
        {"alevin/quants_mat.mtx": np.hstack([S, U, A]), "alevin/quants_mat_rows.txt": CELLS}
        | {"alevin/quants_mat_cols.txt": USA_IDS, "gene_id_to_name.tsv": ["E3\tLYZ", "E1\tCD3D"]},
        S + A,
        ["CD3D", "E2", "LYZ"],
    ),
    "Parse on GEO": (
        {"GSM1_count_matrix.mtx.gz": S, "GSM1_all_genes.csv.gz": PARSE_GENES}
        | {"GSM1_cell_metadata.csv.gz": ["bc_wells,sample", "c1,a", "c2,a", "c3,b"]},
        S,
        ["CD3D", "NA", "E3"],
    ),
}


def write_files(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            if ".mtx" in name:
                mmio.mmwrite(file, sparse.coo_matrix(content), symmetry="general")
            else:
                file.write("\n".join(content).encode())
    return folder


def dense(matrix):
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def archived(folder, path):
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, "./out")
    return path


@pytest.mark.parametrize("as_archive", [False, True])
@pytest.mark.parametrize("tool", FOLDERS)
def test_the_folder_of_each_tool(tool, as_archive, tmp_path):
    files, expected, genes = FOLDERS[tool]
    path = write_files(tmp_path / "out", files)
    adata = fd.read(archived(path, tmp_path / "out.tgz") if as_archive else path)
    assert (list(adata.obs_names), list(adata.var_names)) == (CELLS, genes)
    assert list(adata.var["gene_ids"]) == IDS
    np.testing.assert_array_equal(adata.X.toarray(), expected)
    if expected is not S:
        np.testing.assert_array_equal(adata.layers["with_unspliced"].toarray(), S + U + A)


def test_a_matrix_file_is_read_alone_and_its_lists_belong_to_it(tmp_path):
    path = write_files(tmp_path, FOLDERS["kallisto nac"][0]) / "x.nascent.mtx"
    np.testing.assert_array_equal(fd.read(path).X.toarray(), U)
    assert {file.name for file in with_labels(Location.of(path))} == {
        *("x.nascent.mtx", "x.barcodes.txt", "x.genes.txt", "x.genes.names.txt")
    }


def test_a_sample_without_lists_is_not_passed_over(tmp_path):
    write_files(tmp_path, FOLDERS["Parse on GEO"][0] | {"GSM2_count_matrix.mtx": U})
    with pytest.raises(fd.FacetError, match="several matrices"):
        fd.read(tmp_path)
    with pytest.raises(fd.FacetError, match="lacks a list of genes"):
        fd.read(tmp_path / "GSM2_count_matrix.mtx")


@pytest.mark.parametrize("kind", ["h5", "mtx"])
@pytest.mark.parametrize(("second", "n_first"), [("mm10", 200), ("SARS_CoV_2", 290)])
def test_two_genomes(kind, second, n_first, counts, tmp_path):
    genomes = ["GRCh38"] * n_first + [second] * (300 - n_first)
    path = tmp_path / f"a_{kind}"
    if kind == "h5":
        write_10x_h5(counts, path, genomes=genomes)
    else:
        rows = (
            f"{genome:_<11}{gene}" for genome, gene in zip(genomes, counts.var_names, strict=True)
        )
        write_files(write_mtx(counts, path), {"features.tsv": [f"{row}.1\t{row}" for row in rows]})
    whole = counts.X.toarray()
    np.testing.assert_array_equal(dense(fd.read(path, genome=second).X), whole[:, n_first:])
    np.testing.assert_array_equal(dense(fd.read(path, genome="GRCh38").X), whole[:, :n_first])
    np.testing.assert_array_equal(dense(fd.read(path, genome="all").X), whole)
    if second == "mm10":
        with pytest.raises(fd.FacetError, match=r"GRCh38, mm10.*genome.*'all'"):
            fd.read(path)
    else:
        np.testing.assert_array_equal(dense(fd.read(path).X), whole)
    with pytest.raises(fd.FacetError, match="holds the genomes GRCh38"):
        fd.read(path, genome="hg19")


def test_a_genome_with_a_folder_of_its_own(counts, tmp_path):
    write_mtx(counts[:10], tmp_path / "hg19")
    write_mtx(counts[:20], tmp_path / "mm10")
    assert fd.read(tmp_path, genome="mm10").n_obs == 20


def test_a_type_of_10x_features_is_a_modality(counts, tmp_path):
    kinds = ["Gene Expression"] * 290 + ["Antibody Capture"] * 10
    adata = fd.read(write_10x_h5(counts, tmp_path / "a.h5", kinds), modality="antibody capture")
    np.testing.assert_array_equal(dense(adata.X), counts.X[:, 290:].toarray())
    with pytest.raises(fd.FacetError, match="no modalities"):
        fd.read(write_h5ad(counts, tmp_path / "a.h5ad"), modality="adt")


def test_mudata_is_fitted_by_block_with_its_shared_annotations(counts, expected, tmp_path):
    # The shared table has the cells in another order, and one that has only proteins.
    shared = pd.DataFrame({"donor": np.arange(401)}, ["extra", *counts.obs_names[::-1]])
    with h5py.File(path := tmp_path / "a.h5mu", "w", userblock_size=512) as file:
        ad.io.write_elem(file, "mod", {"prot": counts[:, :5].copy(), "rna": counts})
        ad.io.write_elem(file, "obs", shared)
        file["obsmap/rna"] = np.r_[0, 400:0:-1].astype(np.uint32)
    adata = fd.read(path.rename(path := tmp_path / "download"))
    assert hasattr(adata.X, "compute")
    assert list(adata.obs["donor"]) == list(range(400, 0, -1))
    assert_same_fit(fitted(adata), expected)
    assert list(fd.read(path, modality="prot").obs["donor"]) == list(range(400, 0, -1))


def test_a_table_of_spatialdata(counts, expected, tmp_path):
    root = zarr.open_group(path := tmp_path / "a.zarr", mode="w")
    ad.io.write_elem(root, "tables", {"cells": counts})
    assert_same_fit(fitted(fd.read(path)), expected)
    ad.io.write_elem(root["tables"], "bins", counts[:7].copy())
    with pytest.raises(fd.FacetError, match=r"bins, cells.*modality"):
        fd.read(path)
    assert fd.read(path, modality="bins").n_obs == 7


WRITERS = {
    "h5ad": write_h5ad,
    "10x_h5": write_10x_h5,
    "loom": write_loom,
    "mtx": lambda adata, path: archived(write_mtx(adata, path.parent / "folder"), path),
    "csv": lambda adata, path: adata.to_df().rename_axis("cell").to_csv(path),
    "tsv": lambda adata, path: (
        adata.to_df().rename_axis("cell").to_csv(path, sep="\t", compression="gzip")
    ),
}


@pytest.mark.parametrize("format", WRITERS)
def test_the_content_or_the_option_tells_the_format(format, counts, tmp_path):
    WRITERS[format](counts, path := tmp_path / "25717328")
    np.testing.assert_array_equal(dense(fd.read(path).X), counts.X.toarray())
    with fsspec.open(url := f"memory://{tmp_path.name}/content", "wb") as file:
        file.write(path.read_bytes())
    np.testing.assert_array_equal(dense(fd.read(url).X), counts.X.toarray())
    misnamed = shutil.copy(path, tmp_path / "a.rds")
    np.testing.assert_array_equal(dense(fd.read(misnamed, format=format).X), counts.X.toarray())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><p>Sign in, please", "web page"),
        (b"PAR1\0\0", "say so with `format`"),
        (gzip.compress(b"\x89HDF\r\n", mtime=0), "Unpack it first"),
        (b"%%MatrixMarket matrix", "names no genes"),
    ],
)
def test_content_that_cannot_be_read_is_named(content, cause, tmp_path):
    (tmp_path / "download").write_bytes(content)
    with pytest.raises(fd.FacetError, match=cause):
        fd.read(tmp_path / "download")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Mu\u0308ller 1", "Müller_1"),
        ("Müller 1", "Müller_1"),
        ("नमूना/एक", "नमूना_एक"),
        ("../x", "x"),
        ("细" * 99, "细" * 50),
    ],
)
def test_a_name_keeps_its_letters_and_fits_a_file_system(text, name):
    assert safe_name(text) == name
