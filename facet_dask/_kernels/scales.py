"""What each cell shows of the scale of its values, and the way from one log scale to another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from facet_dask._core.types import Floats, Indices
from facet_dask._kernels.block import Block
from facet_dask._kernels.compile import kernel

#: The bases that are tried. The first stands for values that are not logged.
BASES = (0.0, math.e, 2.0, 10.0)
LINEAR = BASES[0]
LARGEST_LOGARITHM = 20
#: Totals are filed in bins of equal ratio. The outer two also hold all that lies beyond.
N_BINS, BIN_WIDTH, SMALLEST_TOTAL = 3_600, 0.005, 0.3
POWERS_OF_TEN = tuple(10.0**power for power in range(2, 7))

_GAINS = (0.0, *map(math.log, BASES[1:]))
_VALUES_SEARCHED, _TINY = 512, 0.3


class Row(IntEnum):
    """The rows of a tally. `CELLS` and `TOTALS` start a row for each base."""

    SIGNS = 0  # The number of cells with each `Sign`.
    SIZES = 1  # Fitted cells by their total or, if they hold fractions, by their number of genes.
    CELLS = 2  # Cells of small fractions, by their total once the logarithm is undone.
    TOTALS = 6  # The sum of those totals.


class Sign(IntEnum):
    """What a cell may show. `BASE` and `POWER` start a place for each base and power of ten."""

    HIGH_COUNTS = 0  # Whole numbers, too large for logarithms.
    LOW_COUNTS = 1  # Low whole numbers, many of them ones.
    ONE_TWO_THREE = 2  # Low counts with each of these.
    WHOLE = 3  # Other low whole numbers. They may be rounded logarithms.
    LARGE_FRACTIONS = 4
    SMALL_FRACTIONS = 5
    SPARSE = 6  # Small fractions, and mostly zeros.
    TINY = 7  # So small that a logarithm would hardly change them.
    CENTRED = 8
    SHIFTED = 9  # Mostly positive: batch-corrected logarithms, or an unusual scaled cell.
    UNNORMALISED = 10  # Logarithms of the counts themselves.
    DECIMAL = 11  # Counts over ten or a thousand, say, or else small logarithms that were rounded.
    BASE = 12  # Small fractions whose least are counts of 1, 2 and 3 under this base.
    POWER = 16  # Logarithms of counts that were normalised to this power of ten.


TALLY_SHAPE = (Row.TOTALS + len(BASES), N_BINS)


class Scale(NamedTuple):
    """Values that are log(1 + x) to `base`, where a cell's x sum to `total`, or 0 if unknown."""

    base: float
    total: float


@dataclass(frozen=True)
class Relog:
    """Brings each cell to one scale, from whichever of `scales` its own total is nearest to.

    Without `scales`, the values are counts.
    """

    scales: tuple[Scale, ...]
    to: Scale

    def apply(self, block: Block) -> Block:
        lengths, values = np.diff(block.offsets), block.values.astype(np.float64)
        if self.scales:
            bases, totals = np.array(self.scales).T
            gains, nearest = np.log(bases), np.zeros(block.n_rows, np.intp)
            if len(self.scales) > 1:
                shown = {gain: _floored_totals(block, gain) for gain in set(gains)}
                ratios = np.array([shown[gain] for gain in gains]) / totals[:, None]
                nearest = np.abs(np.log(ratios)).argmin(axis=0)
            values, totals = np.expm1(values * gains[nearest].repeat(lengths)), totals[nearest]
        else:
            totals = _floored_totals(block, 0.0)
        if self.to.total and totals.all():
            values *= (self.to.total / totals).repeat(lengths)
        return block._replace(values=np.log1p(values) / math.log(self.to.base))


def cell_totals(block: Block, gain: float = 0.0) -> Floats:
    """Each cell's sum of expm1(gain × value), or of the values themselves if `gain` is 0."""
    totals = np.empty(block.n_rows)
    _totals(block.offsets, block.values, gain, totals)
    return totals


def _floored_totals(block: Block, gain: float) -> Floats:
    return np.maximum(cell_totals(block, gain), 1e-30)


def tally_cells(block: Block, fitted: Indices, n_columns: int, tally: Floats) -> None:
    """Add every cell of a block to a tally. No cell's entry depends on the cells beside it."""
    sizes = np.empty(block.n_rows)
    if block.values.dtype.kind == "f":
        _tally_numbers(block.offsets, block.values, n_columns, sizes, tally)
    else:
        _tally_counts(block.offsets, block.values, sizes, tally[Row.SIGNS])
    _file_sizes(sizes[fitted], tally[Row.SIZES])


@kernel
def _totals(offsets: NDArray[np.int64], values: NDArray[Any], gain: float, out: Floats) -> None:
    for row in range(len(out)):
        out[row] = _total(values[offsets[row] : offsets[row + 1]], gain)


@numba.njit(fastmath={"reassoc", "contract"})
def _total(values: NDArray[Any], gain: float) -> float:
    """Good to about six digits. Unlike `math.expm1`, a series that is then doubled vectorises."""
    total = 0.0
    if gain == 0:
        for k in range(len(values)):
            total += values[k]
        return total
    for k in range(len(values)):
        x = values[k] * (gain / 64)
        x *= 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
        for _ in range(6):
            x *= x + 2
        total += x
    return total


@numba.njit
def _bin(total: float) -> int:
    return min(int(math.log(max(total / SMALLEST_TOTAL, 1.0)) / BIN_WIDTH), N_BINS - 1)


@kernel
def _file_sizes(sizes: Floats, bins: Floats) -> None:
    for size in sizes:
        bins[_bin(size)] += 1


@kernel
def _tally_counts(
    offsets: NDArray[np.int64], values: NDArray[Any], sizes: Floats, signs: Floats
) -> None:
    for row in range(len(sizes)):
        cell, total, is_high = values[offsets[row] : offsets[row + 1]], 0, False
        for k in range(len(cell)):
            total += cell[k]
            is_high |= cell[k] > LARGEST_LOGARITHM
        sizes[row] = total
        _sign_whole(cell, is_high, signs)


@numba.njit
def _sign_whole(cell: NDArray[Any], is_high: bool, signs: Floats) -> None:
    if is_high:
        signs[Sign.HIGH_COUNTS.value] += 1
        return
    detected, ones, has_two, has_three = 0, 0, False, False
    for k in range(len(cell)):
        detected += cell[k] != 0
        ones += cell[k] == 1
        has_two |= cell[k] == 2
        has_three |= cell[k] == 3
    if 4 * ones > detected:
        signs[Sign.LOW_COUNTS.value] += 1
        signs[Sign.ONE_TWO_THREE.value] += has_two and has_three
    elif detected:
        signs[Sign.WHOLE.value] += 1


@kernel
def _tally_numbers(
    offsets: NDArray[np.int64], values: NDArray[Any], n_columns: int, sizes: Floats, tally: Floats
) -> None:
    signs = tally[Row.SIGNS.value]
    for row in range(len(sizes)):
        cell = values[offsets[row] : offsets[row + 1]]
        detected, is_negative, is_high, is_tiny, is_whole = 0, False, False, True, True
        for k in range(len(cell)):
            detected += cell[k] != 0
            is_negative |= cell[k] < 0
            is_high |= cell[k] > LARGEST_LOGARITHM
            is_tiny &= cell[k] <= _TINY
            is_whole &= cell[k] == np.rint(cell[k])
        sizes[row] = detected
        if is_negative:
            is_centred = 2 * _total(cell, 0.0) < _total(np.abs(cell), 0.0)
            signs[Sign.CENTRED.value if is_centred else Sign.SHIFTED.value] += 1
        elif is_whole:
            if (cell == 1).any():  # Without, it may be a normalised cell that came out whole.
                sizes[row] = _total(cell, 0.0)
            _sign_whole(cell, is_high, signs)
        elif is_high:
            signs[Sign.LARGE_FRACTIONS.value] += 1
        else:
            signs[Sign.SMALL_FRACTIONS.value] += 1
            signs[Sign.SPARSE.value] += 2 * detected < n_columns
            signs[Sign.TINY.value] += is_tiny
            _tally_fractions(cell, tally)


@numba.njit
def _tally_fractions(cell: NDArray[Any], tally: Floats) -> None:
    """A cell's total is filed under the base that it shows, or else under every base."""
    signs, (shown, one) = tally[Row.SIGNS.value], _base_and_single_count(cell)
    # Rounding can line up small values by chance, and makes them all multiples of its unit.
    if shown >= 0 and one < 1 and _is_rounded(cell[:_VALUES_SEARCHED]):
        signs[Sign.DECIMAL.value] += shown == 0
        shown = -1
    if shown >= 0:
        signs[Sign.BASE.value + shown] += 1
    if shown > 0:
        signs[Sign.UNNORMALISED.value] += abs(one - 1) < 1e-5
        for number, power in enumerate(POWERS_OF_TEN):
            # The cell's original total is whole, even if genes have been dropped since. Under a
            # multiple of the true power it would be a multiple too, so those do not count.
            counts = round(power / one)
            is_whole = abs(power / one - counts) < 2e-6 * counts < 0.1
            signs[Sign.POWER.value + number] += is_whole and counts % 2 != 0 and counts % 5 != 0
    for number, gain in enumerate(_GAINS):
        if shown < 0 or shown == number:
            total = _total(cell, gain)
            tally[Row.CELLS.value + number, _bin(total)] += 1
            tally[Row.TOTALS.value + number, _bin(total)] += total


@numba.njit
def _base_and_single_count(cell: NDArray[Any]) -> tuple[int, float]:
    """The one base under which the least values are as 1, 2 and 3, or -1; and that least value."""
    searched = cell[:_VALUES_SEARCHED]
    first = _least_above(searched, 0.0)
    second = _least_above(searched, first)
    third = _least_above(searched, second)
    shown, single = -1, 0.0
    for number, gain in enumerate(_GAINS):
        one = _unlog(first, gain)
        misfit = abs(_unlog(second, gain) / 2 - one) + abs(_unlog(third, gain) / 3 - one)
        if misfit < 1e-3 * one:
            if shown >= 0:
                return -1, 0.0
            shown, single = number, one
    return shown, single


@numba.njit
def _is_rounded(values: NDArray[Any]) -> bool:
    """Whether none has more than three decimals."""
    largest_rest = 0.0
    for value in values:
        largest_rest = max(largest_rest, abs(1_000.0 * value - round(1_000.0 * value)))
    return largest_rest < 0.01


@numba.njit
def _least_above(values: NDArray[Any], floor: float) -> float:
    """Numbers that are not negative sort as their bits do, and a minimum of those vectorises."""
    none = np.float64(np.inf).view(np.int64)
    least = none
    for k in range(len(values)):
        value = np.float64(values[k])
        least = min(least, np.float64(value).view(np.int64) if value > floor else none)
    return np.int64(least).view(np.float64)


@numba.njit
def _unlog(value: float, gain: float) -> float:
    return math.expm1(value * gain) if gain else value
