"""`python -m facet_dask`."""

from facet_dask.cli import main

if __name__ == "__main__":
    main(prog_name="facet-dask")
