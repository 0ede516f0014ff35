"""A run whose files are float32, although the device computed in a narrower type."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from opdiff.core import thresholds
from opdiff.core.dtypes import BFLOAT16, FLOAT16
from opdiff.core.optypes import Trait
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.precision import precision_in_bits
from opdiff.diagnosis.replaying import Replayer
from opdiff.diagnosis.steps import Step

T = TypeVar("T")
_WITNESSES = 9  # tensors that are asked
_FEWEST = 3  # operators that must err alike, lest one fault pass for the precision


class Hidden(NamedTuple):
    precision: str
    doubted: str | None = None  # the operator that alone suggests it


def hidden_precision(steps: Sequence[Step], replayer: Replayer) -> Hidden | None:
    wide = [(x, x.reading) for x in steps if x.reading and x.reading.row.precision == "float32"]
    rough = [reading for _, reading in wide if reading.levels.error > reading.tolerance.step]
    if not rough:
        return None
    votes = Counter(map(_in_bits, _spread(rough)))
    ((precision, count),) = votes.most_common(1)
    if precision and 2 * count > votes.total():
        return Hidden(precision)
    return _in_products([step for step, _ in wide if step.traits & Trait.MATRIX], replayer)


def _in_bits(reading: Reading) -> str | None:
    assert reading.row.actual
    return precision_in_bits(reading.row.actual, reading.stats)


def _in_products(products: Sequence[Step], replayer: Replayer) -> Hidden | None:
    """A matrix unit may round its inputs to bfloat16, and give a result with all its digits."""
    if len(products) < _FEWEST:
        return None
    known = [x for x in products if replayer.model or len(x.inputs) > 1]  # it has both factors
    errors = [own.error for step in _spread(known) if (own := replayer.sample(step))]
    if is_sure := len(errors) >= _FEWEST:
        error = sorted(errors)[(len(errors) - 1) // 2]
    else:  # the error of a product whose inputs were exact is its own
        first = [x for x in products if x.inherited.error < FLOAT16.roundoff]
        error = min((x.levels.error for x in first), default=0.0)
        if any(2 * x.levels.bias > x.levels.error for x in first):
            return None
    # TF32 explains about one step of float16, and is always allowed for.
    if not 2 * FLOAT16.roundoff < error < thresholds.FLOORS * BFLOAT16.roundoff / 2:
        return None
    return Hidden(BFLOAT16.name, None if is_sure else products[0].op.name)


def _spread(items: Sequence[T]) -> Sequence[T]:
    return items[:: len(items) // _WITNESSES + 1]
