"""Other formulas, for operators that ONNX gives no body, or one that overflows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from opdiff.remedies.equivalents.sketch import Sketch, require

_LONGEST_PRODUCT = 4  # factors that a Pow becomes


def _softplus(s: Sketch) -> str:
    """What the sum with 1 rounds away is added back, so the tail does not become zero."""
    small = s.add("Exp", s.add("Neg", s.add("Abs", s.x)))
    total = s.add("Sub", small, -1)  # importers would fuse Exp, Add and Log back into a Softplus
    lost = s.add("Sub", small, s.add("Sub", total, 1))
    return s.add("Add", s.add("Relu", s.x), s.add("Add", s.add("Log", total), lost))


def _mish(s: Sketch) -> str:
    return s.add("Mul", s.x, s.add("Tanh", _softplus(s)))


def _sigmoid(s: Sketch) -> str:
    falling = s.add("Exp", s.add("Neg", s.add("Abs", s.x)))
    below = s.add("Exp", s.add("Neg", s.add("Relu", s.add("Neg", s.x))))
    return s.add("Div", below, s.add("Add", falling, 1))


def _tanh(s: Sketch) -> str:
    return s.add("Sub", s.add("Mul", s.add("Sigmoid", s.add("Mul", s.x, 2)), 2), 1)


def _exponential_unit(s: Sketch) -> str:
    """Elu, Selu and Celu. Exp sees no positive value."""
    alpha, below = s.attrs["alpha"], s.add("Neg", s.add("Relu", s.add("Neg", s.x)))
    below = s.add("Div", below, alpha) if s.node.op_type == "Celu" else below
    below = s.add("Mul", s.add("Sub", s.add("Exp", below), 1), alpha)
    y = s.add("Add", s.add("Relu", s.x), below)
    return s.add("Mul", y, s.attrs["gamma"]) if "gamma" in s.attrs else y


def _shifted(s: Sketch, axes: list[int]) -> tuple[str, str, str, str]:
    """The greatest value, the values less that, their exponentials, and the sum of those."""
    top = s.add("ReduceMax", s.x, axes=axes, keepdims=1)
    shifted = s.add("Sub", s.x, top)
    powers = s.add("Exp", shifted)
    return top, shifted, powers, s.add("ReduceSum", powers, axes=axes, keepdims=1)


def _log_sum_exp(s: Sketch) -> str:
    rank = s.input.ndim
    axes = [axis % rank for axis in s.setting("axes", 1) or range(rank)]
    top, _, _, total = _shifted(s, axes)
    y = s.add("Add", top, s.add("Log", total))
    return y if s.attrs["keepdims"] else s.add("Squeeze", y, axes=axes)


def _softmax(s: Sketch) -> str:
    """Before opset 13, it covers all the axes from its own."""
    axis = s.attrs["axis"] % s.input.ndim
    axes = [axis] if s.opset >= 13 else list(range(axis, s.input.ndim))
    _, shifted, powers, total = _shifted(s, axes)
    if s.node.op_type == "Softmax":
        return s.add("Div", powers, total)
    return s.add("Sub", shifted, s.add("Log", total))


def _round(s: Sketch) -> str:
    """A half goes to the even neighbour."""
    whole = s.add("Floor", s.x)
    parity = s.add("Sub", whole, s.add("Mul", s.add("Floor", s.add("Mul", whole, 0.5)), 2))
    side = s.add("Sign", s.add("Sub", s.add("Sub", s.x, whole), 0.5))
    goes_up = s.add("Relu", s.add("Sign", s.add("Add", s.add("Mul", side, 2), parity)))
    return s.add("Add", whole, goes_up)


def _truncated(s: Sketch) -> str:
    """The quotient, towards zero. Only sizes are divided, since runtimes agree on those."""
    a, b = s.node.input
    size = s.add("Div", s.add("Abs", a), s.add("Abs", b))
    size = s.add("Floor", size) if s.input.dtype.kind == "f" else size
    return s.add("Mul", size, s.add("Mul", s.add("Sign", a), s.add("Sign", b)))


def _integer_division(s: Sketch) -> str:
    require(s.input.dtype.kind == "i")
    return _truncated(s)


def _mod(s: Sketch) -> str:
    divisor = s.node.input[1]
    rest = s.add("Sub", s.x, s.add("Mul", _truncated(s), divisor))
    if s.attrs["fmod"]:
        return rest
    is_opposed = s.add("Less", s.add("Mul", s.add("Sign", rest), s.add("Sign", divisor)), 0)
    return s.add("Where", is_opposed, s.add("Add", rest, divisor), rest)


def _power(s: Sketch) -> str:
    exponent = np.ravel(s.setting("exponent", 1))
    require(exponent.size == 1 and exponent[0] in range(2, _LONGEST_PRODUCT + 1))
    y = s.x
    for _ in range(int(exponent[0]) - 1):
        y = s.add("Mul", y, s.x)
    return y


def _choice(s: Sketch) -> str:
    """ArgMax and ArgMin, as the least or the greatest position that holds the extreme."""
    axis, is_last = s.attrs["axis"] % s.input.ndim, s.attrs.get("select_last_index")
    s.pin([axis])
    length = s.input.shape[axis]
    require(length <= 2 ** (np.finfo(np.float16).nmant + 1))  # a device counts them in float16
    extreme = s.add(s.node.op_type.replace("Arg", "Reduce"), s.x, axes=[axis], keepdims=1)
    holds = s.add("Cast", s.add("Equal", s.x, extreme), to=TensorProto.FLOAT)
    ranks = np.arange(length, dtype=np.float32).reshape(-1, *[1] * (s.input.ndim - axis - 1))
    marks = s.add("Mul", holds, ranks if is_last else ranks[::-1].copy())
    y = s.add("ReduceMax", marks, axes=[axis], keepdims=s.attrs["keepdims"])
    y = y if is_last else s.add("Sub", np.array(length - 1, np.float32), y)
    return s.add("Cast", y, to=TensorProto.INT64)


def _instance_norm(s: Sketch) -> str:
    axes = list(range(2, s.input.ndim))
    centred = s.add("Sub", s.x, s.add("ReduceMean", s.x, axes=axes))
    variance = s.add("ReduceMean", s.add("Mul", centred, centred), axes=axes)
    return _normalised(s, centred, variance)


def _batch_norm(s: Sketch) -> str:
    return _normalised(s, s.add("Sub", s.x, _by_channel(s, 3)), _by_channel(s, 4))


def _normalised(s: Sketch, centred: str, variance: str) -> str:
    y = s.add("Div", centred, s.add("Sqrt", s.add("Add", variance, s.attrs["epsilon"])))
    return s.add("Add", s.add("Mul", y, _by_channel(s, 1)), _by_channel(s, 2))


def _by_channel(s: Sketch, slot: int) -> str:
    return s.add("Reshape", s.node.input[slot], [-1] + [1] * (s.input.ndim - 2))


def _lp_norm(s: Sketch) -> str:
    """A row of zeros stays zero."""
    axes = [s.attrs["axis"] % s.input.ndim]
    terms = s.add("Abs", s.x) if s.attrs["p"] == 1 else s.add("Mul", s.x, s.x)
    total = s.add("ReduceSum", terms, axes=axes)
    norm = total if s.attrs["p"] == 1 else s.add("Sqrt", total)
    return s.add("Div", s.x, s.add("Add", norm, s.add("Sub", 1, s.add("Sign", norm))))


def _response_norm(s: Sketch) -> str:
    s.pin([1])
    size, channels = s.attrs["size"], np.arange(s.input.shape[1])
    distance = channels[:, None] - channels
    band = (-((size - 1) // 2) <= distance) & (distance <= size // 2)
    there, back = s.last(1)
    squares = s.transposed(s.add("Mul", s.x, s.x), there)
    total = s.add("MatMul", squares, (band * s.attrs["alpha"] / size).astype(s.input.dtype))
    base = s.add("Add", s.transposed(total, back), s.attrs["bias"])
    return s.add("Div", s.x, s.add("Pow", base, s.attrs["beta"]))


def _extreme(s: Sketch) -> str:
    """ReduceMin and ReduceMax, each through the other."""
    other = "ReduceMax" if s.node.op_type == "ReduceMin" else "ReduceMin"
    return s.add("Neg", s.add(other, s.add("Neg", s.x), *s.node.input[1:], **s.attrs))


def _cast(s: Sketch) -> str:
    """A float is cut to a whole number before a cast that might round it."""
    target = helper.tensor_dtype_to_np_dtype(s.attrs["to"])
    require(s.input.dtype.kind == "f" and target.kind in "iu")
    return s.again(s.add("Mul", s.add("Floor", s.add("Abs", s.x)), s.add("Sign", s.x)))


FORMULAS: dict[str, Callable[[Sketch], str]] = {
    "Softplus": _softplus,
    "Mish": _mish,
    "Sigmoid": _sigmoid,
    "Tanh": _tanh,
    **dict.fromkeys(("Elu", "Selu", "Celu"), _exponential_unit),
    "ReduceLogSumExp": _log_sum_exp,
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Round": _round,
    "Div": _integer_division,
    "Mod": _mod,
    "Pow": _power,
    **dict.fromkeys(("ArgMax", "ArgMin"), _choice),
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _lp_norm,
    "LRN": _response_norm,
    **dict.fromkeys(("ReduceMin", "ReduceMax"), _extreme),
    "Cast": _cast,
}


def formula(sketch: Sketch) -> str:
    return FORMULAS[sketch.node.op_type](sketch)


def axis_last(sketch: Sketch) -> str:
    """The same node along the last axis, which is the case that kernels are tested on."""
    axis = sketch.attrs.get("axis", -1)
    require(sketch.result.ndim == sketch.input.ndim > 1 and (axis + 1) % sketch.input.ndim)
    there, back = sketch.last(axis)
    y = sketch.again(sketch.transposed(sketch.x, there), axis=sketch.input.ndim - 1)
    return sketch.transposed(y, back)


def fenced(sketch: Sketch) -> str:
    """The same node, between operators that change nothing and that compilers do not fuse."""
    require(sketch.input.dtype.kind == sketch.result.dtype.kind == "f")
    require(sketch.x not in sketch.specimen.fixed)
    y = sketch.again(sketch.add("Max", sketch.x, sketch.x))
    return sketch.add("Max", y, y)
