"""From a source to scores: statistics, covariance, solution and model. It knows no AnnData."""
