"""A Numba type for one processor register of numbers.

LLVM's own vectoriser pays for a remainder loop and a reduction in every row of a tile. Written
with this type, a loop keeps its sums in registers, and masks the lanes past a row's end.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from opdiff.metrics import host
from opdiff.metrics.intrinsics import extreme

_I32 = ir.IntType(32)
_FLAGS = ("contract", "nsz")  # Numba adds reassociation only to instructions that have no flags


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


@register_model(Vector)
class _VectorDataModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def lanes_of(real: Any) -> int:
    return int(host.vector_bits() // real.bitwidth)


def _picked(b: Any, value: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(value, value, ir.VectorType(_I32, len(lanes))(lanes))


@lower_cast(types.Number, Vector)
def _in_every_lane(ctx: Any, b: Any, source: Any, kind: Vector, value: Any) -> Any:
    value = ctx.cast(b, value, source, kind.element)
    first = b.insert_element(ctx.get_value_type(kind)(ir.Undefined), value, _I32(0))
    return _picked(b, first, [0] * kind.lanes)


def _define(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """An operator on two vectors, or on a vector and a number."""

    def typer(x: Any, y: Any) -> Any:
        kind = next((each for each in (x, y) if isinstance(each, Vector)), None)
        result = Vector(types.boolean, kind.lanes) if kind and compares else kind
        return result and result(kind, kind)

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Vector, Vector)(lambda ctx, b, sig, args: emit(b, *args))


def _define_unary(function: Any, emit: Callable[..., Any]) -> None:
    type_callable(function)(lambda context: lambda x: x if isinstance(x, Vector) else None)
    lower_builtin(function, Vector)(lambda ctx, b, sig, args: emit(b, *args))


def _llvm(b: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    full = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
    signature = ir.FunctionType(kind, [kind] * len(args))
    return b.call(b.module.globals.get(full) or ir.Function(b.module, signature, full), args)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _function in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_function, lambda b, x, y, name=_instruction: getattr(b, name)(x, y, flags=_FLAGS))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), lambda b, x, y, s=_sign: b.fcmp_ordered(s, x, y), True)
_define(operator.and_, lambda b, x, y: b.and_(x, y))
_define_unary(operator.invert, lambda b, x: b.not_(x))
_define_unary(abs, lambda b, x: _llvm(b, "fabs", x))


@intrinsic
def spread(context: Any, value: Any) -> Any:
    """A float in every lane."""
    kind = Vector(value, lanes_of(value))
    return kind(kind), lambda ctx, b, sig, args: args[0]


@intrinsic
def first_lanes(context: Any, count: Any, like: Any) -> Any:
    """A mask for the first `count` lanes."""
    places = Vector(types.Integer.from_bitwidth(like.element.bitwidth), like.lanes)

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        return b.icmp_signed("<", args[0].type(list(range(like.lanes))), args[0])

    return Vector(types.boolean, like.lanes)(places, like), emit


@intrinsic
def where(context: Any, mask: Any, chosen: Any, other: Any) -> Any:
    return chosen(mask, chosen, chosen), lambda ctx, b, sig, args: b.select(*args)


@intrinsic
def load(context: Any, numbers: Any, index: Any) -> Any:
    kind = Vector(numbers.dtype, lanes_of(numbers.dtype))

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        at = b.bitcast(b.gep(args[0], [args[1]]), ctx.get_value_type(kind).as_pointer())
        return b.load(at, align=1)

    return kind(numbers, types.int64), emit


@intrinsic
def store(context: Any, numbers: Any, index: Any, value: Any) -> Any:
    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> None:
        b.store(args[2], b.bitcast(b.gep(args[0], [args[1]]), args[2].type.as_pointer()), align=1)

    return types.void(numbers, types.int64, value), emit


@intrinsic
def square_plus(context: Any, x: Any, y: Any) -> Any:
    """x * x + y as one instruction, which LLVM would not choose if the square has another use."""
    return x(x, x), lambda ctx, b, sig, args: _llvm(b, "fmuladd", args[0], *args)


@intrinsic
def narrowed(context: Any, x: Any) -> Any:
    """As float32."""
    kind = Vector(types.float32, x.lanes)
    return kind(x), lambda ctx, b, sig, args: b.fptrunc(args[0], ctx.get_value_type(kind))


@intrinsic
def scaled_towards(context: Any, q: Any, p: Any) -> Any:
    """For positive float32: the n that brings q * 2**n nearest to p, and that product."""

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        bits, floats = ir.VectorType(_I32, q.lanes), args[0].type
        ours, theirs = (b.bitcast(each, bits) for each in args)
        gap = b.add(b.sub(theirs, ours), bits([1 << 22] * q.lanes))
        power = b.ashr(gap, mantissa := bits([23] * q.lanes))
        near = b.bitcast(b.add(ours, b.shl(power, mantissa)), floats)
        return ctx.make_tuple(b, sig.return_type, [b.sitofp(power, floats), near])

    return types.UniTuple(q, 2)(q, q), emit


def _across(combine: Callable[..., Any]) -> Any:
    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        value = args[0]
        while half := value.type.count // 2:
            low, high = (_picked(b, value, list(range(n, n + half))) for n in (0, half))
            value = combine(b, low, high)
        return b.extract_element(value, _I32(0))

    @intrinsic
    def reduce(context: Any, x: Any) -> Any:
        return x.element(x), emit

    return reduce


total = _across(lambda b, x, y: b.fadd(x, y, flags=_FLAGS))
largest = _across(lambda b, x, y: extreme(b, ">", x, y))
smallest = _across(lambda b, x, y: extreme(b, "<", x, y))
