"""The order in which the questions are put to one wrong tensor."""

from __future__ import annotations

import itertools
from functools import partial

from opdiff.causes.probe import Probe, Question
from opdiff.causes.questions import (
    functions,
    grid,
    index_maps,
    nonfinite,
    places,
    ranges,
    regions,
    regression,
    statistics,
    sums,
    terms,
    variants,
    weights,
)
from opdiff.causes.search import Explanation, explain
from opdiff.core import boxes
from opdiff.core.messages import Message

# All of these are asked, and the answer that leaves the least error is kept.
SIMPLE: tuple[Question, ...] = (
    places.other_dtype,
    ranges.overflow,
    ranges.underflow,
    weights.dumped,
    weights.out_of_range,
    places.known_layouts,
    ranges.range_inside,
    functions.clipping,
    functions.one_sided,
    functions.line,
    variants.other_meaning,
    places.slices,
    ranges.tiny_inputs,
    statistics.one_pass_variance,
    nonfinite.first_nan,
    regions.region,
    grid.even_grid,
    functions.line_per_channel,
)
# These are asked only while no cause says why. The first that answers is kept.
GENERAL: tuple[Question, ...] = (
    places.strides,
    places.shifted,
    statistics.softmax_axes,
    sums.weighted_terms,
    functions.one_step_more_or_less,
    regression.on_inputs,
    terms.applied_twice,
    terms.other_terms,
    index_maps.other_places,
)
# These have so much freedom that a sound kernel's error might fit too. They are no witnesses.
FITTED: tuple[Question, ...] = (
    statistics.other_statistics,
    regression.along_axes,
    grid.fewer_bits,
    functions.some_inputs,
    functions.another_curve,
)
# These would fit a wrong place too, or say only where. They are asked if nothing else answers.
LAST: tuple[Question, ...] = (
    index_maps.solved_places,
    places.any_order,
    places.other_elements,
    statistics.shared_number,
    regression.on_inputs_where_wrong,
    regression.on_earlier_tensors,
    regression.on_right_results,
    weights.solved,
    regions.tiles,
)
# These are put to a few elements, or to a few whole rows. That bounds their cost.
_FEW, _ROWS = partial(boxes.sample, budget=1 << 9), partial(boxes.slab, budget=1 << 15)
_BLOCK = partial(boxes.sample, budget=1 << 13)
_PARTS = {
    sums.weighted_terms: _FEW,
    statistics.other_statistics: _ROWS,
    statistics.shared_number: _ROWS,
    places.other_elements: _ROWS,
    regression.on_inputs_where_wrong: _ROWS,
    regression.on_earlier_tensors: _BLOCK,
    regression.on_right_results: _BLOCK,
}
SYMPTOMS = ("tail", "range", "spikes", "nan")


def ask(*probes: Probe, is_brief: bool = False) -> Explanation | None:
    """The probes hold the same values, and each allows more noise than the one before.

    If `is_brief`, only the simple questions that need no replay are asked.
    """
    simple = [x for x in SIMPLE if not (is_brief and x is variants.other_meaning)]
    found, probe = next(filter(None, (explain(x, simple) for x in probes)), None), probes[0]
    if is_brief:
        return found
    if found and (found.cause == "channel" or not found.is_final):
        misread = (explain(probe, [x]) for x in (regression.on_inputs, index_maps.other_places))
        return next(filter(None, misread), found)
    # Zeros are a sum with no terms, and a copy of any other zeros: they show nothing more.
    if found and not (found.cause in SYMPTOMS and probe.actual[probe.wrong].any()):
        return found
    if probe.actual.min() == probe.actual.max():
        return found  # many changes make a result constant, so it is evidence for none of them
    questions = GENERAL + FITTED + (() if found and found.cause != "nan" else LAST)
    for each, question in itertools.product(probes[: 1 if found else None], questions):
        if answer := _answer(each, question):
            has_witness = found and found.cause != "spikes"
            return answer._replace(is_fitted=question not in GENERAL and not has_witness)
    return found


def _answer(probe: Probe, question: Question) -> Explanation | None:
    part = probe.part(_PARTS[question]) if question in _PARTS else probe
    answer = explain(part, [question])
    if answer and part is not probe:
        said = Message("evidence.around_worst", count=part.actual.size, said=answer.evidence)
        return answer._replace(evidence=said)
    return answer
