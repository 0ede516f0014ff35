"""What Numba cannot say: half precision, vector transposes, and minima that vectorise."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 8
_I16, _I32, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORED = {"float16": _I16, "bfloat16": _I16, "float32": _FLOAT, "float64": ir.DoubleType()}


@intrinsic
def pointer(context: Any, address: Any, element: Any) -> Any:
    signature = types.CPointer(element.dtype)(types.int64, element)
    return signature, lambda ctx, b, sig, args: b.inttoptr(
        args[0], ctx.get_value_type(sig.return_type)
    )


def extreme(b: Any, comparison: str, x: Any, y: Any) -> Any:
    """LLVM vectorises these only if told that there is no NaN. The kernels remove NaN first."""
    flags = ("nnan", "nsz")
    return b.select(b.fcmp_ordered(comparison, x, y, flags=flags), x, y, flags=flags)


@intrinsic
def larger(context: Any, x: Any, y: Any) -> Any:
    return x(x, x), lambda ctx, b, sig, args: extreme(b, ">", *args)


@intrinsic
def smaller(context: Any, x: Any, y: Any) -> Any:
    return x(x, x), lambda ctx, b, sig, args: extreme(b, "<", *args)


@intrinsic
def exact_difference(context: Any, x: Any, y: Any) -> Any:
    """x - y, which must not be reassociated into the sum around it."""
    # Numba adds its fastmath flags only to instructions that have none.
    return x(x, x), lambda ctx, b, sig, args: b.fsub(*args, flags=("nsz",))


@intrinsic
def square_root(context: Any, x: Any) -> Any:
    """The instruction, where `math.sqrt` would call the C library."""

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        return b.call(b.module.declare_intrinsic("llvm.sqrt", [args[0].type]), args)

    return x(x), emit


def _caller(result: Any) -> Any:
    """`call(address, arguments)` calls a compiled function that takes 64-bit integers."""

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> Any:
        values = [b.extract_value(args[1], i) for i in range(len(sig.args[1]))]
        returned = ir.VoidType() if result is types.void else ctx.get_value_type(result)
        kind = ir.FunctionType(returned, [value.type for value in values])
        answer = b.call(b.inttoptr(args[0], kind.as_pointer()), values)
        return None if result is types.void else answer

    @intrinsic
    def call(context: Any, function: Any, request: Any) -> Any:
        return result(types.int64, request), emit

    return call


call_gather, call_read, call_compare = map(_caller, (types.void, types.int64, types.int32))


def _address(b: Any, base: Any, index: Any, element: Any, value_type: Any) -> Any:
    at = b.gep(b.inttoptr(base, element.as_pointer()), [index])
    return b.bitcast(at, value_type.as_pointer())


def _load(b: Any, dtype: str, base: Any, index: Any, lanes: int) -> Any:
    def of(element: Any) -> Any:
        return ir.VectorType(element, lanes)

    value = b.load(_address(b, base, index, _STORED[dtype], of(_STORED[dtype])), align=1)
    if dtype == "float16":
        return b.fpext(b.bitcast(value, of(ir.HalfType())), of(_FLOAT))
    if dtype == "bfloat16":
        return b.bitcast(b.shl(b.zext(value, of(_I32)), of(_I32)([16] * lanes)), of(_FLOAT))
    return value


def _store(b: Any, value: Any, base: Any, index: Any) -> None:
    b.store(value, _address(b, base, index, value.type.element, value.type), align=1)


def copier(dtype: str, lanes: int) -> Any:
    """`copy(source, i, target, j)` decodes `lanes` neighbours."""

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> None:
        _store(b, _load(b, dtype, args[0], args[1], lanes), args[2], args[3])

    @intrinsic
    def copy(context: Any, source: Any, i: Any, target: Any, j: Any) -> Any:
        return types.void(*[types.int64] * 4), emit

    return copy


def transposer(dtype: str) -> Any:
    """`transpose(source, i, i_step, target, j, j_step)` decodes and turns a square of LANES."""

    def emit(ctx: Any, b: Any, sig: Any, args: Any) -> None:
        source, i, i_step, target, j, j_step = args

        def nth(first: Any, step: Any, n: int) -> Any:
            return b.add(first, b.mul(step, step.type(n)))

        def mix(x: Any, y: Any, picks: list[int]) -> Any:
            return b.shuffle_vector(x, y, ir.VectorType(_I32, LANES)(picks))

        rows = [_load(b, dtype, source, nth(i, i_step, n), LANES) for n in range(LANES)]
        for bit in (1, 2, 4):  # swap this bit of the row number with the same bit of the lane
            low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            high = [pick + bit for pick in low]
            rows = [
                mix(rows[n - bit], rows[n], high) if n & bit else mix(rows[n], rows[n + bit], low)
                for n in range(LANES)
            ]
        for n, row in enumerate(rows):
            _store(b, row, target, nth(j, j_step, n))

    @intrinsic
    def transpose(
        context: Any, source: Any, i: Any, i_step: Any, target: Any, j: Any, j_step: Any
    ) -> Any:
        return types.void(*[types.int64] * 6), emit

    return transpose
