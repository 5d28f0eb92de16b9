"""Finding the programmes that many samples have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np
from anndata import AnnData
from numpy.typing import ArrayLike

from facet_dask._annotated.recurring import add_recurrent
from facet_dask._options.docstrings import documented
from facet_dask._options.table import Normalize, Selection

if TYPE_CHECKING:
    from distributed import Client


@documented
def recurrent(
    adata: AnnData,
    sample: str = "file",
    *,
    min_samples: int | None = None,
    min_cells: int = 50,
    min_similarity: float = 0.3,
    n_comps: int | None = None,
    genes_per_comp: int | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    mask_obs: str | ArrayLike | None = None,
    min_counts: float | None = None,
    mask_var: str | ArrayLike | None = None,
    exclude_genes: str | Iterable[str] | None = None,
    include_genes: str | Iterable[str] | None = None,
    normalize: Normalize = "auto",
    target_sum: float = 1e4,
    n_top_genes: int | Literal["auto", "all"] | None = "auto",
    selection: Selection = "variance",
    scale: bool = True,
    max_value: float | None = 30,
    covariates: str | Iterable[str] | None = None,
    rng: int | np.random.Generator | None = 0,
    client: Client | None = None,
    memory_limit: str | float | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find programmes in each sample alone, and keep those that recur.

    Each sample is fitted on its own genes, so what only tells samples apart is never seen. Alike
    programmes are clustered and averaged, and every cell is scored on the averages. That takes four
    passes, however many samples there are.

    Parameters
    ----------
    adata
        Cells by genes: in memory, backed, or lazy as from :func:`facet_dask.read`.
    sample
        The `obs` column of samples. The default is the files of :func:`facet_dask.read_joint`.
    min_samples
        In how many samples a programme must be found. The default is a fifth of those that are
        fitted, but at least 2 and at most 5.
    min_cells
        Samples with fewer cells are scored, but not fitted.
    min_similarity
        The mean cosine from which programmes count as the same. A higher one gives more and finer
        programmes, each with fewer samples.
    n_comps
        The number of programmes in each sample. By default each sample's data choose it.
    genes_per_comp
        The genes in each of a sample's programmes, and the most in an average. By default the data
        choose.

    Returns
    -------
    The copy, if `copy` is set. It writes an ordinary result, which other functions find with
    `key="recurrent"`: `obsm["X_recurrent"]`, `obsm["recurrent_activity"]`, `varm["recurrent"]`
    and `uns["recurrent"]`. There, `["recurrence"]["similarity"]` is samples × programmes: the
    cosine between a programme and the sample's own version of it, or 0 if it has none.

    Examples
    --------
    >>> import facet_dask as fd
    >>> adata = fd.Simulation(1_200, 2_000, 4, n_donors=4, n_private=1).to_anndata()
    >>> fd.tl.recurrent(adata, "donor")
    >>> fd.get.programmes(adata, key="recurrent")["n_samples"].tolist()
    [4, 4, 4, 4]
    """
    return add_recurrent(adata, locals())
