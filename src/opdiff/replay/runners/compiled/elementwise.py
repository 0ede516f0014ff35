"""Replay of the operators that work element by element."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from opdiff.core.boxes import Box, extents
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.checks import (
    require,
    require_broadcast,
    stretched,
)
from opdiff.replay.functions import erf, gelu, hard_sigmoid, sigmoid
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.compiled.attributes import misfit
from opdiff.replay.runners.compiled.call import Call, Function


def _affine(call: Call, x: Array) -> Array:
    """Caffe's Exp, Log and Power first scale and shift."""
    return np.asarray(x * call.get("scale", 1) + call.get("shift", 0))


def _log_of_base(call: Call) -> float:
    if (base := call.get("base", -1)) == -1:
        return 1.0
    if not base > 0:
        raise misfit("base")
    return math.log(base)


def _eltwise(call: Call, *terms: Array) -> Array:
    if weights := call.get("coeff"):
        require(len(weights) == len(terms))
        terms = tuple(float(weight) * term for weight, term in zip(weights, terms, strict=True))
    if (mode := call.get("mode", 1)) not in (0, 1, 2):
        raise misfit("mode")
    return reduce((np.multiply, np.add, np.maximum)[mode], terms)


def _elu(call: Call, x: Array) -> Array:
    below = call.get("alpha", 1) * np.expm1(x * call.get("input_scale", 1))
    return call.get("scale", 1) * np.where(x < 0, below, x)


def _round(call: Call, x: Array) -> Array:
    if abs(decimals := call.get("decimals", 0)) > sys.float_info.max_10_exp:
        raise misfit("decimals")
    return np.round(x, decimals)


_PLAIN: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Add", "AddV2"), np.add),
    **dict.fromkeys(("Select", "SelectV2", "Where"), np.where),
    **dict.fromkeys(("Div", "RealDiv"), np.divide),
    **dict.fromkeys(("GreaterEqual", "GreaterOrEqual"), np.greater_equal),
    **dict.fromkeys(("LessEqual", "LessOrEqual"), np.less_equal),
    "Abs": np.abs,
    "AddN": lambda *terms: reduce(np.add, terms),
    "Ceil": np.ceil,
    "ClipByValue": lambda x, low, high: np.clip(x, low, high),
    "Cos": np.cos,
    "Equal": np.equal,
    "Erf": erf,
    "Floor": np.floor,
    "Greater": np.greater,
    "HardSwish": lambda x: x * hard_sigmoid(x),
    "Less": np.less,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "ReluGrad": lambda gradients, features: np.where(features > 0, gradients, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Sigmoid": sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
_WITH_ATTRIBUTES: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("Gelu", "GeluV2"), lambda call, x: gelu(x, call.attr("approximate"))),
    "Adds": lambda call, x: x + call.attr("value"),
    "Eltwise": _eltwise,
    "Elu": _elu,
    "Exp": lambda call, x: np.exp(_affine(call, x) * _log_of_base(call)),
    "HardSigmoid": lambda call, x: np.clip(x * call.attr("alpha") + call.get("beta", 0.5), 0, 1),
    "LeakyRelu": lambda call, x: np.where(x < 0, x * call.attr("negative_slope"), x),
    "Log": lambda call, x: np.log(_affine(call, x)) / _log_of_base(call),
    "Muls": lambda call, x: x * call.attr("value"),
    "Power": lambda call, x: _affine(call, x) ** call.get("power", 1),
    "Round": _round,
    "Swish": lambda call, x: x * sigmoid(x * call.get("scale", 1)),
}
TYPES = frozenset({*_PLAIN, *_WITH_ATTRIBUTES})
_ANY_NUMBER = ("AddN", "Eltwise")  # of operands
_OPERANDS = (
    {name: getattr(_PLAIN.get(name), "nin", 1) for name in TYPES}
    | dict.fromkeys(("PRelu", "ReluGrad", "SquaredDifference"), 2)
    | dict.fromkeys(("ClipByValue", "Select", "SelectV2", "Where"), 3)
)
_NEED_A_SIGN = ("Erf", "Neg", "Round", "Sigmoid", "Sign", "SquaredDifference", "Sub")


def apply(call: Call, name: str, operands: Sequence[Array]) -> Array:
    """The function of type `name`, which may be one step of a fused operator."""
    if not operands or (len(operands) != _OPERANDS[name] and name not in _ANY_NUMBER):
        raise Declined(Message("declined.form"))
    require_broadcast(operands)
    kinds = {x.dtype.kind for x in operands}
    is_fraction = name == "Pow" and "f" not in kinds and np.any(operands[1] < 0)
    if is_fraction or (kinds == {"b"} and name in _NEED_A_SIGN):
        raise Declined(Message("declined.undefined"))
    if name in _WITH_ATTRIBUTES:
        return _WITH_ATTRIBUTES[name](call, *operands)
    return _PLAIN[name](*operands)


def operand(call: Call, name: str, slot: int, box: Box) -> Array:
    """PRelu's slopes are a vector along the channels, wherever those are."""
    if name == "PRelu" and slot and len(call.inputs[slot].shape) == 1:
        return call.per_channel(slot, box)
    return call.broadcast(slot, box)


def _alone(call: Call, box: Box) -> Array:
    operands = [operand(call, call.op.type, slot, box) for slot in range(len(call.inputs))]
    return stretched(apply(call, call.op.type, operands), extents(box))


def _where(call: Call, box: Box) -> Array:
    """Ascend's has one input, and gives the places of its true elements. ONNX's selects."""
    if len(call.inputs) != 1:
        return _alone(call, box)
    places = np.argwhere(call.read(0))
    if places.shape != call.shape:
        raise Declined(Message("declined.shapes"))
    return places[box]


def _gated(call: Call, box: Box) -> Array:
    """A module's backward call has its forward input and its gradient, among others."""
    gradient, features = (call.broadcast(slot, box) for slot in call.guessed("sources"))
    return np.where(features > 0, gradient, 0)


REPLAYS: dict[str, Function] = {
    **dict.fromkeys(TYPES, _alone),
    "ReLUBackward": _gated,
    "Where": _where,
}
