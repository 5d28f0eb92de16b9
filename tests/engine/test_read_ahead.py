"""Remote reads run ahead, but not past the rows of their task."""

import fsspec
import numpy as np
import pytest
from support import write_zarr

import facet_dask as fd
from facet_dask._sources.chunks import ZarrReader
from facet_dask._sources.derived import Stacked
from facet_dask._sources.dispatch import as_source


@pytest.mark.parametrize("n_before", [0, 1])
def test_nothing_is_fetched_past_the_last_row(counts, n_before, tmp_path, monkeypatch):
    path = write_zarr(counts, tmp_path / "a.zarr", chunks=(1_000,))
    fsspec.filesystem("memory").put(str(path), url := f"memory://{tmp_path}/a.zarr", recursive=True)
    source, first = as_source(fd.read(url).X), n_before * counts.n_obs
    source = Stacked([source] * 2) if n_before else source
    ends, decode = [], ZarrReader._decode
    monkeypatch.setattr(ZarrReader, "_decode", lambda *a: ends.append(a[1].stop) or decode(*a))
    with source.until(first + 100).open() as read:
        block = read(first, first + 50)
    assert max(ends) == np.ceil(counts.X.indptr[100] / 1_000) < counts.X.nnz / 2_000
    assert (block.to_scipy(counts.n_vars) != counts.X[:50]).nnz == 0
