"""The order in which the questions are put to one wrong tensor."""

from __future__ import annotations

import itertools

from opdiff.causes.probe import Probe, Question
from opdiff.causes.questions import (
    functions,
    grid,
    nonfinite,
    places,
    ranges,
    regions,
    regression,
    terms,
    variants,
    weights,
)
from opdiff.causes.search import Explanation, explain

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
    regression.one_pass_variance,
    nonfinite.first_nan,
    regions.region,
    grid.even_grid,
    functions.line_per_channel,
)
# These are asked only while no cause says why. The first that answers is kept.
GENERAL: tuple[Question, ...] = (
    places.strides,
    regression.softmax_axes,
    terms.other_terms,
    terms.applied_twice,
    functions.one_step_more_or_less,
    regression.on_inputs,
)
# These have so much freedom that a sound kernel's error might fit too. They are no witnesses.
FITTED: tuple[Question, ...] = (
    regression.along_axes,
    grid.fewer_bits,
    functions.some_inputs,
    functions.another_curve,
)
SYMPTOMS = ("tail", "range", "spikes", "nan")


def ask(*probes: Probe, is_brief: bool = False) -> Explanation | None:
    """The probes hold the same values, and each allows more noise than the one before.

    If `is_brief`, only the simple questions that need no replay are asked.
    """
    simple = [x for x in SIMPLE if not (is_brief and x is variants.other_meaning)]
    found, probe = next(filter(None, (explain(x, simple) for x in probes)), None), probes[0]
    # Zeros are a sum with no terms, and a copy of any other zeros: they show nothing more.
    if is_brief or (found and not (found.cause in SYMPTOMS and probe.actual[probe.wrong].any())):
        return found
    if probe.actual.min() == probe.actual.max():
        return found  # many changes make a result constant, so it is evidence for none of them
    for each, question in itertools.product(probes[: 1 if found else None], GENERAL + FITTED):
        if answer := explain(each, [question]):
            has_witness = found and found.cause != "spikes"
            return answer._replace(is_fitted=question in FITTED and not has_witness)
    return found
