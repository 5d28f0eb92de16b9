"""Sparse gene programmes from single-cell counts of any size."""

import lazy_loader

# Names are imported on first use, so that the command line starts at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
