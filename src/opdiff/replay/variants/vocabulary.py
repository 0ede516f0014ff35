"""What can be mistaken for what: attributes' values, and functions. Names are of all frameworks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.functions import gelu, gelu_gate, hard_sigmoid, sigmoid

_AXES = frozenset(
    "axes axis begin_norm_axis concat_dim dim dimension split_dim".split()  # noqa: SIM905
)
_WORDS = (
    "half_pixel asymmetric align_corners pytorch_half_pixel",
    "round_prefer_floor floor round_prefer_ceil ceil",
    "nearest linear cubic",
    "nearest bilinear bicubic",
    "half_pixel output_half_pixel",
    "constant reflect edge wrap",
    "zeros border reflection",
    "REFLECT SYMMETRIC",
    "SAME_UPPER SAME_LOWER",
    "DCR CRD",
    "none tanh",
    "none add mul max min",
    "avg max",
    "forward reverse",
    "LEFT RIGHT",
)
# Attributes that state one convention between them, so that two may change at once.
_JOINT = (
    ("align_corners", "half_pixel_centers"),
    ("coordinate_transformation_mode", "nearest_mode"),
)
_CAUSES = {
    **dict.fromkeys(itertools.chain(*_JOINT), "resize_mode"),
    **dict.fromkeys(("epsilon", "eps"), "epsilon"),
    "approximate": "gelu_form",
}
_SIBLINGS = (
    "Add Sub Mul Div Max Min",
    "AddV2 Sub Mul RealDiv Maximum Minimum",
    "Add Sub Mul RealDiv Maximum Minimum",
    "Greater GreaterOrEqual GreaterEqual Less LessOrEqual LessEqual",
    "And Or Xor",
    "LogicalAnd LogicalOr",
    "Sin Cos",
    "Sqrt Rsqrt Reciprocal",
    "Softmax LogSoftmax",
    "SoftmaxV2 LogSoftmaxV2",
    "MaxPool AveragePool AvgPool",
    "GlobalAveragePool GlobalMaxPool",
    "ReduceMean ReduceSum ReduceMax ReduceMin",
    "ReduceMeanD ReduceSumD ReduceMaxD ReduceMinD",
    "Mean Sum Max Min",
    "ReduceL1 ReduceL2 ReduceSumSquare",
    "LayerNorm RmsNorm",
    "ResizeBilinear ResizeNearestNeighbor",
    "ResizeBilinearV2 ResizeNearestNeighborV2",
    "ResizeBilinearV2D ResizeNearestNeighborV2D",
)


Functions = Mapping[str, Callable[..., Array]]
_FORMS = {"GELU (erf)": "none", "GELU (tanh)": "tanh", "FastGelu": "sigmoid"}
_GELUS: Functions = {name: partial(gelu, form=form) for name, form in _FORMS.items()}
_ERFS: Functions = {
    k: lambda x, form=v: 2 * gelu_gate(2**0.5 * x, form) - 1 for k, v in _FORMS.items()
}
_ACTIVATIONS: Functions = {
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "clip(x/6 + 0.5, 0, 1)": hard_sigmoid,
    "clip(x/5 + 0.5, 0, 1)": lambda x: hard_sigmoid(1.2 * x),
    "Swish": lambda x: x * sigmoid(x),
    "HardSwish": lambda x: x * hard_sigmoid(x),
}
_ROUNDINGS: Functions = {
    "round(x)": np.rint,
    "trunc(x)": np.trunc,
    "floor(x)": np.floor,
    "ceil(x)": np.ceil,
    "floor(x + 0.5)": lambda x: np.floor(x + 0.5),
    "sign(x) * floor(abs(x) + 0.5)": lambda x: np.sign(x) * np.floor(np.abs(x) + 0.5),
}
_QUOTIENTS: Functions = {"floor(a/b)": np.floor_divide, "trunc(a/b)": lambda a, b: np.trunc(a / b)}
_REMAINDERS: Functions = {
    "a - b * floor(a/b)": np.mod,
    "a - b * trunc(a/b)": np.fmod,
    "a - b * round(a/b)": lambda a, b: a - b * np.rint(a / b),
}
# The types that a kernel may replace by each of these functions, and the cause's name.
_STAND_INS: tuple[tuple[str, str, Functions], ...] = (
    ("GELU Gelu GeluV2 FastGelu", "gelu_form", _GELUS),
    ("Erf", "gelu_form", _ERFS),
    (
        """Clip Elu ELU GELU Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Relu ReLU Relu6 ReLU6
        Selu Sigmoid SiLU Softplus Swish TanH Tanh""",
        "variant",
        _ACTIVATIONS,
    ),
    ("Cast Ceil Floor Rint Round Trunc", "variant", _ROUNDINGS),
    ("Div FloorDiv", "variant", _QUOTIENTS),
    ("FloorMod Mod", "variant", _REMAINDERS),
)


def stand_ins(kind: str) -> Iterator[tuple[str, str, Callable[..., Array], int]]:
    """The cause, name and function of each, and how many of the operator's inputs it takes."""
    for kinds, cause, functions in _STAND_INS:
        if kind in kinds.split():
            arity = 2 if functions in (_QUOTIENTS, _REMAINDERS) else 1
            for name, function in functions.items():
                yield cause, name, function, arity


def siblings(kind: str) -> list[str]:
    """The types that take the same inputs and attributes."""
    return _others(kind, _SIBLINGS)


def cause_of(attribute: str) -> str:
    return _CAUSES.get(attribute, "variant")


def other_attributes(attrs: Mapping[str, Any], rank: int) -> Iterator[tuple[str, str, Any]]:
    """Each change of a discrete attribute: its cause, its words, and the changed attributes."""
    others = {name: other_values(name, value, rank) for name, value in attrs.items()}
    groups = [(name,) for name in attrs] + [x for x in _JOINT if attrs.keys() >= set(x)]
    for names in groups:
        for values in itertools.product(*(others[name] for name in names)):
            changed = dict(zip(names, values, strict=True))
            said = [
                Message("variant.value", name=name, value=_shown(value), stated=_shown(attrs[name]))
                for name, value in changed.items()
            ]
            yield cause_of(names[0]), Message("variant.both", changes=said), changed


def _shown(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def other_values(name: str, value: Any, rank: int) -> list[Any]:
    if isinstance(value, str):
        return _others(value, _WORDS)
    if isinstance(value, float):  # ignored. A fit finds any other number, but not beside NaN
        return [0.0] * bool(value) if cause_of(name) == "epsilon" else []
    if isinstance(value, int):
        if name in _AXES:
            return [axis for axis in range(rank) if axis != value % rank]
        return [type(value)(not value)] if value in (0, 1) else [value - 1, value + 1]
    if not (isinstance(value, list | tuple) and value and all(type(x) is int for x in value)):
        return []
    given, half = list(value), len(value) // 2
    if name in _AXES:
        given = sorted(axis % max(rank, 1) for axis in given)
        lists = [list(x) for n in (1, len(given)) for x in itertools.combinations(range(rank), n)]
    elif name == "perm":
        lists = [np.argsort(given).tolist()]
    else:
        # Height for width, and padding at the other end or at one end only.
        pairs = [given[min(i ^ 1, len(given) - 1)] for i in range(len(given))]
        ends = [a + b for a, b in zip(given[:half], given[half:], strict=False)]
        lists = [given[::-1], given[half:] + given[:half], pairs]
        if name in ("dilations", "strides"):  # ignored
            lists.insert(0, [1] * len(given))
        if name == "pads":  # all starts and then all ends, or a start and an end for each axis
            sums = [a + b for a, b in zip(given, pairs, strict=True)]
            lists += [[0] * half + ends, ends + [0] * half]
            lists += [[x * (i % 2 == end) for i, x in enumerate(sums)] for end in (1, 0)]
    return [list(x) for x in dict.fromkeys(map(tuple, lists)) if list(x) != given]


def _others(word: str, families: tuple[str, ...]) -> list[str]:
    members = (x for family in map(str.split, families) if word in family for x in family)
    return [x for x in dict.fromkeys(members) if x != word]
