"""Reading tensors of any dtype by address, and scratch space."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from torch_pccc._kernels.cpu.compiler import helper, intrinsic, wide_vectors

Array = NDArray[Any]


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return an address as a pointer to a NumPy scalar type or dtype."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(dtype.dtype)(address, dtype), emit


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [byte], ir.FunctionType(ir.VoidType(), [byte, *[flag] * 3])
        )
        builder.call(hint, [builder.inttoptr(args[0], byte), flag(0), flag(2), flag(1)])

    return types.void(address), emit


@intrinsic
def _float32_of_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.uint32), emit


@helper
def aligned_zeros(length: int, like: Array) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    spare = np.zeros(length + 16, like.dtype)
    start = (64 - np.int64(spare.ctypes.data) % 64) % 64 // spare.itemsize
    return spare[start : start + length]


FLOAT32, FLOAT64, BFLOAT16, FLOAT16, INT64, INT32, UINT8 = range(7)
_SIZES = (4, 8, 2, 2, 8, 4, 1)
PREFETCH = 2048  # bytes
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


@helper
def read(kind: int, address: int, start: int, step: int, out: Array, length: int) -> None:
    """Copy `length` elements of a tensor, `step` apart, into the float array `out`.

    The dtype is a run-time value, so one compilation serves every mix of input types.
    """
    wide_vectors()
    copies, length = length, length if step else 1  # an expanded tensor, such as a weight per image
    # LLVM gives each loop a vector version for a step of 1.
    if kind == FLOAT32:
        for i in range(length):
            out[i] = pointer(address, np.float32)[start + i * step]
    elif kind == FLOAT64:
        for i in range(length):
            out[i] = pointer(address, np.float64)[start + i * step]
    elif kind == BFLOAT16:
        for i in range(length):
            out[i] = _float32_of_bits(np.uint32(pointer(address, np.uint16)[start + i * step] << 16))
    elif kind == FLOAT16:
        for i in range(length):
            bits = np.int32(pointer(address, np.uint16)[start + i * step])
            size = np.int32(bits & 0x7FFF)
            rebias = 0x38000000 if size < 0x7C00 else 0x70000000  # infinity and NaN stay what they are
            normal = _float32_of_bits(np.uint32((size << 13) + rebias))
            value = normal if size >= 0x400 else np.float32(size) * np.float32(2.0**-24)
            out[i] = -value if bits & 0x8000 else value
    elif kind == INT64:
        for i in range(length):
            out[i] = pointer(address, np.int64)[start + i * step]
    elif kind == INT32:
        for i in range(length):
            out[i] = pointer(address, np.int32)[start + i * step]
    else:
        for i in range(length):
            out[i] = pointer(address, np.uint8)[start + i * step]
    if step == 0:
        out[:copies] = out[0]
    if step == 1:  # let memory fetch what comes next while the caller computes
        itemsize = _SIZES[kind]
        for offset in range(0, min(length * itemsize, PREFETCH), 64):
            _prefetch(address + (start + length) * itemsize + offset)
