"""Orthonormal wavelet transforms of rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pywt

from facet_dask._core.types import Floats
from facet_dask._options.option import check_count
from facet_dask.errors import FacetError


@dataclass(frozen=True)
class WaveletBasis:
    """Periodised wavelets. Coefficients run from the coarsest scale to the finest."""

    name: str
    level: int

    @classmethod
    def for_length(cls, name: str, length: int, level: int | None) -> WaveletBasis:
        """By default, the deepest level at which the transform stays orthonormal."""
        # PyWavelets calls "dmey" orthogonal, but its filters only approximate that.
        if (
            name not in pywt.wavelist(kind="discrete")
            or not pywt.Wavelet(name).orthogonal
            or name == "dmey"
        ):
            raise FacetError(
                f"`basis` must be an orthogonal wavelet such as 'sym8' or 'haar', not {name!r}."
            )
        halvings = (length & -length).bit_length() - 1
        deepest = min(halvings, pywt.dwt_max_level(length, name))
        if level is not None:
            check_count("level", level)
        if not 1 <= (level or deepest) <= deepest:
            raise FacetError(
                f"`basis` {name!r} allows {deepest} levels on {length} columns. Lower `level`, or "
                "pad the rows to a multiple of a power of two that is longer than the filter."
            )
        return cls(name, level or deepest)

    def forward(self, rows: Floats) -> Floats:
        return np.hstack(pywt.wavedec(rows, self.name, "periodization", self.level))

    def inverse(self, coefficients: Floats) -> Floats:
        edges = coefficients.shape[1] >> np.arange(self.level, 0, -1)
        return pywt.waverec(np.hsplit(coefficients, edges), self.name, "periodization")
