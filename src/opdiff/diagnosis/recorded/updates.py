"""Each weight's update, against the one that its own gradient and optimiser state call for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import Array, DType
from opdiff.core.graph import Op
from opdiff.core.messages import Message, sentences
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.diagnosis.recorded import settings
from opdiff.diagnosis.ruling import Symptom
from opdiff.formats import calls
from opdiff.metrics.updates import UpdateError, due_update, lost_share, weigh_update

_SAMPLE = 1 << 12  # elements of each weight; the whole weight is still compared as a tensor


class _Update(NamedTuple):
    """A sample of one weight's tensors around one step."""

    before: Array
    after: Array
    gradient: Array
    state: Mapping[str, Array]
    stored: DType
    computed: DType
    size: int

    def weighed(self, due: Array) -> UpdateError:
        return weigh_update(self.before, self.after, due, self.stored, self.computed)

    def by_formula(self, chosen: Mapping[str, Any]) -> UpdateError | None:
        due = due_update(chosen, self.before, self.gradient, self.state)
        return None if due is None else self.weighed(due)


class _Judged(NamedTuple):
    name: str
    ours: UpdateError
    theirs: UpdateError
    is_wrong: bool
    update: _Update


def updates_of(run: Run) -> dict[str, Op]:
    return {x.name: x for x in run.graph.order if x.type == calls.UPDATE} if run.graph else {}


def faults(actual: Run, reference: Run) -> tuple[tuple[str, Symptom] | None, str]:
    """What is wrong with the step's updates, with the first operator to show it; and a note."""
    ours, theirs = updates_of(actual), updates_of(reference)
    pairs = [(op, theirs[name]) for name, op in ours.items() if name in theirs]
    if other := [(x.name, d) for x, y in pairs if (d := settings.of_optimiser(x.attrs, y.attrs))]:
        phrases = list(dict.fromkeys(phrase for _, each in other for phrase in each))
        said = Message("training.optimiser_settings", settings=phrases, count=len(other))
        return (other[0][0], Symptom("setting", said)), ""
    judged = list(_judged(actual, reference, pairs))
    if wrong := [each for each in judged if each.is_wrong]:
        name, found = wrong[0][:2]
        words = sentences(
            Message("training.wrong_update", error=found.error, floors=found.floors),
            Message("training.in_weights", count=len(wrong), total=len(judged)),
        )
        return (name, Symptom("update", words, found.error)), ""
    return _lost(judged)


def _judged(actual: Run, reference: Run, pairs: Sequence[tuple[Op, Op]]) -> Iterator[_Judged]:
    for op, twin in pairs:
        ours, theirs = _sampled(actual, op), _sampled(reference, twin)
        if not (ours and theirs and ours.before.shape == theirs.before.shape):
            continue
        # A formula accuses nobody unless it gives the reference's update.
        confirmed = theirs.by_formula(twin.attrs)
        is_known = confirmed and confirmed.floors <= thresholds.FLOORS and "lr" in op.attrs
        chosen = {**twin.attrs, **op.attrs, "optimizer": twin.attrs.get("optimizer")}
        found = ours.by_formula(chosen) if theirs.state.keys() <= ours.state.keys() else None
        if is_known and confirmed and found:
            yield _Judged(op.name, found, confirmed, found.floors > thresholds.CERTAIN_FLOORS, ours)
        else:
            due = theirs.after - theirs.before
            found = ours.weighed(due)
            is_wrong = found.floors > thresholds.CERTAIN_FLOORS and _is_unlike(ours, theirs)
            yield _Judged(op.name, found, theirs.weighed(due), is_wrong, ours)


def _is_unlike(ours: _Update, theirs: _Update) -> bool:
    """Whether like gradients gave an update of another size, or in the other direction.

    An optimiser may turn a gradient's noise into whole steps, so nothing finer can be asked.
    """
    norm = np.linalg.norm
    if norm(ours.gradient - theirs.gradient) >= thresholds.GROSS * norm(theirs.gradient):
        return False
    moved, due = ours.after - ours.before, theirs.after - theirs.before
    rounding = max(ours.stored.roundoff, theirs.stored.roundoff) * norm(ours.before)
    allowed = thresholds.GRADIENT_GAIN * thresholds.by_chance(due.size) * norm(due) + rounding
    is_reversed = np.vdot(moved, due) < -thresholds.GAIN_COSINE * norm(moved) * norm(due)
    return bool(abs(norm(moved) - norm(due)) > allowed or is_reversed)


def _lost(judged: Sequence[_Judged]) -> tuple[tuple[str, Symptom] | None, str]:
    """Most of the step is a fault, unless the reference loses it too. Less is worth a note."""
    stuck = [each for each in judged if each.ours.lost > thresholds.MAJORITY]
    if not stuck:
        return None, ""
    ours = lost_share([(each.ours, each.update.size) for each in judged])
    theirs = lost_share([(each.theirs, each.update.size) for each in judged])
    names, dtype = [each.name for each in stuck], stuck[0].update.stored.name
    words = Message("training.lost", share=ours, dtype=dtype, theirs=theirs, names=names)
    if ours - theirs > thresholds.MAJORITY:
        return (names[0], Symptom("lost_update", words, ours)), ""
    return None, sentences(words, Message("advice.lost_update"))


def _sampled(run: Run, op: Op) -> _Update | None:
    """None if a tensor is missing, or holds NaN, which the comparison of tensors shows."""
    records = (run.find(name) for name in (op.name, *(port.op for port in op.inputs)))
    tensors = [x for each in records if each and isinstance(x := each.outputs.get(0), Tensor)]
    if len(tensors) != len(op.inputs) + 1 or len(tensors) < 3:
        return None
    shape = tensors[0].shape
    names = ["after", "before", "gradient", *(x.op.rpartition(".")[2] for x in op.inputs[2:])]
    alike = {
        name: x
        for name, x in zip(names, tensors, strict=True)
        if x.shape == shape and x.size and x.dtype.kind == "float"
    }
    box = boxes.sample(shape, (0,) * len(shape), _SAMPLE)
    found = {k: boxes.read(View(x, x.recipe()), box).astype(np.float64) for k, x in alike.items()}
    if not (found.keys() >= set(names[:3]) and all(np.isfinite(x).all() for x in found.values())):
        return None
    after, before, gradient = map(found.pop, names[:3])
    computed = max((x.dtype for x in alike.values()), key=lambda dtype: dtype.roundoff)
    return _Update(before, after, gradient, found, tensors[0].dtype, computed, math.prod(shape))
