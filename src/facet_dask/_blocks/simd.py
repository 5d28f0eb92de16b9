"""Short vectors that stay in registers, for numba kernels.

numba keeps an array accumulator in memory, and vectorises a loop of twenty elements poorly.
These intrinsics hand LLVM a vector of fixed length, which it maps onto whatever registers the
processor has. Offsets count elements of a flat array and are not checked.

numba renews a cached kernel only when its own file changes, so change those with this one.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model


def lanes(length: int) -> tuple[int, ...]:
    """Carry a vector length in an argument's type, so that each length is compiled apart."""
    return (0,) * length


class Vector(types.Type):
    """The numba type of `length` numbers of one dtype."""

    def __init__(self, dtype: Any, length: int) -> None:
        self.dtype, self.length = dtype, length
        super().__init__(f"Vector({dtype}, {length})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.length))


def _address(context: Any, builder: Any, kind: Any, arguments: Any, length: int) -> Any:
    array, offset = arguments[:2]
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
    vector = context.get_value_type(Vector(kind.dtype, length))
    return builder.bitcast(start, vector.as_pointer())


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
        return builder.load(_address(context, builder, array, arguments, len(width)), align=1)

    return Vector(array.dtype, len(width))(array, types.intp, width), generate


@intrinsic
def add_scaled(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    """`total + factor * vector`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(context.get_value_type(vector), None)
        first = builder.insert_element(empty, arguments[1], ir.IntType(32)(0))
        everywhere = ir.Constant(ir.VectorType(ir.IntType(32), vector.length), None)
        spread = builder.shuffle_vector(first, empty, everywhere)
        product = builder.fmul(spread, arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return vector(vector, vector.dtype, vector), generate


@intrinsic
def accumulate(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """`array[offset : offset + len(vector)] += vector`, in the array's precision."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, array, arguments, vector.length)
        old, addend = builder.load(address, align=1), arguments[2]
        if vector.dtype != array.dtype:
            addend = builder.fpext(addend, old.type)
        builder.store(builder.fadd(old, addend, flags=["contract"]), address, align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), generate
