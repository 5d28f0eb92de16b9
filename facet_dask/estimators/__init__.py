"""scikit-learn estimators, for any matrix. They centre it and do nothing else to it."""

from facet_dask.estimators._aspca import ASPCA
from facet_dask.estimators._facet import Facet

__all__ = ["ASPCA", "Facet"]
