"""Compiled loops over one block of cells. All numba code is here."""
