"""The order in which the questions are put to one wrong tensor."""

from __future__ import annotations

from collections.abc import Iterable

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

# These have a few numbers to fit at most, so they can bear out a marginal accusation.
SIMPLE: tuple[Question, ...] = (
    places.other_dtype,
    ranges.overflow,
    ranges.underflow,
    weights.dumped,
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
    regression.along_axes,
    grid.fewer_bits,
    functions.some_inputs,
    functions.another_curve,
)
_SYMPTOMS = ("tail", "range", "spikes", "nan")


def ask(*probes: Probe) -> Explanation | None:
    """The probes hold the same values, and each allows more noise than the one before."""
    found, probe = _first(explain(x, SIMPLE) for x in probes), probes[0]
    # Zeros are a sum with no terms, and a copy of any other zeros: they show nothing more.
    if found and not (found.cause in _SYMPTOMS and probe.actual[probe.wrong].any()):
        return found
    general = _first(
        explain(x, [question]) for x in probes[: 1 if found else None] for question in GENERAL
    )
    return general._replace(is_fitted=not found or found.cause == "spikes") if general else found


def _first(answers: Iterable[Explanation | None]) -> Explanation | None:
    return next(filter(None, answers), None)
