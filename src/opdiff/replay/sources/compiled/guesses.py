"""Real graphs drop attributes. These are the likely ones, for the reference to choose from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from opdiff.core.layouts import TILED, Shape, squeezed
from opdiff.replay.checks import (
    require,
)
from opdiff.replay.runners.compiled.axes import LAYER_NORMS
from opdiff.replay.runners.compiled.call import Call, Guess
from opdiff.replay.runners.compiled.products import MATMULS
from opdiff.replay.sources.compiled import geometry

_MOST = 24
_HIGHEST_RANK = 6  # at which every order, or set, of axes can be tried
# For elementwise types, alone or fused: an attribute, and its usual values.
LIKELY: dict[str, tuple[str, tuple[Any, ...]]] = {
    **dict.fromkeys(("Gelu", "GeluV2"), ("approximate", ("none", "tanh"))),
    "HardSigmoid": ("alpha", (1 / 6, 0.2)),
    "LeakyRelu": ("negative_slope", (0.01, 0.1, 0.2, 0.3, 0.02, 0.05)),
}
_AXES = frozenset({"axes", "axis", "concat_dim", "split_dim"})
_PARAMETER_SLOTS = {"GatherV2": 2} | dict.fromkeys(
    ("ArgMaxV2", "ArgMin", "Transpose", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), 1
)


def guesses(call: Call) -> Iterator[Guess]:
    """Each holds only what the operator does not state, as an attribute or as an input."""
    if make := geometry.GUESSES.get(call.op.type):
        yield from itertools.islice(make(call), _MOST)
        return
    make = _GUESSES.get(call.op.type)
    if call.inputs.has(_PARAMETER_SLOTS.get(call.op.type, len(call.inputs))):
        make = None
    found = list(itertools.islice(make(call) if make else [{}], _MOST))
    unstated = [
        {name: x for name, x in each.items() if name not in call.op.attrs} for each in found
    ]
    yield from (each for place, each in enumerate(unstated) if each not in unstated[:place])
    if not found:
        yield {}
    # In a tiled layout, an attribute may count the axes as stored.
    if call.inputs.has(0) and call.inputs[0].tensor.layout in TILED:
        yield from (each for each in found if not _AXES.isdisjoint(each) and each not in unstated)


def _axes(call: Call, more: int = 0) -> range:
    return range(len(call.inputs[0].shape) + more)[::-1]


def _any_axis(name: str, listed: bool = False, more: int = 0) -> Callable[[Call], Iterable[Guess]]:
    return lambda call: ({name: [axis] if listed else axis} for axis in _axes(call, more))


def _changed_axis(name: str) -> Callable[[Call], Iterable[Guess]]:
    def changed(call: Call) -> Iterator[Guess]:
        shape = call.inputs[0].shape
        require(len(shape) <= len(call.shape))
        return ({name: axis} for axis in _axes(call) if shape[axis] != call.shape[axis])

    return changed


def reducing_axes(shape: Shape, result: Shape) -> Iterator[tuple[int, ...]]:
    for count in range(1, len(shape) + 1) if len(shape) <= _HIGHEST_RANK else ():
        for axes in itertools.combinations(reversed(range(len(shape))), count):
            kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
            if squeezed(kept) == squeezed(result):
                yield axes


def _reduced(call: Call) -> Iterator[Guess]:
    return ({"axes": axes} for axes in reducing_axes(call.inputs[0].shape, call.shape))


def _permuted(call: Call) -> Iterator[Guess]:
    shape = call.inputs[0].shape
    for order in itertools.permutations(range(len(shape))) if len(shape) <= _HIGHEST_RANK else ():
        if tuple(shape[axis] for axis in order) == call.shape:
            yield {"perm": order}


def _turned(call: Call) -> Iterator[Guess]:
    """The compiler absorbs a Transpose before a product. Only some readings fit the shapes."""
    left, right = (call.inputs[slot].shape[-2:] for slot in (0, 1))
    require(len(left) == len(right) == 2)
    for flags in itertools.product((False, True), repeat=2):
        (rows, inner), (other, columns) = left[:: 1 - 2 * flags[0]], right[:: 1 - 2 * flags[1]]
        if inner == other and (rows, columns) == call.shape[-2:]:
            unstated = (n for n in (1, 2) if f"adj_x{n}" not in call.op.attrs)
            yield {f"transpose_x{n}": flags[n - 1] for n in unstated}


def _one_of(name: str, call: Call) -> Iterator[Guess]:
    attribute, values = LIKELY[name]
    return ({attribute: value} for value in values)


def _any_epsilon(*values: float, **more: Any) -> Callable[[Call], Iterable[Guess]]:
    return lambda call: ({"epsilon": value, **more} for value in values)


def _dumped(call: Call) -> list[int]:
    return [slot for slot in range(len(call.inputs)) if call.inputs.has(slot)]


def _summed(call: Call) -> Iterator[Guess]:
    for slot in _dumped(call):
        for axis, extent in enumerate(call.inputs[slot].shape):
            if (extent,) == call.shape:
                yield {"source": slot, "kept": axis}


def _gate(call: Call) -> Iterator[Guess]:
    alike = [slot for slot in _dumped(call) if call.inputs[slot].shape == call.shape]
    return ({"sources": pair} for pair in itertools.permutations(alike, 2))


def _pool_windows(call: Call) -> Iterator[Guess]:
    """The forward input has the result's shape, and the gradient is the last smaller one."""
    slots = {call.inputs[x].shape == call.shape: x for x in _dumped(call)}
    require(len(slots) == 2 and all(len(call.inputs[x].shape) == 4 for x in _dumped(call)))
    forward, gradient = slots[True], slots[False]
    for other, window in itertools.product(
        dict.fromkeys(x for x in (gradient, *_dumped(call)) if call.inputs[x].shape != call.shape),
        ((2, 2, 0), (3, 2, 0), (3, 2, 1)),  # size, stride and padding
    ):
        order = "NCHW" if call.inputs[other].shape[1] == call.shape[1] else "NHWC"
        yield {"sources": (forward, other), "window": window, "data_format": order}


_GUESSES: dict[str, Callable[[Call], Iterable[Guess]]] = {
    **dict.fromkeys(MATMULS, _turned),
    **dict.fromkeys(
        ("Softmax", "SoftmaxV2", "LogSoftmax", "LogSoftmaxV2"), _any_axis("axes", listed=True)
    ),
    **dict.fromkeys(("Gather", "GatherV2", "GatherV2D"), _any_axis("axis")),
    **dict.fromkeys(("Concat", "ConcatD", "ConcatV2D"), _changed_axis("concat_dim")),
    **dict.fromkeys(("Split", "SplitD"), _changed_axis("split_dim")),
    **dict.fromkeys(("Transpose", "TransposeD"), _permuted),
    **dict.fromkeys(("BiasAddGrad", "Gradient"), _summed),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool2dBackward"), _pool_windows),
    **{name: partial(_one_of, name) for name in LIKELY},
    **{f"Reduce{x}{form}": _reduced for x in ("Mean", "Sum", "Max", "Min") for form in ("", "D")},
    **dict.fromkeys(("ArgMax", "ArgMaxD", "ArgMaxV2", "ArgMin", "ArgMinD"), _any_axis("dimension")),
    **dict.fromkeys(
        ("TopK", "TopKD", "TopKV2", "TopKV2D"),
        lambda call: ({"dim": x, "largest": y} for x in _axes(call) for y in (True, False)),
    ),
    "GatherNd": lambda call: ({"has_index_axis": x} for x in (True, False)),
    **dict.fromkeys(LAYER_NORMS, _any_epsilon(1e-5, 1e-6, 1e-12, begin_norm_axis=-1)),
    **dict.fromkeys(("LayerNormV4", "RmsNorm"), _any_epsilon(1e-5, 1e-6, 1e-12)),
    **dict.fromkeys(("BatchNorm", "BNInfer"), _any_epsilon(1e-5, 1e-3, 1e-4)),
    "BNInferenceD": lambda call: ({"adds_first": x} for x in (True, False)),
    "Pack": _any_axis("axis", more=1),
    "ReLUBackward": _gate,
}
