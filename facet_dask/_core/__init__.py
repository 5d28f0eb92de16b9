"""The mathematics, in NumPy. Nothing here knows of Dask, files or AnnData."""
