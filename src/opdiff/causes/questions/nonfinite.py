"""NaN and inf that should not be there: where they were born, and what should have stopped them."""

import math
from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE, Guess, Probe
from opdiff.causes.questions.regions import partial_block
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View


def first_nan(probe: Probe) -> Iterator[Guess]:
    new = ~np.isfinite(probe.actual) & np.isfinite(probe.expected)
    if not (count := np.count_nonzero(new)):
        return
    cause, origin = _origin(probe, new)
    undoing = Message("evidence.not_finite", count=count, index=probe.first(new), origin=origin)
    yield Guess(cause, undoing, probe.setting_aside(new))


def _origin(probe: Probe, new: Array) -> tuple[str, str]:
    if any(_has_dirty_padding(x.actual) for x in probe.inputs):
        return "dirty_padding", Message("evidence.from_padding")
    if probe.nan_maker:
        return "leak", Message("evidence.from_input", op=probe.nan_maker)
    if block := partial_block(probe, new, is_filled=True):
        return "dirty_padding", Message("evidence.fills", part=block)
    start = int(new.argmax())
    if probe.is_whole and 0 < start < new.size - 1 and new.reshape(-1)[start:].all():
        return "tail", Message("evidence.fills", part=Message("evidence.the_end"))
    return "nan", foreign_memory(probe) or Message("evidence.born_here")


def foreign_memory(probe: Probe) -> str:
    """Says so if the operator holds NaN that it cannot have made of its inputs."""
    if not probe.own or probe.nan_maker or not np.isnan(probe.actual[probe.wrong]).any():
        return ""
    kind, limit = probe.own.replay.traits, probe.narrow_type.largest / thresholds.NEAR_LIMIT
    is_plain = kind & (Trait.MATRIX | Trait.MOVES) and not kind & Trait.APPROXIMATED
    return Message("evidence.foreign") if is_plain and np.abs(probe.expected).max() < limit else ""


def _has_dirty_padding(source: View) -> bool:
    padding = source.tensor.size - math.prod(source.shape)
    if not padding or source.tensor.size > LARGEST_WHOLE:
        return False
    stored = source.tensor.stored()
    return not np.isfinite(stored).all() and bool(np.isfinite(source.recipe.unpack(stored)).all())
