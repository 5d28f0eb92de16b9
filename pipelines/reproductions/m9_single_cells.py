"""M9: agreement with cell labels, against PCA, over a sweep of the sparsity."""

import numpy as np
import pandas as pd
from common import Finding, data_file, panels, quietly, save
from sklearn.metrics import adjusted_mutual_info_score, silhouette_score

import facet_dask as fd

PREPROCESSING = {"selection": "dispersion", "n_top_genes": 2000, "max_value": 10}
GAMMAS = (0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.16)
# The file, the number of components, and the paper's AMI for FACET and for PCA.
DATA_SETS = {
    "PBMC 3k": ("pbmc3k", 8, None, 0.606),
    "Zheng sorted": ("zheng_sorted_pbmc_3774", 8, 0.401, 0.378),
    "Tabula Muris kidney": ("tabula_muris_facs_kidney_215", 10, 0.617, 0.556),
}


def sweep(adata, count, gammas=GAMMAS):
    """A row for PCA and one for each γ, judged by `obs["cell_type"]`."""
    known, rows = adata.obs["cell_type"].notna().to_numpy(), {}
    labels = adata.obs["cell_type"][known].astype(str)
    for gamma in ("PCA", *gammas):
        with quietly():
            if gamma == "PCA":
                fd.tl.aspca(adata, count, denoise=False, key_added="fit", **PREPROCESSING)
            else:
                fd.tl.facet(adata, count, gamma=gamma, key_added="fit", **PREPROCESSING)
        scores, genes = adata.obsm["fit"][known], fd.get.genes(adata, key="fit")
        rows[gamma] = {
            "genes": len(genes) / count,
            "ami": adjusted_mutual_info_score(labels, np.abs(scores).argmax(axis=1)),
            "silhouette": silhouette_score(scores[:, :2], labels, sample_size=5000, random_state=0),
            "first_genes": ", ".join(genes.query("component == 1")["symbol"][:5]),
        }
    return pd.DataFrame(rows).T.infer_objects()


def compare(name, table, facet_ami, pca_ami):
    pca, facet = table.iloc[0], table.iloc[1:]
    best = facet["ami"].max()
    paper = f"{facet_ami or 'near PCA'} against {pca_ami}"
    agrees = best > pca["ami"] if facet_ami else best > pca["ami"] - 0.025
    yield Finding(
        "M9",
        f"{name}: best AMI against PCA's",
        paper,
        f"{best:.3f} against {pca['ami']:.3f}",
        agrees,
    )
    sparsest = facet[facet["ami"] >= best - 0.025].iloc[-1]
    outline = facet["silhouette"].max()
    is_pbmc = name == "PBMC 3k"
    yield Finding(
        "M9",
        f"{name}: best silhouette against PCA's",
        "0.291 against 0.208" if is_pbmc else "not given",
        f"{outline:.3f} against {pca['silhouette']:.3f}",
        outline > pca["silhouette"] if is_pbmc else None,
    )
    yield Finding(
        "M9",
        f"{name}: genes per component near the best AMI",
        "551 against 2,000" if is_pbmc else "not given",
        f"{sparsest['genes']:,.0f} against {pca['genes']:,.0f}; second component "
        f"{sparsest['first_genes']} (PCA: {pca['first_genes']})",
        sparsest["genes"] <= 551 if is_pbmc else None,
    )


def run():
    axes = panels(*DATA_SETS)
    for ax, (name, (file, count, *paper)) in zip(axes, DATA_SETS.items(), strict=True):
        table = sweep(fd.read(data_file(f"{file}.h5ad")), count)
        ax.semilogx(table["genes"].iloc[1:], table["ami"].iloc[1:], "o-", label="A-SQ")
        ax.axhline(table["ami"].iloc[0], color="grey", linestyle=":", label="PCA")
        ax.set_xticks([50, 200, 1000], ["50", "200", "1,000"])
        ax.minorticks_off()
        ax.set(xlabel="Genes per component", ylabel="AMI with the labels")
        yield from compare(name, table, *paper)
    save(axes, "m9")
