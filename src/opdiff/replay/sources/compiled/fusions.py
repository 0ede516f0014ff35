"""A fused operator, as its own type's function and then some elementwise steps.

The graph says only which nodes went in. So these are readings, for the reference to choose from.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opdiff.core.layouts import Shape
from opdiff.core.optypes import Trait, traits
from opdiff.replay.runners.compiled import elementwise, products
from opdiff.replay.runners.compiled.axes import REDUCTIONS
from opdiff.replay.runners.compiled.call import Call, Guess
from opdiff.replay.sources.compiled.guesses import LIKELY, reducing_axes

_LONGEST = 8  # steps
_MOST_WIRINGS = 32
_UNARY = """Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg
    Reciprocal Relu Relu6 Rsqrt Sigmoid Sin Softplus Sqrt Square Swish Tanh"""
_COMMUTING = ("Add", "Mul", "Maximum", "Minimum", "SquaredDifference")
_OPERANDS = (
    dict.fromkeys(_UNARY.split(), 1)
    | dict.fromkeys((*_COMMUTING, "Sub", "RealDiv", "Pow", "PRelu"), 2)
    | dict.fromkeys(REDUCTIONS, 1)
    | {"ClipByValue": 3}
)
# What a framework's type, in lower case, can be as a step.
_STEPS = {name.lower(): (name,) for name in _OPERANDS} | {
    **dict.fromkeys(("addv2", "biasadd"), ("Add",)),
    **dict.fromkeys(("div", "truediv"), ("RealDiv",)),
    "clip": ("Relu6", "ClipByValue"),
    "eltwise": ("Add", "Mul", "Maximum"),
    "geluv2": ("Gelu",),
    "max": ("Maximum", "ReduceMax"),  # ONNX's, or TensorFlow's
    "mean": ("ReduceMean",),
    "min": ("Minimum", "ReduceMin"),
    "sum": ("Add", "ReduceSum"),
    "relu": ("Relu", "LeakyRelu"),  # Caffe's has a slope
}
# Straight after a product or a normalisation, these may have gone into its constants.
_FOLDING = frozenset(
    """add addv2 batchnorm batchnormalization bias biasadd div fusedbatchnorm fusedbatchnormv2
    fusedbatchnormv3 mul realdiv scale sub""".split()  # noqa: SIM905
)
_USUAL_ENDINGS = (
    *("", "Relu", "Add", "Add Relu", "Relu6", "Mul", "Sigmoid", "LeakyRelu", "Sigmoid Mul"),
    *("Tanh", "PRelu", "Relu Add", "HardSwish", "Gelu", "Sub"),
)


class FusedStep(NamedTuple):
    type: str
    operands: tuple[int, ...]  # an input's slot, or -1 for the first result, -2 for the second...


class Fusion(NamedTuple):
    own_inputs: int  # how many the operator's own function takes; 0 if it is the first step
    steps: tuple[FusedStep, ...]
    axes: tuple[int, ...] = ()  # of the step that reduces, if one does


def _widest(call: Call) -> Shape:
    return max((view.shape for view in call.inputs), key=math.prod, default=())


def readings(call: Call) -> Iterator[Guess]:
    """The likeliest first. One without a `fusion` is the operator's own function alone."""
    seen: set[Fusion] = set()
    for types in _chains(call):
        wirings = (
            fusion._replace(axes=axes)
            for own in _own_inputs(call)
            for fusion in _wirings(call, types, own)
            for axes in _axes(call, types)
        )
        for fusion in itertools.islice(wirings, _MOST_WIRINGS):
            if fusion not in seen:
                seen.add(fusion)
                unknown = dict(LIKELY[x.type] for x in fusion.steps if x.type in LIKELY)
                for values in itertools.product(*unknown.values()):
                    steps = {"fusion": fusion} if fusion.steps else {}
                    yield {**steps, **dict(zip(unknown, values, strict=True))}


def _axes(call: Call, types: Sequence[str]) -> Iterable[tuple[int, ...]]:
    if not (count := sum(name in REDUCTIONS for name in types)):
        return [()]
    return reducing_axes(_widest(call), call.shape) if count == 1 and _is_step(call) else []


def _is_step(call: Call) -> bool:
    return call.op.type in elementwise.TYPES and call.op.type.lower() in _STEPS


def _own_inputs(call: Call) -> Sequence[int]:
    count = len(call.inputs)
    if _is_step(call):
        return [0]
    if call.op.type in products.REPLAYS:
        bias = products.slots(call).bias
        return [each for each in (bias + 1, bias) if each <= count]
    return range(count, 0, -1)


def _chains(call: Call) -> Iterator[tuple[str, ...]]:
    """The types of the steps: by the originals' types, by their names, or as is usual."""
    op, is_step = call.op, _is_step(call)
    is_product = op.type in products.REPLAYS
    if op.original_types:
        members = [x for x in op.original_types if x and not traits(x) & Trait.MOVES]
        heads = (n for n, x in enumerate(members) if traits(x) & Trait.MATRIX or not is_product)
        has_head = not (is_step or traits(op.type) & Trait.MOVES)
        words = [x.lower() for x in members[next(heads, -1) + 1 if has_head else 0 :]]
    else:  # exporters name a node after its type, as in `block/Relu_1`
        ends = (
            re.sub(r"_\d+$", "", name.rpartition("/")[2])
            for name in dict.fromkeys(op.original_names)
        )
        words = [word for word in map(str.lower, ends) if word in _STEPS]
    folded = 0 if is_step else sum(1 for _ in itertools.takewhile(_FOLDING.__contains__, words))
    for start in range(folded, -1, -1):
        # Of several outputs, one may hold an earlier step's result.
        for stop in range(len(words), start - 1 if op.outputs[1:] else len(words) - 1, -1):
            if stop - start <= _LONGEST:
                yield from itertools.product(*(_STEPS.get(x, ()) for x in words[start:stop]))
    if "" in op.original_types or len(op.original_types) <= 1:  # one node's pieces say nothing
        first = _STEPS[op.type.lower()][:1] if is_step else ()
        yield from ((*first, *ending.split()) for ending in _USUAL_ENDINGS)


def _wirings(call: Call, types: tuple[str, ...], own: int) -> Iterator[Fusion]:
    """Every input and result is used. The compiler lists inputs in the order of their use."""
    count, first = len(call.inputs), int(own > 0)

    def wire(
        steps: tuple[FusedStep, ...],
        operands: tuple[int, ...],
        fresh: tuple[int, ...],
        slot: int,
        spare: int,
    ) -> Iterator[Fusion]:
        """`fresh` results and the inputs from `slot` on are unused. `spare` uses are repeats."""
        if len(steps) == len(types):
            yield Fusion(own, steps)
        elif len(operands) == _OPERANDS[name := types[len(steps)]]:
            if name not in _COMMUTING or operands[0] <= operands[1]:
                made = ~(first + len(steps))
                yield from wire(
                    (*steps, FusedStep(name, operands)), (), (made, *fresh), slot, spare
                )
        else:
            for x in fresh:
                rest = tuple(other for other in fresh if other != x)
                yield from wire(steps, (*operands, x), rest, slot, spare)
            if slot < count:
                yield from wire(steps, (*operands, slot), fresh, slot + 1, spare)
            for x in range(-first - len(steps), slot) if spare else ():
                if x not in fresh and not 0 <= x < own:
                    yield from wire(steps, (*operands, x), fresh, slot, spare - 1)

    repeats = sum(map(_OPERANDS.__getitem__, types)) - (count - own) - (first + len(types) - 1)
    if (types or own) and 0 <= repeats <= 2:
        yield from wire((), (), (-1,) * first, own, repeats)
