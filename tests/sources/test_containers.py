"""One matrix in every container gives one result, which is the dense reference's."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from support import (
    CONTAINERS,
    SMALL,
    any_concerns,
    assert_matches_reference,
    assert_same_fit,
    fitted,
    simulated,
    with_matrix,
    write_h5ad,
)

import facet_dask as fd


def test_the_fit_is_a_fixed_point_of_the_dense_iteration(expected):
    matrix, loadings = assert_matches_reference(expected, reference.logged(expected.X))
    theirs, value = reference.fixed_point(matrix, loadings, 12)
    np.testing.assert_allclose(loadings, theirs, atol=1e-5)
    assert expected.uns["facet"]["objective"] == pytest.approx(value, rel=1e-6)


def test_every_container_gives_the_same_fit(container, counts, expected, many_blocks, tmp_path):
    adata = fitted(container(counts))
    assert_same_fit(adata, expected)
    fd.write(adata, tmp_path / "out.h5ad")
    stored = ad.read_h5ad(tmp_path / "out.h5ad")
    assert_same_fit(stored, expected)
    assert (list(stored.obs_names), list(stored.var_names)) == (
        list(counts.obs_names),
        list(counts.var_names),
    )


def test_a_lazy_matrix_computes_to_the_stored_one(container, counts):
    matrix = container(counts).X
    loaded = matrix.compute() if hasattr(matrix, "dask") else matrix[:]
    np.testing.assert_array_equal(reference.dense(loaded), counts.X.toarray())


# The 10x formats hold whole numbers alone.
@pytest.mark.parametrize("container", [n for n in CONTAINERS if "10x" not in n], indirect=True)
def test_nan_is_located_in_every_container(container, counts, many_blocks):
    counts.X.data[counts.X.indptr[333] + 5] = np.inf
    gene = counts.var_names[counts.X.indices[counts.X.indptr[333] + 5]]
    # Converting reads the matrix too, and knows only positions.
    with pytest.raises(fd.FacetError, match=f"NaN or infinity.*333.*{gene.removeprefix('gene')}"):
        fitted(container(counts))


@pytest.mark.parametrize(
    "name", ["csr_matrix", "dense", "backed", "backed-dense", "h5ad", "zarr-csc", "read_lazy-zarr"]
)
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_equals_its_copy_and_leaves_its_parent(name, copy, counts, tmp_path):
    parent, cells = CONTAINERS[name](counts, tmp_path), np.arange(400) % 3 > 0
    view = parent[cells]
    result = fd.tl.facet(view, **SMALL, copy=copy)
    assert_same_fit(result if copy else view, fitted(counts[cells].copy()))
    assert "facet" not in parent.uns
    assert "X_facet" not in parent.obsm
    assert_same_fit(fitted(parent), fitted(counts))


def test_the_callers_arrays_are_unchanged_by_unsorted_repeated_and_zero_entries(counts, expected):
    rng, entries = np.random.default_rng(0), counts.X.tocoo()
    rows = np.concatenate([entries.row, entries.row, rng.integers(400, size=500)])
    columns = np.concatenate([entries.col, entries.col, rng.integers(300, size=500)])
    values = np.concatenate(
        [entries.data - 1, np.ones_like(entries.data), np.zeros(500, np.float32)]
    )
    order = np.lexsort([rng.random(len(rows)), rows])
    matrix = sparse.csr_matrix(
        (values[order], columns[order], np.searchsorted(rows[order], range(401))), (400, 300)
    )
    adata, before = with_matrix(counts, matrix), (matrix.data.copy(), matrix.indices.copy())
    assert_same_fit(fitted(adata), expected)
    np.testing.assert_array_equal(adata.X.data, before[0])
    np.testing.assert_array_equal(adata.X.indices, before[1])


def test_random_inputs_match_the_dense_reference(tmp_path_factory, block_values):
    keep_obs = [name for name in CONTAINERS if not name.startswith(("10x", "loom", "csv", "tsv"))]

    @settings(max_examples=60)
    @given(
        seed=st.integers(0, 10_000),
        name=st.sampled_from(keep_obs),
        dtype=st.sampled_from(["float32", "float64", "int64", "uint16"]),
        values=st.sampled_from([700, 5_000, 2**20]),
        masked=st.booleans(),
        confounders=st.sampled_from([(), ("batch",), ("depth",), ("batch", "depth", "cell_type")]),
        scale=st.booleans(),
        max_value=st.sampled_from([None, 1, 10]),
        route=st.sampled_from(["gram", "stream", "working_set"]),
        selection=st.sampled_from(["variance", "dispersion"]),
    )
    def check(seed, name, dtype, values, masked, confounders, route, selection, **scaling):
        rng = np.random.default_rng(seed)
        adata = simulated(int(rng.integers(60, 150)), seed, int(rng.integers(110, 160)))
        adata.X = adata.X.astype(dtype)
        adata.obs["batch"] = pd.Categorical(rng.choice(list("abc"), adata.n_obs))
        adata.obs["depth"] = rng.normal(1e3, 5, adata.n_obs)
        cells = rng.random(adata.n_obs) < 0.8 if masked else None
        genes = rng.random(adata.n_vars) < 0.8 if masked else None
        block_values(values)
        stored = CONTAINERS[name](adata, tmp_path_factory.mktemp("random"))
        with any_concerns():
            fitted(
                stored,
                n_top_genes=50,
                mask_obs=cells,
                mask_var=genes,
                batch_key="batch" if "batch" in confounders else None,
                covariates=[column for column in confounders if column != "batch"],
                route=route,
                selection=selection,
                **scaling,
            )
        design = {"batches" if "batch" in confounders else "obs": adata.obs[list(confounders)]}
        matrix, loadings = assert_matches_reference(
            stored, reference.logged(adata.X), fitted=cells, **design, **scaling
        )
        np.testing.assert_allclose(
            reference.fixed_point(matrix, loadings, 12)[0], loadings, atol=1e-4
        )
        assert genes is None or not stored.varm["facet"][~genes].any()

    check()


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csc_matrix, reference.dense])
@pytest.mark.parametrize("use_raw", [False, True])
@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_a_view_of_a_backed_file_stays_on_disk(layout, use_raw, counts, tmp_path):
    cells, genes = np.random.default_rng(0).permutation(400)[:300], np.arange(300) % 7 > 0
    counts.raw = counts
    counts.X = layout(counts.X)
    backed = ad.read_h5ad(write_h5ad(counts, tmp_path / "a.h5ad"), backed="r")
    view = fitted(backed[cells, genes], use_raw=use_raw)
    assert hasattr(view.X, "dask")
    assert hasattr(view.raw.X, "dask")
    assert_same_fit(view, fitted(counts[cells, genes].copy(), use_raw=use_raw))
