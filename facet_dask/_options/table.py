"""The table of options. The command line, manifests, stored parameters and docstrings read it."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from facet_dask._options.option import OptionGroup, option

Format = Literal["h5ad", "zarr", "10x_h5", "loom", "h5mu", "h5seurat", "mtx", "csv", "tsv", "rds"]
Model = Literal["nonneg", "ht", "sq", "sum"]
Solver = Literal["lbfgs", "safeguarded", "polar"]
Route = Literal["auto", "gram", "working_set", "stream"]
Normalize = Literal["auto", True, False]
Selection = Literal["variance", "dispersion"]

DEFAULT_COMPONENTS = 20
DEFAULT_GENES_PER_COMP = 100
DEFAULT_TOP_GENES = 1_000
MAX_DENSE_GENES = 5_000


@dataclass(frozen=True, kw_only=True)
class ReadOptions(OptionGroup):
    """How a file is read."""

    format: str | None = option(
        None,
        "choice",
        "The input's format, if neither its name nor its content shows it.",
        words=get_args(Format),
        flag="input-format",
    )
    modality: str | None = option(
        None,
        "text",
        "The modality, assay or table to take from a file with several; by default RNA.",
    )
    genome: str | None = option(
        None, "text", "The genome to take from a file with several, or all."
    )
    genes_in: str | None = option(
        None, "choice", "Where a text table has its genes.", words=("rows", "columns")
    )


@dataclass(frozen=True, kw_only=True)
class DataOptions(OptionGroup):
    """Which cells, genes and values are fitted, and how they are prepared."""

    layer: str | None = option(None, "text", "Read this layer, and not `X`.")
    use_raw: bool = option(False, "flag", "Read `raw.X`, and not `X`.")
    mask_obs: Any = option(
        None,
        "text",
        "The cells to fit, as a boolean column of `obs`. In Python it can also be an array. The "
        "other cells are scored too.",
    )
    min_counts: float | None = option(
        None,
        "positive",
        "Leave out cells with fewer counts, such as the empty droplets of an unfiltered matrix. "
        "They keep their rows, with scores of zero.",
    )
    mask_var: Any = option(
        None,
        "text",
        "The genes to choose from, as a boolean column of `var`. In Python it can also be an "
        'array. `"highly_variable"` takes all of those genes. Cell totals always count all genes.',
    )
    exclude_genes: Any = option(
        None, "names", "Genes to leave out, or the families `mito`, `ribo` and `hemoglobin`."
    )
    include_genes: Any = option(None, "names", "Genes that are always among those selected.")
    normalize: Normalize = option(
        "auto",
        "flag",
        'Whether to scale each cell to `target_sum` and take log1p. `"auto"` does so for whole '
        "counts, leaves logged or scaled values alone, and refuses anything else. True also takes "
        "counts with fractions.",
        words=("auto",),
    )
    target_sum: float = option(1e4, "positive", "Each cell's total after normalising.")
    n_top_genes: int | Literal["auto", "all"] = option(
        "auto",
        "count",
        f'How many genes to select: by default {DEFAULT_TOP_GENES:,}. None or `"all"` takes every '
        "gene. Scaled values cannot be ranked, so for them the default is the genes of "
        "`var['highly_variable']`, or all.",
        words=("auto", "all"),
        none_means="all",
    )
    selection: Selection = option(
        "variance",
        "choice",
        "Rank genes by their variance above the trend with the mean, or by scanpy's dispersion.",
        words=get_args(Selection),
    )
    scale: bool = option(True, "flag", "Give each gene unit variance.")
    max_value: float = option(
        30,
        "positive",
        "Clip scaled values to this, on both sides. None does not clip. scanpy's usual 10 hides "
        "the markers of cell types below 1%.",
        none_means=math.inf,
    )
    batch_key: str | None = option(
        None,
        "text",
        "An `obs` column of batches. Programmes are found within them, and their offsets leave the "
        "embedding. The activity keeps all differences between batches.",
    )
    covariates: Any = option(
        None,
        "names",
        "`obs` columns, of numbers or labels, to regress out of everything. For a column of a few "
        'whole numbers, say which it is, as in `"dose:numbers"` or `"cluster:labels"`.',
    )


@dataclass(frozen=True, kw_only=True)
class MethodOptions(OptionGroup):
    """The model, and how it is solved."""

    n_comps: Any = option(
        None,
        "count",
        "The number of programmes: by default, as many as stand above noise. If you give a number, "
        "those that do not are flagged.",
        short="-n",
    )
    genes_per_comp: Any = option(
        None,
        "counts",
        "The genes in a programme: one number, or one each; by default, the data choose.",
        words=("auto",),
        short="-k",
    )
    model: Any = option(
        None,
        "choice",
        'The kind of sparsity: by default `"nonneg"`, or `"sq"` with `gamma`. `"nonneg"` keeps a '
        'programme\'s largest positive loadings, and `"ht"` its largest of either sign. `"sq"` and '
        '`"sum"` shrink all loadings by `gamma`.',
        words=get_args(Model),
    )
    gamma: Any = option(
        None,
        "numbers",
        'The threshold of the models `"sq"` and `"sum"`: one number, or one each. On scaled data '
        "it is a correlation.",
    )
    weights: Any = option(None, "numbers", "One positive weight for each programme.")
    refit: bool = option(False, "flag", "Optimise the loadings again on the genes found, unshrunk.")
    solver: Solver = option(
        "lbfgs", "choice", "L-BFGS, or one of the paper's two solvers.", words=get_args(Solver)
    )
    route: Route = option(
        "auto",
        "choice",
        'How the solver reaches the covariance of the genes. `"auto"` is `"gram"` up to '
        f'{MAX_DENSE_GENES:,} genes, and `"working_set"` above.',
        words=get_args(Route),
    )
    screening: bool = option(True, "flag", "Leave provably inactive genes out of streamed passes.")
    n_init: int = option(1, "count", "The number of starts. The best objective wins.")
    tol: float = option(1e-6, "positive", "The relative residual at which the solver stops.")
    max_iter: int = option(2_000, "count", "The most iterations that the solver takes.")
    rng: Any = option(0, "seed", "The seed of all random choices.")


@dataclass(frozen=True, kw_only=True)
class Resources(OptionGroup):
    """What a job may use. These never change what it finds."""

    client: Any = option(
        None, "text", "A `distributed` client. The default is the active one, else local threads."
    )
    memory_limit: str | float | None = option(
        None,
        "text",
        "A size such as 4GB, for each process; by default, most of what is free. A control "
        "group's limit, as SLURM sets it, always holds.",
    )
    checkpoint: Any = option(
        None, "text", "A folder that keeps finished passes over a file, so that the call resumes."
    )


OPTIONS = ReadOptions.table() | DataOptions.table() | MethodOptions.table() | Resources.table()
