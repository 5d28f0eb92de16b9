"""Real output of other tools, against readings that share no code with ours."""

import hashlib

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import facet_dask as fd

# As R gives them: the shape, the sum, the sum of value x row x column, and the start of the MD5 of
# the names, one to a line. The h5Seurat file holds the same object as the first rds file.
FROM_R = {
    "seurat/pbmc_demo.rds": ((500, 2000), 308181, 65381238599, "f1428973", "6b7aeb67"),
    "seurat/pbmc_demo.h5seurat": ((500, 2000), 308181, 65381238599, "f1428973", "6b7aeb67"),
    "seurat/singles_dox_mki67_v3.RDS": ((6229, 28), 47956, 2284789410, "fafe12ff", "3f16d8a7"),
    "sce/example_sce.rds": ((200, 193), 424417, 2734653250, "a3fba12f", "5ba88abd"),
}
# What is opened; its matrix; its lists of cells and genes, with the column of the genes' names.
FOLDERS = {
    "kallisto/counts": ("genes.mtx", "genes.barcodes.txt", "genes.genes.txt", 0),
    "kallisto/velocity": ("spliced.mtx", "spliced.barcodes.txt", "spliced.genes.txt", 0),
    "parse": ("gene_mat.mtx", None, "all_genes.csv", 1),
    "starsolo/Gene/filtered": ("matrix.mtx", "barcodes.tsv", "features.tsv", 1),
}


@pytest.fixture
def samples(real_data):
    return real_data / "other_tools"


def digest(names):
    return hashlib.md5("".join(f"{name}\n" for name in names).encode()).hexdigest()[:8]


def loaded(matrix):
    return sparse.coo_matrix(matrix.compute() if hasattr(matrix, "compute") else matrix)


@pytest.mark.parametrize("name", FROM_R)
def test_r_objects(name, samples):
    adata = fd.read(samples / name)
    counts = loaded(adata.X)
    weighted = (counts.data * (counts.row + 1.0) * (counts.col + 1.0)).sum()
    names = digest(adata.obs_names), digest(adata.var_names)
    assert (adata.shape, counts.sum(), weighted, *names) == FROM_R[name]
    if "pbmc" in name:
        assert (adata.obs["seurat_annotations"] == "Memory CD4 T").sum() == 90


@pytest.mark.parametrize("name", FOLDERS)
def test_folders(name, samples):
    folder, (matrix, cells, genes, column) = samples / name, FOLDERS[name]
    (*shape, _), *entries = np.loadtxt(folder / matrix, comments="%").astype(int)
    expected = np.zeros(shape)
    for row, col, value in entries:
        expected[row - 1, col - 1] += value
    lines = (folder / genes).read_text().splitlines()[genes.endswith(".csv") :]
    for adata in (fd.read(folder), fd.read(folder / matrix)):
        np.testing.assert_array_equal(
            adata.X.toarray(), expected.T if "starsolo" in name else expected
        )
        assert list(adata.var_names) == [
            line.replace(",", "\t").split("\t")[column] for line in lines
        ]
        assert cells is None or list(adata.obs_names) == (folder / cells).read_text().split()


def test_alevin_fry_against_the_table_that_it_was_made_from(samples):
    table = pd.read_csv(samples / "alevin_fry/example-dat.csv", comment="#", skipinitialspace=True)
    adata = fd.read(samples / "alevin_fry")
    assert list(adata.obs_names) == list(table.index)
    for gene in ("gene1", "gene2", "gene3", "gene4"):
        assert list(adata.to_df()[gene]) == list(table[f"{gene}_S"] + table[f"{gene}_A"])


@pytest.mark.filterwarnings("ignore:.*without encoding metadata")
@pytest.mark.parametrize("modality", [None, "prot"])
def test_mudata(modality, samples):
    with h5py.File(path := samples / "h5mu/citeseq_demo.h5mu") as file:
        theirs = ad.io.read_elem(file[f"mod/{modality or 'rna'}"])
        labels = ad.io.read_elem(file["obs/rna_annotations"])
    ours = fd.read(path, modality=modality)
    assert (loaded(ours.X) != theirs.X).nnz == 0
    assert (loaded(ours.layers["counts"]) != theirs.layers["counts"]).nnz == 0
    assert list(ours.var_names) == list(theirs.var_names)
    assert list(ours.obs_names) == list(theirs.obs_names)
    assert list(ours.obs["rna_annotations"]) == list(labels)
