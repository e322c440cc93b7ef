"""A vector of `LANES` numbers as a Numba type, with the usual operators. A number beside a vector takes its dtype.

LLVM maps each operation to the widest instructions that the processor has. Left to find the vectors in plain loops, it
misses most of those that have a mask, a short row or a mix of dtypes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from torch_pccc._kernels.cpu.compiler import LANES, inlined, intrinsic

Vector = Any
"""A value of `VectorType`. One of booleans is a *mask*."""

_WORD = ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    """The type of a vector of one dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"torch_pccc.Vector({dtype})")


@extending.register_model(VectorType)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


_MASK = VectorType(types.boolean)


def repeated(builder: Any, scalar: Any) -> Any:
    """Emit a vector with one value in all lanes."""
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(
        builder.insert_element(empty, scalar, _WORD(0)), empty, ir.VectorType(_WORD, LANES)(None)
    )


def _common_type(a: Any, b: Any) -> VectorType | None:
    vectors = {kind for kind in (a, b) if isinstance(kind, VectorType)}
    fits = all(isinstance(kind, VectorType | types.Number) for kind in (a, b))
    return vectors.pop() if fits and len(vectors) == 1 else None


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    common = _common_type(*kinds)
    assert common is not None
    return [
        value if kind == common else repeated(builder, context.cast(builder, value, kind, common.dtype))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(operation: Any, on_reals: Callable[..., Any], on_integers: Callable[..., Any], compares: bool) -> None:
    extending.type_callable(operation)(
        lambda _: lambda a, b: _common_type(a, b) and (_MASK if compares else _common_type(a, b))
    )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b = _as_vectors(context, builder, signature.args, args)
        return (on_integers if _are_integers(a) else on_reals)(builder, a, b)

    for kinds in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        extending.lower_builtin(operation, *kinds)(emit)


def _comparison(method: str, symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, method)(symbol, a, b)


_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "sdiv"}
_BITWISE = {"and": "and_", "or": "or_", "lshift": "shl", "rshift": "ashr"}
for _name, _instruction in (_ARITHMETIC | _BITWISE).items():
    _on_integers = getattr(ir.IRBuilder, _instruction)
    _on_reals = getattr(ir.IRBuilder, f"f{_name.removeprefix('true')}") if _name in _ARITHMETIC else _on_integers
    for _prefix in ("", "i"):
        _define(getattr(operator, f"__{_prefix}{_name}__"), _on_reals, _on_integers, compares=False)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _on_reals = _comparison("fcmp_unordered" if _name == "ne" else "fcmp_ordered", _symbol)
    _define(getattr(operator, _name), _on_reals, _comparison("icmp_signed", _symbol), compares=True)


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """Return a vector with one number or boolean in all lanes."""
    return VectorType(number)(number), lambda context, builder, signature, args: repeated(builder, args[0])


@intrinsic
def lanes(_: Any) -> Any:
    """Return 0, 1, 2 and so on."""
    return VectorType(types.int32)(), lambda *_: ir.VectorType(_WORD, LANES)(list(range(LANES)))


@intrinsic
def where(_: Any, mask: Any, yes: Any, no: Any) -> Any:
    """Choose by lane. One of the choices may be a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], *_as_vectors(context, builder, signature.args[1:], args[1:]))

    common = _common_type(yes, no)
    return common and (common(mask, yes, no), emit)


@intrinsic
def converted(_: Any, vector: Any, dtype: Any) -> Any:
    """Return the same values in a NumPy scalar type. Reals are cut to integers, and a mask gives 1 and 0."""
    old, new = vector.dtype, dtype.dtype

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_signed, widens = getattr(old, "signed", False), getattr(old, "bitwidth", 1) < new.bitwidth
        if isinstance(old, types.Float):
            instruction = ("fpext" if widens else "fptrunc") if isinstance(new, types.Float) else "fptosi"
        elif isinstance(new, types.Float):
            instruction = "sitofp" if is_signed else "uitofp"
        else:
            instruction = ("sext" if is_signed else "zext") if widens else "trunc"
        return getattr(builder, instruction)(args[0], context.get_value_type(signature.return_type))

    return VectorType(new)(vector, dtype), emit


@intrinsic
def reinterpreted(_: Any, vector: Any, dtype: Any) -> Any:
    """Return the same bits in a NumPy scalar type of the same width."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return VectorType(dtype.dtype)(vector, dtype), emit


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    """Return the number in one lane."""
    return vector.dtype(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def floor(_: Any, vector: Any) -> Any:
    """Round reals down."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        name = f"llvm.floor.v{LANES}{kind.element.intrinsic_name}"
        return builder.call(builder.module.declare_intrinsic(name, (), ir.FunctionType(kind, [kind])), args)

    return vector(vector), emit


def _half(start: int) -> Callable[..., Any]:
    """Return a function that gives half of a vector's lanes, followed by zeros."""

    @intrinsic
    def half(_: Any, vector: Any) -> Any:
        picks = ir.VectorType(_WORD, LANES)([*range(start, start + LANES // 2), *[LANES] * (LANES // 2)])
        return vector(vector), lambda context, builder, signature, args: builder.shuffle_vector(
            args[0], args[0].type(None), picks
        )

    return half


first_half, second_half = _half(0), _half(LANES // 2)


def _reduction(operation: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that folds a vector in halves, so that its result is the same on every processor."""

    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = args[0]
            while (half := values.type.count // 2) > 0:
                picks = (ir.VectorType(_WORD, half)(list(range(start, start + half))) for start in (0, half))
                values = operation(builder, *[builder.shuffle_vector(values, values, pick) for pick in picks])
            return builder.extract_element(values, _WORD(0))

        return vector.dtype(vector), emit

    return reduce


def _are_integers(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _choosing(symbol: str) -> Callable[..., Any]:
    def choose(builder: Any, a: Any, b: Any) -> Any:
        return builder.select((builder.icmp_signed if _are_integers(a) else builder.fcmp_ordered)(symbol, a, b), a, b)

    return choose


total = _reduction(lambda builder, a, b: builder.add(a, b) if _are_integers(a) else builder.fadd(a, b))
largest, smallest = _reduction(_choosing(">")), _reduction(_choosing("<"))


@intrinsic
def bits_of(_: Any, mask: Any) -> Any:
    """Return a mask as an integer, which is 0 only if no lane is set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(LANES)), ir.IntType(64))

    return types.int64(mask), emit


@inlined
def all_of(mask: Vector) -> bool:
    """Whether every lane is set."""
    return bits_of(mask) == 2**LANES - 1  # type: ignore[no-any-return]


@inlined
def one_where(mask: Vector) -> Vector:
    """Return 1 and 0 in float64."""
    return where(mask, spread(1.0), 0)


@inlined
def larger(new: Vector, old: Vector) -> Vector:
    """Return the maximum by lane. A NaN in `new` is passed over."""
    return where(new > old, new, old)


@inlined
def smaller(new: Vector, old: Vector) -> Vector:
    """Return the minimum by lane. A NaN in `new` is passed over."""
    return where(new < old, new, old)
