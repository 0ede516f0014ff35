"""Where to replay a second sample: in a slice whose error stands out from its tensor's.

The first sample lies around the worst element. A fault in a faint channel, row or column is not
there, as the noise of larger values hides it. Measuring has already found that slice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.levels import NEGLIGIBLE

# A healthy network has many uneven slices, so these bound what a run spends on them.
_MOST_LOOKS = 3
_MOST_SEARCHED = 1 << 23  # elements of the tensors in which a slice is read, after the first


def second_looks(steps: Sequence[Step]) -> Iterator[tuple[Step, tuple[int, ...]]]:
    """The steps whose worst slices stand out the most, each with that slice's worst place.

    A gross error in one part can pass for error all over, which is sampled at its start. So a
    step that newly diverges also gets a look at its worst element.
    """
    for step in (x for x in steps if x.diverges and not x.has_diverging_input):
        if step.reading and (worst := step.reading.stats.worst_element):
            yield step, worst.index
    odd = sorted(filter(_has_odd_slice, steps), key=_promise, reverse=True)
    left = _MOST_SEARCHED
    for rank, step in enumerate(odd[:_MOST_LOOKS]):
        assert step.reading
        size = math.prod(step.reading.shape) if rank else 0
        if size <= left:
            left -= size
            yield step, _worst_in_slice(step.reading)


def _has_odd_slice(step: Step) -> bool:
    if not (step.reading and (part := step.reading.stats.worst_dense_slice)):
        return False
    reference, shape = step.reading.row.reference, step.reading.shape
    if not (reference and reference.shape == shape and part.axis < len(shape)):
        return False
    usual = step.levels.error * thresholds.by_chance(part.count)
    return step.levels.slice > thresholds.ODD_SLICE * usual


def _promise(step: Step) -> float:
    """How likely a slice is to hide a fault: more so if its error is new, and if it is faint."""
    assert step.reading and step.reading.stats.worst_dense_slice
    stats, part = step.reading.stats, step.reading.stats.worst_dense_slice
    novelty = step.levels.slice / max(step.levels.error, step.inherited.slice, NEGLIGIBLE)
    return novelty * stats.reference.rms / max(part.reference_rms, NEGLIGIBLE)


def _worst_in_slice(reading: Reading) -> tuple[int, ...]:
    part, row, shape = reading.stats.worst_dense_slice, reading.row, reading.shape
    assert part and row.actual and row.reference
    axis, cut, found = part.axis, slice(part.index, part.index + 1), []
    for slab in boxes.slabs((*shape[:axis], 1, *shape[axis + 1 :]), boxes.BOX_ELEMENTS):
        box = (*slab[:axis], cut, *slab[axis + 1 :])
        with np.errstate(all="ignore"):
            ours, theirs = (boxes.read(x, box).astype(float) for x in (row.actual, row.reference))
            errors = np.nan_to_num(np.abs(ours - theirs))
        within = np.unravel_index(errors.argmax(), errors.shape)
        found.append((errors[within], tuple(np.add(boxes.origin(box), within).tolist())))
    return max(found)[1]
