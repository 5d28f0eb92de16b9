"""Reading counts, and writing results and stores."""

from facet_dask.io._convert import convert
from facet_dask.io._export import export
from facet_dask.io._joint import read_joint
from facet_dask.io._programmes import read_programmes
from facet_dask.io._read import read
from facet_dask.io._write import write

__all__ = ["convert", "export", "read", "read_joint", "read_programmes", "write"]
