"""Short vectors that stay in registers, for numba kernels.

numba keeps an array accumulator in memory, and vectorises a loop of twenty elements poorly.
These intrinsics hand LLVM a vector of fixed length, which it maps onto whatever registers the
processor has. Offsets count elements of a flat array and are not checked.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_INDEX = ir.IntType(32)
_FUSED = ("contract",)
#: The four unit vectors of length four, end to end.
UNITS = np.eye(4).ravel()


def lanes(length: int) -> tuple[int, ...]:
    """Carry a vector length in an argument's type, so that each length is compiled apart."""
    return (0,) * length


class Vector(types.Type):
    """The numba type of `length` numbers of one dtype.

    LLVM keeps only a power of two in registers through a loop, so it is held in such parts.
    """

    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        self.part_length = length & -length  # The largest power of two that divides it.
        self.n_parts = length // self.part_length
        super().__init__(f"Vector({dtype}, {length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        part = ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.part_length)
        super().__init__(manager, vector, ir.ArrayType(part, vector.n_parts))


def _addresses(context: Any, builder: Any, kind: Any, arguments: Any, length: int) -> list[Any]:
    """Where each part of a vector is in an array."""
    array, offset = arguments[:2]
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    parts = context.get_value_type(Vector(kind.dtype, length))
    first = builder.bitcast(start, parts.element.as_pointer())
    return [builder.gep(first, [_INDEX(number)]) for number in range(parts.count)]


@intrinsic
def zeros(_: Any, like: Any, width: Any) -> Any:
    """A zero vector with the dtype of the array `like`, and the length of `lanes(...)`."""

    def generate(context: Any, _builder: Any, signature: Any, _arguments: Any) -> Any:
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return Vector(like.dtype, len(width))(like, width), generate


@intrinsic
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """`array[offset : offset + len(width)]`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        addresses = _addresses(context, builder, array, arguments, len(width))
        return cgutils.pack_array(builder, [builder.load(at, align=1) for at in addresses])

    return Vector(array.dtype, len(width))(array, types.intp, width), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """`total + factor * vector`."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        totals, parts = (
            cgutils.unpack_tuple(builder, arguments[n], vector.n_parts) for n in (0, 2)
        )
        empty = ir.Constant(parts[0].type, None)
        first = builder.insert_element(empty, arguments[1], _INDEX(0))
        everywhere = ir.Constant(ir.VectorType(_INDEX, vector.part_length), None)
        spread = builder.shuffle_vector(first, empty, everywhere)
        products = (builder.fmul(spread, part, flags=_FUSED) for part in parts)
        sums = [builder.fadd(*pair, flags=_FUSED) for pair in zip(totals, products, strict=True)]
        return cgutils.pack_array(builder, sums)

    return vector(vector, vector.dtype, vector), generate


@intrinsic
def accumulate(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """`array[offset : offset + len(vector)] += vector`, in the array's precision."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        addresses = _addresses(context, builder, array, arguments, vector.length)
        parts = cgutils.unpack_tuple(builder, arguments[2], vector.n_parts)
        for at, part in zip(addresses, parts, strict=True):
            old = builder.load(at, align=1)
            addend = part if vector.dtype == array.dtype else builder.fpext(part, old.type)
            builder.store(builder.fadd(old, addend, flags=_FUSED), at, align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """`array[offset : offset + len(vector)] = vector`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        addresses = _addresses(context, builder, array, arguments, vector.length)
        parts = cgutils.unpack_tuple(builder, arguments[2], vector.n_parts)
        for at, part in zip(addresses, parts, strict=True):
            builder.store(part, at, align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), generate


@intrinsic
def running_sums(_: Any, before: Any, vector: Any) -> Any:
    """`before[-1] + vector.cumsum()`, for integers in a length that is a power of two."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        earlier, sums = (builder.extract_value(argument, 0) for argument in arguments)
        length, zero = vector.length, ir.Constant(sums.type, None)

        def picked(source: Any, places: list[int]) -> Any:
            """The places from `length` on hold zero."""
            return builder.shuffle_vector(source, zero, ir.VectorType(_INDEX, length)(places))

        for step in (2**power for power in range(length.bit_length() - 1)):
            sums = builder.add(sums, picked(sums, [length] * step + list(range(length - step))))
        last = picked(earlier, [length - 1] * length)
        return cgutils.pack_array(builder, [builder.add(sums, last)])

    return vector(vector, vector), generate
