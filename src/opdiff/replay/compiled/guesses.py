"""Real graphs drop attributes. These are the likely ones, for the reference to choose from."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from opdiff.core.layouts import squeezed
from opdiff.replay.compiled.call import Call
from opdiff.replay.compiled.windows import ACTIVATIONS, PRODUCTS

Guess = Mapping[str, Any]
_MOST = 16
_PARAMETER_SLOTS = {"GatherV2": 2} | dict.fromkeys(
    ("ArgMaxV2", "ArgMin", "Transpose", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), 1
)


def guesses(call: Call) -> Iterator[Guess]:
    """Each holds only what the operator does not state, as an attribute or as an input."""
    make = _GUESSES.get(call.op.type)
    if call.inputs.has(_PARAMETER_SLOTS.get(call.op.type, len(call.inputs))):
        make = None
    for guess in itertools.islice(make(call) if make else [{}], _MOST):
        yield {name: value for name, value in guess.items() if name not in call.op.attrs}


def _axes(call: Call) -> range:
    return range(len(call.inputs[0].shape))[::-1]


def _any_axis(name: str, listed: bool = False) -> Callable[[Call], Iterable[Guess]]:
    return lambda call: ({name: [axis] if listed else axis} for axis in _axes(call))


def _changed_axis(name: str) -> Callable[[Call], Iterable[Guess]]:
    return lambda call: (
        {name: axis} for axis in _axes(call) if call.inputs[0].shape[axis] != call.shape[axis]
    )


def _reduced(call: Call) -> Iterator[Guess]:
    shape = call.inputs[0].shape
    for count in range(1, len(shape) + 1):
        for axes in itertools.combinations(_axes(call), count):
            kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
            if squeezed(kept) == squeezed(call.shape):
                yield {"axes": axes}


def _permuted(call: Call) -> Iterator[Guess]:
    shape = call.inputs[0].shape
    for order in itertools.permutations(range(len(shape))) if len(shape) < 7 else ():
        if tuple(shape[axis] for axis in order) == call.shape:
            yield {"perm": order}


def _product(call: Call) -> Iterator[Guess]:
    is_fused = len(set(call.op.original_names)) > 1
    endings: list[Guess] = [{}, *({"activation": name} for name in ACTIVATIONS * is_fused)]
    flags = itertools.product((False, True), repeat=2) if call.op.type != "Conv2D" else [()]
    for turned, ending in itertools.product(flags, endings):
        stated = (n for n in range(len(turned)) if f"adj_x{n + 1}" not in call.op.attrs)
        yield {**ending, **{f"transpose_x{n + 1}": turned[n] for n in stated}}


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
    forward, gradient = slots[True], slots[False]
    for other, window in itertools.product(
        dict.fromkeys(x for x in (gradient, *_dumped(call)) if call.inputs[x].shape != call.shape),
        ((2, 2, 0), (3, 2, 0), (3, 2, 1)),  # size, stride and padding
    ):
        order = "NCHW" if call.inputs[other].shape[1] == call.shape[1] else "NHWC"
        yield {"sources": (forward, other), "window": window, "data_format": order}


_GUESSES: dict[str, Callable[[Call], Iterable[Guess]]] = {
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(
        ("Softmax", "SoftmaxV2", "LogSoftmax", "LogSoftmaxV2"), _any_axis("axes", listed=True)
    ),
    **dict.fromkeys(("Gather", "GatherV2", "GatherV2D"), _any_axis("axis")),
    **dict.fromkeys(("Concat", "ConcatD", "ConcatV2D"), _changed_axis("concat_dim")),
    **dict.fromkeys(("Split", "SplitD"), _changed_axis("split_dim")),
    **dict.fromkeys(("Transpose", "TransposeD"), _permuted),
    **dict.fromkeys(("BiasAddGrad", "Gradient"), _summed),
    **dict.fromkeys(("MaxPoolGrad", "MaxPool2dBackward"), _pool_windows),
    **dict.fromkeys(
        ("Gelu", "GeluV2"), lambda call: ({"approximate": x} for x in ("none", "tanh"))
    ),
    **{f"Reduce{x}{form}": _reduced for x in ("Mean", "Sum", "Max", "Min") for form in ("", "D")},
    **dict.fromkeys(("ArgMax", "ArgMaxD", "ArgMaxV2", "ArgMin", "ArgMinD"), _any_axis("dimension")),
    **dict.fromkeys(
        ("TopK", "TopKD", "TopKV2", "TopKV2D"),
        lambda call: ({"dim": x, "largest": y} for x in _axes(call) for y in (True, False)),
    ),
    "GatherNd": lambda call: ({"has_index_axis": x} for x in (True, False)),
    "LayerNorm": lambda call: ({"begin_norm_axis": -1, "epsilon": x} for x in (1e-5, 1e-6, 1e-12)),
    "ReLUBackward": _gate,
}
