"""Runs passes over the blocks, on threads or on Dask workers, within a memory limit."""
