"""Culprits that compute what `onnx.reference` does, where onnxruntime computes something else."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from opdiff.core import boxes
from opdiff.core.messages import Message, sentences
from opdiff.diagnosis.culprits import PRECISION_CAUSES, Culprit
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Flow
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model

# Of all culprits together: elements of their results, and what it costs to ask at all.
_MOST_WORK, _WORK_OF_ASKING = 1 << 23, 1 << 17


def with_two_readings(
    culprits: Sequence[Culprit], flow: Flow, model: Model | None
) -> Iterator[Culprit]:
    """The same culprits. Those that the second reading explains have that as their cause."""
    work = 0
    for culprit in culprits:
        if model and model.is_onnx and work < _MOST_WORK:
            with suppress(Declined):
                culprit, cost = _reread(culprit, flow, model)
                work += cost
        yield culprit


def _reread(culprit: Culprit, flow: Flow, model: Model) -> tuple[Culprit, int]:
    """The culprit, perhaps with another cause, and the work that it took. Raises Declined."""
    from opdiff.replay.variants.readings import by_second_reading, one_plane
    from opdiff.replay.variants.search import left_by

    ruling, whole = culprit.ruling, flow.rows[culprit.row].actual
    # The evaluator may overflow just as the device does, and that is no reading of the standard.
    if not (ruling and whole) or culprit.finding.cause in PRECISION_CAUSES:
        return culprit, 0
    if (own := ruling.own) and own.weight.is_wrong and not own.broken_rule:
        program, known, centre = own.replay.found(), own.arithmetic, own.weight.worst
    elif culprit.finding.cause == "shape":
        step = ruling.step
        program, centre = model.replay(Replayer(flow, model).site(step)), (0,) * len(whole.shape)
        known = flow.own_tolerance(step.port).arithmetic(whole.tensor.dtype, program.traits)
    else:
        return culprit, 0
    program, view = one_plane(program, whole, centre)
    box = program.sample(centre)
    size = math.prod(boxes.extents(box))
    # An operator that is wrong by onnxruntime is excused only by a reading that ONNX vouches for.
    second = by_second_reading(program, must_be_tested=True)
    if not second or not 0 < size <= _MOST_WORK:
        return culprit, 0
    if (left := left_by(second, program, view, known, box)) is not None:
        said, share = Message("readings.two", error=left), size / math.prod(whole.shape)
        said = said if share == 1 else Message("finding.in_part", share=share, said=said)
        culprit = culprit.with_cause("two_readings", sentences(said, _difference(culprit)))
    return culprit, size + _WORK_OF_ASKING


def _difference(culprit: Culprit) -> str:
    """How the readings differ, if a variant showed it."""
    finding = culprit.finding
    return finding.evidence if finding.cause in ("variant", "resize_mode", "shape") else ""
