"""The operators that computed in a narrower type than their float32 files show.

A precision belongs to an operator. It is inferred only from evidence that the reference does not
share, and that more than one operator gives. It loosens those operators and what follows them.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BFLOAT16, BY_NAME, FLOAT16
from opdiff.core.optypes import Trait, traits
from opdiff.core.precision import TF32
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.bits import fits, is_on_own_lattice, precision_in_bits
from opdiff.pairing.plan import Plan
from opdiff.pairing.upstream import loosened
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined
from opdiff.replay.rounding import EXACT, Nearest, NearestWeights

T = TypeVar("T")
_POLLED = 9  # operators that are asked; it bounds the cost


class Hidden(NamedTuple):
    precision: str
    ops: frozenset[str]  # those that show it, and all that follow them
    doubted: str | None = None  # the operator that alone suggests it

    def added_to(self, plan: Plan) -> Plan:
        inferred = dict.fromkeys(self.ops, self.precision)
        return replace(loosened(plan, self.ops, self.precision), inferred=inferred)


def hidden_precision(steps: Sequence[Step], replayer: Replayer) -> Hidden | None:
    """What the bits of the results show or, failing that, the own error of the products."""
    wide = [x for x in steps if x.reading and x.reading.row.precision == "float32"]
    if not (rough := [x for x in wide if _is_rough(x.reading)]):
        return None
    flow = replayer.flow
    # Where the run holds only one computed tensor, there can be no other witness.
    is_alone = sum(_is_computed(flow, x) for x in wide) <= 1
    needed = 1 if is_alone else thresholds.WITNESSES
    if precision := _in_bits(flow, rough, needed):
        return Hidden(precision, _showing(flow, rough, precision))
    products = [x for x in wide if x.traits & Trait.MATRIX]
    precision, witnesses = _in_products(products, replayer)
    if precision is None:
        return None
    # They share one matrix unit. Any such unit may use TF32, so that needs no second witness.
    ops = _showing(flow, rough, precision) if precision != TF32 else frozenset()
    ops |= flow.descendants(x.op.name for x in products)
    is_doubted = precision != TF32 and witnesses < needed
    return Hidden(precision, ops, products[0].op.name if is_doubted else None)


def polled(items: Sequence[T]) -> Sequence[T]:
    """A few of them, from all over the run."""
    return items[:: len(items) // _POLLED + 1]


def _is_rough(reading: Reading | None) -> bool:
    """Whether a tensor is further from its reference than one rounding of float32."""
    return bool(reading and reading.is_float and reading.levels.error > reading.tolerance.step)


def _is_computed(flow: Flow, step: Step) -> bool:
    """Whether it holds new values. A tensor of no known type that is exact counts as an input."""
    assert step.reading
    is_given = not flow.computes(step.op) or not (step.op.type or step.reading.stats.differing)
    return step.reading.is_float and not (is_given or _passes_on(flow, step))


def _passes_on(flow: Flow, step: Step) -> bool:
    """Whether it only hands on the values of a rough input, and their bits with them."""
    types = (step.op.type, *step.op.original_types, *(flow.graph.ops[x].type for x in step.span))
    keeps_values = all(traits(x) & (Trait.MOVES | Trait.KEEPS_VALUES) for x in types)
    return keeps_values and not step.products_in_span and any(map(_is_rough, step.inputs))


def _in_bits(flow: Flow, rough: Sequence[Step], needed: int) -> str | None:
    """The narrow type whose values most of the rough results hold."""
    asked = polled([x for x in rough if not _passes_on(flow, x)])
    votes = Counter(_vote(flow, x) for x in asked)
    for precision, count in votes.most_common(1):
        ops = min(count, len({x.op.name for x in asked}))  # one may have many outputs
        if count > len(asked) - count and ops >= needed:
            return precision
    return None


def _vote(flow: Flow, step: Step) -> str | None:
    assert step.reading
    row, stats = step.reading.row, step.reading.stats
    assert row.actual and row.reference
    # A compiled graph would show the quantiser's nodes.
    if flow.plan.is_bare and not stats.summarised and is_on_own_lattice(row.actual, row.reference):
        return "int8"
    return precision_in_bits(row.actual, row.reference, stats)


def _showing(flow: Flow, rough: Sequence[Step], precision: str) -> frozenset[str]:
    """The operators that bear out a precision that is known to be in use, and their followers."""
    found: set[str] = set()
    results = {name: list(x) for name, x in groupby(rough, lambda step: step.op.name)}
    for name in (op.name for op in flow.graph.order):
        if name in found or any(_shows(flow, x, precision) for x in results.get(name, ())):
            found.update((name, *flow.followers(name)))
    return frozenset(found)


def _shows(flow: Flow, step: Step, precision: str) -> bool:
    assert step.reading and step.reading.row.actual
    # The result of a product, or of a gap, need not show how the values before it were held.
    may_hide = step.traits & Trait.MATRIX or step.span or flow.has_unknown_inputs(step.op)
    if may_hide and _is_noise(step):
        return True
    if precision == "int8":
        return _vote(flow, step) == precision
    return fits(step.reading.row.actual, step.reading.stats, BY_NAME[precision])


def _is_noise(step: Step) -> bool:
    return step.levels.bias < thresholds.NOISE_BIAS * step.levels.error


def _in_products(products: Sequence[Step], replayer: Replayer) -> tuple[str | None, int]:
    """The type to which the matrix unit rounds its factors, and how many replays confirm it.

    Such a unit gives a result with all its digits, so the bits show nothing.
    """
    floats = (x for x in products if x.reading and x.reading.is_float)
    # Without the model, only a product that has both its factors can be replayed.
    known = [x for x in floats if replayer.model or (len(x.inputs) > 1 and not x.span)]
    replayed = [(x, own) for x in polled(known) if (own := replayer.sample(x))]
    votes = Counter(_is_bfloat16(*each) for each in replayed)
    if votes[True] > votes[False]:
        return BFLOAT16.name, votes[True]
    # The error of a product whose inputs were exact is its own.
    first = [x for x in products if x.inherited.error < thresholds.FLOAT32_STEP]
    least = min((x.levels.error for x in first), default=0.0)
    most_in_tf32 = thresholds.FLOORS * FLOAT16.roundoff
    is_as_bfloat16 = thresholds.BFLOAT16_PRODUCT < least < BFLOAT16.roundoff
    if products[1:] and not replayed and is_as_bfloat16 and all(map(_is_noise, first)):
        return BFLOAT16.name, 0
    errors = [*(own.error for _, own in replayed), *(x.levels.error for x in first)]
    return TF32 if any(thresholds.FLOAT32_STEP < x < most_in_tf32 for x in errors) else None, 0


def _is_bfloat16(step: Step, own: OwnError) -> bool | None:
    """Whether rounding its factors brings the replay nearer. It would add to any other error.

    None if that rounding hardly shows in this result, or if other error could mimic it by chance.
    """
    assert step.reading and step.reading.row.actual
    box, size = own.replay.sample(own.weight.worst), np.linalg.norm
    with suppress(Declined):
        actual = boxes.read(step.reading.row.actual, box)
        exact, rounded = (own.replay.run(box, x) for x in (EXACT, Nearest(BFLOAT16.roundoff)))
        before, after = size(actual - exact), size(actual - rounded)
        chance = thresholds.CHANCE * min(before, after) / math.sqrt(exact.size)
        if size(rounded - exact) > max(FLOAT16.roundoff * size(exact), chance):
            # Weights that were only stored in bfloat16 are a habit, and say nothing of the unit.
            stored = own.replay.run(box, NearestWeights(BFLOAT16.roundoff))
            return bool(after < before and after <= size(actual - stored))
    return None
