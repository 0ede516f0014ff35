"""The one judge of a model's output. Every command that gives a verdict asks `judge_output`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.quality import OutputKind, OutputQuality, combined
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis.outputs import kinds
from opdiff.diagnosis.outputs.reading import hidden_harm
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.diagnosis.tolerance.settings import Tolerance
from opdiff.metrics.measure import measure

Pair = tuple[View, View]  # the actual values, then the reference's


class Output(NamedTuple):
    """What is known of an output, apart from its values."""

    names: Sequence[str] = ("",)  # reports use the first
    types: Sequence[str] = ()  # of the operator that made it
    kind: OutputKind | None = None  # only if the user stated it


class Assessment(NamedTuple):
    spoiled: str | None  # why a user cannot rely on it
    quality: OutputQuality | None = None  # its changed classes, lost boxes or least cosine
    stats: Stats | None = None  # of all the samples; None if their shapes differ


def judge_output(
    samples: Sequence[Pair],
    tolerance: Tolerance,
    output: Output = Output(),  # noqa: B008
    *,
    stats: Stats | None = None,
    with_quality: bool = False,
) -> Assessment:
    """Judge one output, over one or more samples, as its user reads it.

    Give `stats` if they are already measured. The quality needs the whole values in memory, so it
    is measured only `with_quality`, or where it can decide.
    """
    is_quantised = tolerance.precision == "int8"
    # Only int8's tolerance is wide enough to pass changed decisions. A stated kind asks for them.
    counts_decisions = is_quantised or output.kind is not None
    has_values = not (stats and stats.summarised)
    is_measured = has_values and (with_quality or counts_decisions)
    quality = _quality(samples, output) if is_measured else None
    decisions = kinds.spoiled(quality) if counts_decisions else None
    are_boxes = output.kind == "boxes"
    if any(ours.shape != theirs.shape for ours, theirs in samples):
        return Assessment(decisions if are_boxes else Message("emulation.shape_changes"), quality)

    actual, reference = _joined(samples)
    stats = stats or measure(actual, reference)
    is_exact = {side.tensor.dtype.kind for side in (actual, reference)} <= {"int", "bool"}
    whole = judge(stats, tolerance, is_exact)
    if whole and are_boxes and not stats.nonfinite_mismatches:  # they may come in any order
        return Assessment(decisions, quality, stats)
    reason = (
        decisions
        or (_int8_error(stats, quality, tolerance) if is_quantised and has_values else None)
        or whole
        or hidden_harm(actual, reference, stats, tolerance)
    )
    return Assessment(reason, quality, stats)


def _quality(samples: Sequence[Pair], output: Output) -> OutputQuality | None:
    kind, found = output.kind, {}
    for number, (ours, theirs) in enumerate(samples):
        reference = theirs.read()
        kind = kind or kinds.inferred_kind(reference, output.types, output.names)
        if kind == "values":
            break
        if quality := kinds.quality_of(output.names[0], kind, ours.read(), reference):
            found[number] = quality
    return combined(list(found.values()), list(found)) if found else None


def _int8_error(stats: Stats, quality: OutputQuality | None, tolerance: Tolerance) -> str | None:
    """Hold an int8 model's output to a tighter limit than its inner tensors."""
    if tolerance.error != thresholds.INT8_TOLERANCE:  # the user set another
        return None
    # Softmax turns a small absolute error into a large relative one, and its decisions were judged.
    values = stats.reference
    if quality and quality.kind != "embedding" and 0 <= values.min <= values.max <= 1:
        return None
    error, allowed = (stats.unmasked or stats).relative_error, thresholds.INT8_RESULT_TOLERANCE
    return Message("judge.error", error=error, allowed=allowed) if (error or 0) > allowed else None


def _joined(samples: Sequence[Pair]) -> Pair:
    """All the samples as one batch."""
    if len(samples) == 1:
        return samples[0]
    ours, theirs = ([x.read() for x in side] for side in zip(*samples, strict=True))
    return View.of(_batch(ours)), View.of(_batch(theirs))


def _batch(arrays: Sequence[Array]) -> Array:
    is_alike = len({each.shape[1:] for each in arrays}) == 1
    return np.concatenate([np.atleast_1d(each) if is_alike else each.ravel() for each in arrays])
