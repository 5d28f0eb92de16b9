"""From stored counts to preprocessed values, without making a block dense."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import uint64
from numpy.typing import NDArray

from facet_dask._core.types import Floats, Indices, Mask
from facet_dask._kernels.block import Block, index_dtype
from facet_dask._kernels.compile import kernel
from facet_dask._kernels.scales import Relog

#: An expression as the kernels take it: its curve, target sum and gain.
Settings = tuple[int, float, float]

_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))


class Curve(IntEnum):
    """What is applied to each value, after any total-count normalisation."""

    IDENTITY = 0
    LOG1P = 1
    EXPM1 = 2


@dataclass(frozen=True)
class Expression:
    """A value is `curve(count * target_sum / total)`, or `curve(count)` if `target_sum` is 0.

    `gain` multiplies the curve's argument. `relog` comes before all of that.
    """

    curve: Curve = Curve.IDENTITY
    target_sum: float = 0.0
    gain: float = 1.0
    relog: Relog | None = None

    @property
    def settings(self) -> Settings:
        return int(self.curve), float(self.target_sum), float(self.gain)

    def converted(self, block: Block) -> Block:
        """The block that the kernels start from."""
        return self.relog.apply(block) if self.relog else block


@dataclass(frozen=True, eq=False)
class Transform:
    """Chosen genes as `clip((expression - mean) / scale) - shift`.

    The shift is a gene's value at zero, so zeros stay implicit and centring later removes it.
    A gene whose mean is far above its deviation would lose its digits that way. It has few
    zeros, so it gets no shift and they are written out.
    """

    expression: Expression
    n_columns: int
    genes: Indices
    mean: Floats
    deviation: Floats
    scale: bool = False
    max_value: float = np.inf

    def restrict(self, positions: Indices) -> Transform:
        kept = {name: getattr(self, name)[positions] for name in ("genes", "mean", "deviation")}
        return replace(self, **kept)

    @property
    def dtype(self) -> type[np.floating[Any]]:
        """Single precision is enough once scaling or a logarithm has bounded the range."""
        return np.float32 if self.scale or self.expression.curve == Curve.LOG1P else np.float64

    @cached_property
    def key(self) -> str:
        """Tells the prepared blocks of one job apart."""
        return hashlib.sha256(self.genes.tobytes() + self.mean.tobytes()).hexdigest()

    @property
    def shift(self) -> Floats:
        return np.where(self._is_full, 0, self._at_zero)

    @property
    def _is_full(self) -> Mask:
        return np.abs(self.mean) > 2 * self.deviation

    @property
    def _factor(self) -> Floats:
        return 1 / self.deviation if self.scale else np.ones(len(self.genes))

    @property
    def _at_zero(self) -> Floats:
        return np.clip(-self.mean * self._factor, -self.max_value, self.max_value)

    @cached_property
    def _places(self) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
        """Whether each column is chosen, and its place among those that are."""
        is_chosen, place_of = (
            np.zeros(self.n_columns, np.uint8),
            np.zeros(self.n_columns, np.uint32),
        )
        is_chosen[self.genes], place_of[self.genes] = 1, np.arange(len(self.genes))
        return is_chosen, place_of

    @cached_property
    def _lines(self) -> tuple[Floats, Indices, Floats]:
        """Each gene's slope, intercept and bounds; and the full genes, and their zeros."""
        factor, shift, full = self._factor, self.shift, np.flatnonzero(self._is_full)
        line = factor, -self.mean * factor - shift, -self.max_value - shift, self.max_value - shift
        return np.column_stack(line).ravel(), full, self._at_zero[full]

    @cached_property
    def _only_expresses(self) -> bool:
        is_every_gene = np.array_equal(self.genes, np.arange(self.n_columns))
        return is_every_gene and not (self.scale or self.mean.any() or self.max_value < np.inf)

    def apply(self, counts: Block, rows: Indices) -> Block:
        """The prepared block of some rows, in rising order."""
        if not self._only_expresses:
            return self.finish(self.select(counts, rows))[0]
        block = self.expression.converted(counts).take(rows)
        values = np.empty(len(block.values), self.dtype)
        _express_rows(block.offsets, block.values, self.expression.settings, values)
        return block._replace(values=values)

    def select(self, counts: Block, rows: Indices) -> Selected:
        """The costlier half of `apply`, which transforms of the same genes and values can share."""
        counts, room = self.expression.converted(counts), len(counts.values) + 1
        out = Block(
            np.zeros(len(rows) + 1, np.int64),
            np.empty(room, index_dtype(len(self.genes))),
            np.empty(room, counts.values.dtype),
        )
        totals = np.empty(len(rows))
        _select(*counts, rows, *self._places, *out, totals)
        return Selected(_trimmed(out), totals)

    def finish(self, selected: Selected) -> tuple[Block, int]:
        """The prepared block, and how many of its rows hold none of the genes."""
        block, how = selected.block, self.expression
        room = len(block.values) + block.n_rows * len(self._lines[1]) + 1
        out = Block(
            np.zeros_like(block.offsets),
            np.empty(room, block.indices.dtype),
            np.empty(room, self.dtype),
        )
        n_empty = _finish(*block, selected.totals, how.settings, *self._lines, *out)
        return _trimmed(out), n_empty


class Selected(NamedTuple):
    """The stored values of some genes, and each cell's total over all genes."""

    block: Block
    totals: Floats


def _trimmed(block: Block) -> Block:
    size = block.offsets[-1]
    return Block(block.offsets, block.indices[:size], block.values[:size])


@numba.njit(inline="always")
def _log(x: float) -> float:
    """The logarithm of x ≥ 1 to double precision. Unlike `math.log`, a loop of it vectorises."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)  # From √½ to √2.
    ratio = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for power in range(19, 0, -2):  # log m = 2 artanh((m - 1) / (m + 1)).
        series = series * (ratio * ratio) + 2 / power
    return np.int32(exponent) * math.log(2) + ratio * series


@numba.njit(inline="always")
def _expm1(x: float) -> float:
    """exp(x) - 1 to 14 digits. Unlike `math.expm1`, a loop of it vectorises."""
    x = min(max(x, -700.0), 700.0)
    exponent = np.rint(x * (1 / math.log(2)))
    rest, series = x - exponent * math.log(2), 0.0  # At most half of log 2 in size.
    for power in range(13, 0, -1):
        series = (1 + series) * rest * (1 / power)
    scale = np.int64((np.int32(exponent) + 1023) << 52).view(np.float64)
    return scale * series + (scale - 1)


@numba.njit(fastmath={"reassoc"})
def total_of(counts: NDArray[Any]) -> float:
    total = 0.0
    for k in range(len(counts)):
        total += counts[k]
    return total


@kernel
def express(counts: NDArray[Any], total: float, how: Settings, out: Floats) -> None:
    """Some stored values of a cell with this total."""
    curve, target_sum, factor = how
    if target_sum != 0:
        factor *= target_sum / total if total > 0 else 0.0
    if curve == 1:
        for k in range(len(counts)):
            out[k] = _log(1 + counts[k] * factor)
    elif curve == 2:
        for k in range(len(counts)):
            out[k] = _expm1(counts[k] * factor)
    else:
        for k in range(len(counts)):
            out[k] = counts[k] * factor


@kernel
def _express_rows(
    offsets: NDArray[np.int64], values: NDArray[Any], how: Settings, out: NDArray[Any]
) -> None:
    for row in range(len(offsets) - 1):
        span = slice(offsets[row], offsets[row + 1])
        express(values[span], total_of(values[span]), how, out[span])


@kernel
def _select(
    offsets: NDArray[np.int64],
    indices: NDArray[Any],
    values: NDArray[Any],
    rows: Indices,
    is_chosen: NDArray[np.uint8],
    place_of: NDArray[np.uint32],
    out_offsets: NDArray[np.int64],
    out_genes: NDArray[Any],
    out_values: NDArray[Any],
    totals: Floats,
) -> None:
    """Which entries are kept is unpredictable, so it writes all and advances past some."""
    found, size = np.empty(len(is_chosen) + 1, np.uint32), uint64(0)
    for position, row in enumerate(rows):
        start, stop = uint64(offsets[row]), uint64(offsets[row + 1])
        n_found = uint64(0)
        for k in range(start, stop):
            found[n_found] = k
            n_found += is_chosen[indices[k]]
        for k in range(n_found):
            out_genes[size + k], out_values[size + k] = (
                place_of[indices[found[k]]],
                values[found[k]],
            )
        size += n_found
        out_offsets[position + 1], totals[position] = size, total_of(values[start:stop])


@kernel
def _finish(
    offsets: NDArray[np.int64],
    genes: NDArray[Any],
    values: NDArray[Any],
    totals: Floats,
    how: Settings,
    lines: Floats,
    full_genes: Indices,
    full_zeros: Floats,
    out_offsets: NDArray[np.int64],
    out_genes: NDArray[Any],
    out_values: NDArray[Any],
) -> int:
    n_genes = len(lines) // 4
    expressed, last_seen = np.empty(n_genes), np.full(n_genes, -1, np.int32)
    size, n_empty = uint64(0), 0
    for row in range(len(totals)):
        own, counts = (
            genes[offsets[row] : offsets[row + 1]],
            values[offsets[row] : offsets[row + 1]],
        )
        express(counts, totals[row], how, expressed)
        for k in range(uint64(len(own))):
            gene, value = own[k], expressed[k]
            line = uint64(4) * gene
            value = value * lines[line] + lines[line + uint64(1)]
            low, high = lines[line + uint64(2)], lines[line + uint64(3)]
            value = value if value > low else low
            out_values[size + k] = value if value < high else high
            out_genes[size + k], last_seen[gene] = gene, row
        size += uint64(len(own))
        for k in range(len(full_genes)):
            out_genes[size], out_values[size] = full_genes[k], full_zeros[k]
            size += uint64(last_seen[uint64(full_genes[k])] != row)
        n_empty += not counts.any()
        out_offsets[row + 1] = size
    return n_empty
