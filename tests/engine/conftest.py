import pytest
from support import write_h5ad

from facet_dask._sources import stored


@pytest.fixture
def path(counts, tmp_path):
    return write_h5ad(counts, tmp_path / "a.h5ad")


@pytest.fixture
def reads(monkeypatch):
    """The first row of each block that is decoded."""
    seen, from_csr = [], stored.from_csr
    monkeypatch.setattr(
        stored, "from_csr", lambda *a, **k: seen.append(k["first_row"]) or from_csr(*a, **k)
    )
    return seen
