"""Memory that changed between an operator's writing it and another's reading it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Symptom
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.metrics.copies import same_bytes
from opdiff.metrics.measure import measure

_ByPlace = dict[tuple[int, int], list[Tensor]]  # by address and size

_SAMPLE = 1 << 12
_CHUNK = 1 << 22


def overwritten_inputs(flow: Flow) -> Iterator[tuple[int, Symptom]]:
    """For each changed tensor: its first reader's row, and what changed."""
    changed = [i for i, x in enumerate(flow.outcomes) if x.is_copy is False and not x.damage]
    reported = set()
    results = cache(partial(_results_by_place, flow))
    for number in sorted(changed, key=lambda i: flow.position[flow.rows[i].op]):
        row = flow.plan.rows[number]  # with its producer, even if that is only a guess
        if row.port is None or row.port in reported or row.port not in flow.witness:
            continue
        source = flow.rows[flow.witness[row.port]]
        if source.direction != "output" or not source.actual or not row.actual:
            continue
        if traits(flow.graph.ops[source.op].type) & Trait.BY_REFERENCE:
            continue
        if _is_in_place(row.actual.tensor, results(row.op)):
            continue
        if source.actual.tensor.shape != row.actual.tensor.shape and not row.actual.recipe.is_plain:
            continue
        stats = measure(View(row.actual.tensor, source.actual.recipe), source.actual)
        # Padding may hold anything. Faint differences all over come from two different steps.
        is_faint = judge(stats, flow.tolerances[source.precision]) is None
        if not stats.differing or (
            is_faint and stats.differing > thresholds.ALL_OVER * stats.count
        ):
            continue
        first, last = _changed_bytes(source.actual, row.actual)
        if flow.plan.edges_guessed and not _is_same_tensor(source.actual, last - first):
            continue
        reported.add(row.port)
        evidence = Message(
            "finding.overwritten", slot=row.slot, op=source.op, wrong=stats.differing,
            count=stats.count, first=first, last=last,
        )  # fmt: skip
        yield number, Symptom("overwritten", evidence, Levels.of(stats).error)


def _is_same_tensor(written: View, changed_bytes: int) -> bool:
    """Whether a reader at the same address really read this tensor.

    Addresses are reused. Only varied values that are mostly still there prove the link.
    """
    if changed_bytes > thresholds.MAJORITY * written.tensor.nbytes:
        return False
    part = boxes.read(written, boxes.sample(written.shape, (0,) * len(written.shape), _SAMPLE))
    return np.unique(part).size > thresholds.VARIED_VALUES  # masks and counters look alike


def _is_in_place(copy: Tensor, results: _ByPlace) -> bool:
    """Whether the operator wrote one of its results over this input.

    A device dumps after the operator ran, so an input that is also its output has changed.
    """
    alike = results.get((copy.address, copy.nbytes), [])
    return bool(copy.address) and any(same_bytes(copy, alike))


def _results_by_place(flow: Flow, op: str) -> _ByPlace:
    found: _ByPlace = {}
    for port in flow.ports.get(op, ()):
        if view := flow.rows[flow.witness[port]].actual:
            found.setdefault((view.tensor.address, view.tensor.nbytes), []).append(view.tensor)
    return found


def _changed_bytes(written: View, read: View) -> tuple[int, int]:
    places: list[int] = []
    size = written.tensor.nbytes
    with written.tensor.open() as ours, read.tensor.open() as theirs:
        for start in range(0, size, _CHUNK):
            before, after = np.empty((2, min(_CHUNK, size - start)), np.uint8)
            written.tensor.read_into(ours, start, before.data)
            read.tensor.read_into(theirs, start, after.data)
            if (differs := before != after).any():
                places += [
                    start + differs.argmax(),
                    start + differs.size - 1 - differs[::-1].argmax(),
                ]
    return int(min(places, default=0)), int(max(places, default=0))
