"""Translation between AnnData and the pipeline: inputs in, results out."""
