# Writes the files beside it. Run it in this folder twice: with SeuratObject 5, and with
# SeuratObject 4 and SingleCellExperiment. test_r_files.py holds the same counts as a formula.
suppressMessages({library(SeuratObject); library(Matrix)})

dense <- outer(1:6, 1:8, function(gene, cell) (gene * cell + cell %/% 3) %% 5)
dimnames(dense) <- list(c("ACTB", "B2M", "CD3D", "LYZ", "MS4A1", "NKG7"), paste0("c", 1:8))
counts <- as(dense, "CsparseMatrix")
proteins <- counts[1:2, ] + 10
rownames(proteins) <- c("CD4", "CD8")
proteins <- as(proteins, "CsparseMatrix")
cells <- data.frame(
  donor = factor(rep(c("b", "a"), 4), levels = c("b", "a")),
  note = c("na\u00efve", iconv("caf\u00e9", "UTF-8", "latin1"), NA, rep("x", 5)),
  age = c(NA, 2:8),
  passed = c(NA, rep(TRUE, 7)),
  score = c(NA, 2:8 / 2),
  day = as.Date("2024-02-28") + 0:7,
  row.names = colnames(counts)
)
embedding <- matrix(1:16 / 2, 8, dimnames = list(colnames(counts), c("UMAP_1", "UMAP_2")))
save_as <- function(object, name, ...) saveRDS(object, paste0(name, ".rds"), ...)

seurat <- function() {
  object <- CreateSeuratObject(counts, meta.data = cells)
  object[["ADT"]] <- CreateAssayObject(proteins)
  object[["umap"]] <- CreateDimReducObject(embedding, assay = "RNA", key = "UMAP_")
  Idents(object) <- rep(c("T", "B"), each = 4)
  DefaultAssay(object) <- "ADT"
  # What analyses leave behind, and rdata's own parser stops at.
  object@misc <- list(model = as.raw(1:9), f = identity, g = compiler::cmpfun(function(x) x + 1))
  object
}

if (packageVersion("SeuratObject") >= "5") {
  object <- seurat()
  LayerData(object, "data", assay = "RNA") <- log1p(counts)
  save_as(object, "seurat5")
  object[["RNA"]] <- split(object[["RNA"]], f = object$donor)
  save_as(object, "seurat5_split", compress = "xz")
  # The first sample lacks a gene, and the second lists its genes backwards.
  first <- CreateSeuratObject(counts[-2, 1:3])
  merged <- merge(first, CreateSeuratObject(counts[6:1, 4:8]))
  save_as(merged, "seurat5_merged")
  types <- list(`Gene Expression` = counts, `Antibody Capture` = proteins)
  save_as(CreateSeuratObject(types), "seurat5_feature_types")
  save_as(counts, "dgCMatrix", compress = "bzip2")
  save_as(as(counts, "TsparseMatrix"), "dgTMatrix")
  save_as(t(dense), "cells_by_genes", ascii = TRUE)
  save_as(as.data.frame(dense), "data_frame", compress = FALSE)
  save_as(list(a = counts, b = counts), "two_matrices")
  donors <- cells$donor
  save(counts, donors, file = "workspace.RData")
} else {
  suppressMessages(library(SingleCellExperiment))
  object <- SetAssayData(seurat(), "data", log1p(counts), assay = "RNA")
  save_as(object, "seurat4")
  save_as(CreateSeuratObject(CreateAssayObject(data = log1p(counts))), "seurat4_without_counts")
  experiment <- SingleCellExperiment(
    list(logcounts = log1p(dense), counts = counts),
    colData = cells,
    rowData = DataFrame(ID = paste0("ENSG", 1:6)),
    reducedDims = list(UMAP = embedding),
    altExps = list(ADT = SummarizedExperiment(list(counts = proteins)))
  )
  save_as(experiment, "sce")
  rowRanges(experiment) <- setNames(GRanges("chr1", IRanges(1:6, width = 9)), rownames(counts))
  experiment$Barcode <- colnames(experiment)
  experiment$lane <- Rle(c("x", "y"), c(3, 5))
  experiment$nested <- DataFrame(a = 1:8)
  colnames(experiment) <- NULL
  save_as(experiment, "sce_with_ranges")
  save_as(SingleCellExperiment(list(counts = DelayedArray::DelayedArray(dense))), "sce_delayed")
}
