"""Reading and writing vectors by address, in any dtype and with any step."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from torch_pccc._kernels.cpu.compiler import LANES, by_type, inlined, intrinsic
from torch_pccc._kernels.cpu.vectors import (
    Vector,
    VectorType,
    all_of,
    converted,
    lane,
    lanes,
    reinterpreted,
    repeated,
    where,
)

type Array = NDArray[Any]
Pointer = Any  # to numbers of one dtype; it takes an index, and checks no bounds

# `INT64_LABELS` are read exactly up to 2⁵¹. A larger one comes out large, infinite or NaN, and so is refused.
FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT64, INT32, UINT8, INT64_LABELS = range(8)
KINDS = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int64: INT64,
    torch.int32: INT32,
    torch.uint8: UINT8,
    torch.bool: UINT8,
}
LABEL_KINDS = KINDS | {torch.int64: INT64_LABELS}


@inlined
def is_integer(kind: int) -> bool:
    """Whether one of the kinds holds only whole numbers."""
    return kind >= INT64


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return an address, or another pointer, as a pointer to a NumPy scalar type or dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(address, dtype), emit


@inlined
def pointer_to(array: Array) -> Pointer:
    """Return a pointer to the start of a contiguous array, which the caller must keep alive."""
    return pointer(array.ctypes.data, array.dtype)


@intrinsic
def pointer_like(_: Any, address: Any, like: Any) -> Any:
    """Return an address as a pointer of the same type as another."""
    return like(address, like), lambda context, builder, signature, args: builder.inttoptr(args[0], args[1].type)


@intrinsic
def advanced(_: Any, start: Any, offset: Any) -> Any:
    """Return a pointer some elements further on."""
    return start(start, types.intp), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Let memory start to fetch the line of an address. It need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, *[flag] * 3])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        builder.call(hint, [builder.inttoptr(args[0], byte), flag(0), flag(3), flag(1)])

    return types.void(address), emit


def _vector_at(builder: Any, start: Any, offset: Any, vector: Any) -> Any:
    return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())


@intrinsic
def load(_: Any, start: Any, offset: Any) -> Any:
    """Return a whole vector of neighbours."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_vector_at(builder, args[0], args[1], vector), align=1)

    return VectorType(start.dtype)(start, types.intp), emit


@intrinsic
def store(_: Any, start: Any, offset: Any, vector: Any) -> Any:
    """Write a whole vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_at(builder, args[0], args[1], args[2].type), align=1)

    return types.void(start, types.intp, VectorType(start.dtype)), emit


@intrinsic
def _load_masked(_: Any, start: Any, offset: Any, mask: Any) -> Any:
    """The other lanes are 0, and their memory is not touched."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        arguments = [_vector_at(builder, args[0], args[1], vector), ir.IntType(32)(1), args[2], vector(None)]
        name = f"llvm.masked.load.v{LANES}{vector.element.intrinsic_name}.p0"
        kind = ir.FunctionType(vector, [argument.type for argument in arguments])
        return builder.call(builder.module.declare_intrinsic(name, (), kind), arguments)

    return VectorType(start.dtype)(start, types.intp, mask), emit


@intrinsic
def gather(_: Any, start: Any, offsets: Any) -> Any:
    """Return the elements at a vector of offsets."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(ir.Undefined)
        for index in map(ir.IntType(32), range(LANES)):
            element = builder.load(builder.gep(args[0], [builder.extract_element(args[1], index)]))
            vector = builder.insert_element(vector, element, index)
        return vector

    return VectorType(start.dtype)(start, offsets), emit


@intrinsic
def _load_spaced(_: Any, start: Any, step: Any, last: Any) -> Any:
    """Lanes past the `last` repeat it. Separate loads are quicker than the gather instruction of many processors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)(ir.Undefined)
        for index in map(ir.IntType(64), range(LANES)):
            offset = builder.mul(builder.select(builder.icmp_signed("<", index, args[2]), index, args[2]), args[1])
            vector = builder.insert_element(vector, builder.load(builder.gep(args[0], [offset])), index)
        return vector

    return VectorType(start.dtype)(start, types.intp, types.intp), emit


@intrinsic
def _load_repeated(_: Any, start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return repeated(builder, builder.load(args[0]))

    return VectorType(start.dtype)(start), emit


@inlined
def load_some(start: Pointer, offset: int, step: int, count: int) -> Vector:
    """Return elements that are `step` apart. If `count` is less than a vector, the other lanes are 0."""
    if step == 1:
        return load(start, offset) if count >= LANES else _load_masked(start, offset, lanes() < count)
    start = advanced(start, offset)
    if count >= LANES:
        return _load_repeated(start) if step == 0 else _load_spaced(start, step, LANES - 1)
    return where(lanes() < count, _load_repeated(start) if step == 0 else _load_spaced(start, step, count - 1), 0)


@inlined
def _load_narrow(kind: int, address: int, offset: int, step: int, count: int) -> Vector:
    if kind == FLOAT32:
        return load_some(pointer(address, np.float32), offset, step, count)
    bits = converted(load_some(pointer(address, np.uint16), offset, step, count), np.int32)
    if kind == BFLOAT16:
        return reinterpreted(bits << 16, np.float32)
    size = bits & 0x7FFF
    normal = reinterpreted((size << 13) + 0x38000000, np.float32)
    not_finite = reinterpreted((size << 13) + 0x70000000, np.float32)
    value = where(size < 0x400, converted(size, np.float32) * 2.0**-24, where(size < 0x7C00, normal, not_finite))
    return reinterpreted(reinterpreted(value, np.int32) | (bits >> 15 << 31), np.float32)


@inlined
def _of_int64(integers: Vector, are_labels: bool) -> Vector:
    """Only AVX-512 converts a vector of these. A small one can instead be added into the mantissa of 1.5 · 2⁵²."""
    if LANES < 16 and (are_labels or all_of((integers + 2**51) & -(2**52) == 0)):
        return reinterpreted(integers + 0x4338000000000000, np.float64) - 1.5 * 2.0**52
    return converted(integers, np.float64)


@inlined
def load_as_float64(kind: int, address: int, offset: int, step: int, count: int) -> Vector:
    """Do as `load_some` on any of the `KINDS`. That is a run-time value, so one compilation serves every dtype."""
    if kind == INT64 or kind == INT64_LABELS:  # noqa: SIM109
        return _of_int64(load_some(pointer(address, np.int64), offset, step, count), kind == INT64_LABELS)
    if kind == FLOAT64:
        return load_some(pointer(address, np.float64), offset, step, count)
    if kind == UINT8:
        return converted(load_some(pointer(address, np.uint8), offset, step, count), np.float64)
    if kind == INT32:
        return converted(load_some(pointer(address, np.int32), offset, step, count), np.float64)
    return converted(_load_narrow(kind, address, offset, step, count), np.float64)


@by_type
def load_like(like: Any, kind: Any, address: Any, offset: Any, step: Any, count: Any) -> Any:
    """Do as `load_some` on reals, in the dtype of the pointer `like`: float64 for themselves, and else float32."""
    if like.dtype == types.float32:
        return lambda like, kind, address, offset, step, count: _load_narrow(kind, address, offset, step, count)
    return lambda like, kind, address, offset, step, count: load_some(pointer(address, np.float64), offset, step, count)


@by_type
def load_reals(start: Any, offset: Any, count: Any) -> Any:
    """Do as `load_some` on neighbours that are float64, or int64 and then converted."""
    if start.dtype == types.int64:
        return lambda start, offset, count: _of_int64(load_some(start, offset, 1, count), False)
    return lambda start, offset, count: load_some(start, offset, 1, count)


@inlined
def store_some(start: Pointer, offset: int, vector: Vector, count: int) -> None:
    """Write the first `count` lanes of a vector."""
    if count >= LANES:
        store(start, offset, vector)
    else:
        for index in range(count):
            start[offset + index] = lane(vector, index)


@inlined
def add_to(start: Pointer, offset: int, vector: Vector) -> None:
    """Add a whole vector to memory."""
    store(start, offset, load(start, offset) + vector)
