"""A run whose files are float32, although the device computed in a narrower type."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import BFLOAT16, FLOAT16
from opdiff.core.optypes import Trait
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.bits import precision_in_bits
from opdiff.diagnosis.tolerance.code_noise import is_on_lattice
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined
from opdiff.replay.rounding import EXACT, Nearest

T = TypeVar("T")
_WITNESSES = 9  # tensors that are asked
TF32 = "TF32"


class Hidden(NamedTuple):
    precision: str
    doubted: str | None = None  # the operator that alone suggests it

    def added_to(self, settings: Settings) -> Settings:
        if self.precision == TF32:
            return settings._replace(has_tf32=True)
        return settings._replace(precision=self.precision)


def hidden_precision(steps: Sequence[Step], replayer: Replayer) -> Hidden | None:
    wide = [(x, x.reading) for x in steps if x.reading and x.reading.row.precision == "float32"]
    rough = [x for _, x in wide if x.is_float and x.levels.error > x.tolerance.step]
    if not rough:
        return None
    is_bare = replayer.flow.plan.edges_guessed  # a graph would show the quantiser's nodes
    votes = Counter(_in_bits(x, is_bare) for x in _spread(rough))
    ((precision, count),) = votes.most_common(1)
    if precision and 2 * count > votes.total():
        return Hidden(precision)
    return _in_products([step for step, _ in wide if step.traits & Trait.MATRIX], replayer)


def _in_bits(reading: Reading, is_bare: bool) -> str | None:
    assert reading.row.actual
    if is_bare and not reading.stats.summarised and is_on_lattice(reading.row):
        return "int8"
    return precision_in_bits(reading.row.actual, reading.stats)


def _in_products(products: Sequence[Step], replayer: Replayer) -> Hidden | None:
    """A matrix unit may round what it reads, and give a result with all its digits."""
    floats = (x for x in products if x.reading and x.reading.is_float)
    # Without the model, only a product that has both its factors can be replayed.
    known = [x for x in floats if replayer.model or (len(x.inputs) > 1 and not x.span)]
    replayed = [(x, own) for x in _spread(known) if (own := replayer.sample(x))]
    tf32 = thresholds.FLOORS * FLOAT16.roundoff
    votes = Counter(_is_bfloat16(*each) for each in replayed)
    if votes[True] > votes[False]:
        return Hidden(BFLOAT16.name)
    # The error of a product whose inputs were exact is its own.
    first = [x for x in products if x.inherited.error < thresholds.FLOAT32_STEP]
    is_noise = all(2 * x.levels.bias < x.levels.error for x in first)
    least = min((x.levels.error for x in first), default=0.0)
    if products[1:] and not replayed and is_noise and tf32 < 2 * least < 2 * BFLOAT16.roundoff:
        return Hidden(BFLOAT16.name, first[0].op.name)
    errors = [*(own.error for _, own in replayed), *(x.levels.error for x in first)]
    return Hidden(TF32) if any(thresholds.FLOAT32_STEP < x < tf32 for x in errors) else None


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
        chance = thresholds.CLEARLY * min(before, after) / math.sqrt(exact.size)
        if size(rounded - exact) > max(FLOAT16.roundoff * size(exact), chance):
            return bool(after < before)
    return None


def _spread(items: Sequence[T]) -> Sequence[T]:
    return items[:: len(items) // _WITNESSES + 1]
