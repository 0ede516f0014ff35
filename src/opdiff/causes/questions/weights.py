"""The weights that the device holds, beside the model's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE, Guess, Probe, sampled
from opdiff.causes.questions import functions, grid, places, ranges, regions
from opdiff.causes.search import explain
from opdiff.core import boxes, thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message, sentences
from opdiff.core.view import View
from opdiff.diagnosis.tolerance.levels import Levels, capped
from opdiff.replay.variants.arithmetic import windows

_MOST_PAIRINGS = 8  # of dumped weights with the model's; it bounds the cost
_MOST_WORK = 1 << 26  # products, to solve for one weight
_QUESTIONS = (
    ranges.overflow,
    ranges.underflow,
    places.known_layouts,
    places.slices,
    functions.clipping,
    functions.line,
    places.strides,
    regions.region,
    grid.even_grid,
    grid.fewer_bits,
    functions.line_per_channel,
)


def difference(actual: Array, expected: Array, noise: Levels) -> str:
    """How far one weight is from another, and what the questions find between them."""
    if actual.size == 1:
        return Message("evidence.other_number", actual=actual.item(), expected=expected.item())
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    said = Message("evidence.weight_off", error=capped(float(np.nan_to_num(error, nan=np.inf))))
    where = ""
    # A kernel may keep a matrix transposed, and its loops then count from that.
    for is_turned in (False, True)[: 1 + (actual.ndim == 2)]:
        ours, theirs = (
            np.ascontiguousarray(x.T if is_turned else x, "f4") for x in (actual, expected)
        )
        probe = Probe(View.of(ours), boxes.whole(ours.shape), ours, theirs, noise)
        if found := explain(probe, _QUESTIONS):
            return sentences(
                said, Message("evidence.transposed") if is_turned else "", found.evidence
            )
        where = where or regions.only_part(probe)
    return sentences(said, where)


def dumped(probe: Probe) -> Iterator[Guess]:
    """The model's nodes give the device's result if they get the weights that it holds.

    A compiler may fold or transpose a weight and be right, so a difference alone shows nothing.
    """
    held = [
        x.actual for x in probe.inputs if x.is_constant and x.actual.tensor.size <= LARGEST_WHOLE
    ]
    if not (held and probe.own and probe.own.replay.basis != "operator"):
        return
    program = probe.own.replay.found()
    stated = {name: x.actual for name, x in program.inputs().items() if x.is_constant}
    pairings = itertools.product(
        *filter(None, (_in_place_of(x, stated, probe.noise) for x in held))
    )
    for pairing in map(dict, itertools.islice(pairings, _MOST_PAIRINGS)):
        if pairing and (predicted := program.fed(pairing).trial(probe.box)) is not None:
            said = (
                sentences(
                    Message("evidence.weight", name=name),
                    difference(values, _values(stated[name]), probe.noise),
                )
                for name, values in pairing.items()
            )
            if probe.is_near(*(np.nan_to_num(sampled(x)) for x in (probe.actual, 1.0 * predicted))):
                yield Guess(
                    "constant", sentences(*said, Message("evidence.held_weights")), predicted
                )


def out_of_range(probe: Probe) -> Iterator[Guess]:
    """A converter gives a constant that its type cannot hold the nearest value that it can."""
    if not probe.own:
        return
    program, dtype = probe.own.replay.found(), probe.narrow_type
    for name, given in program.inputs().items():
        stored = given.actual.tensor
        if not (
            given.is_constant and stored.dtype.kind == "float" and stored.size <= LARGEST_WHOLE
        ):
            continue
        values = _values(given.actual)
        largest = float(np.abs(values).max(initial=0, where=np.isfinite(values)))
        if largest and not dtype.smallest <= largest <= dtype.largest:
            held = np.sign(values) * np.abs(values).clip(dtype.smallest, dtype.largest)
            if (predicted := program.fed({name: held}).trial(probe.box)) is not None:
                cause, end = ("overflow", dtype.largest)
                if largest < dtype.smallest:
                    cause, end = "underflow", dtype.smallest
                said = {"name": name, "value": largest, "dtype": dtype, "end": end}
                yield Guess(cause, Message("evidence.constant_range", **said), predicted)


def solved(probe: Probe) -> Iterator[Guess]:
    """A convolution's result is linear in its filters, so the device's can be solved for."""
    nodes = probe.own.replay.found().nodes if probe.own and probe.is_whole else ()
    if [x.type for x in nodes] != ["Conv"] or not set(nodes[0].reads) <= probe.operands.keys():
        return
    (node,), filters = nodes, probe.operands[nodes[0].inputs[1]]
    unknowns, places = math.prod(filters.shape[1:]), probe.actual.size // filters.shape[0]
    if 2 * unknowns > places or unknowns**2 * places * node.attrs.get("group", 1) > _MOST_WORK:
        return
    read = {name: _values(probe.operands[name]) for name in node.inputs[:2]}
    groups, error = node.attrs.get("group", 1), probe.actual - probe.expected
    terms = np.moveaxis(windows(node, read, error), (0, 2), (2, 3)).reshape(groups, unknowns, -1)
    sums = error.swapaxes(0, 1).reshape(groups, -1, places)
    if not np.isfinite(terms.sum() + sums.sum()):
        return
    change = (
        sums @ terms.swapaxes(1, 2) @ np.linalg.pinv(terms @ terms.swapaxes(1, 2), hermitian=True)
    )
    fitted = change @ terms
    # Half of the elements are not needed for the fit. Garbage would leave half of its error.
    if thresholds.CLEARLY * np.linalg.norm(sums - fitted) < np.linalg.norm(sums):
        theirs = read[node.inputs[1]]
        how = difference(theirs + change.reshape(theirs.shape), theirs, probe.noise)
        predicted = probe.expected + fitted.reshape(error.swapaxes(0, 1).shape).swapaxes(0, 1)
        yield Guess(probe.cause_of_other_weights, Message("evidence.solved", how=how), predicted)


def are_the_models(probe: Probe) -> bool:
    """Whether the operator has dumped weights, and each is one of the model's, value for value."""
    held = [x.actual for x in probe.inputs if x.is_constant]
    if not (held and probe.own) or any(x.tensor.size > LARGEST_WHOLE for x in held):
        return False
    stated = [x.actual for x in probe.own.replay.found().inputs().values() if x.is_constant]

    def is_same(ours: View, theirs: View) -> bool:
        is_alike = math.prod(ours.shape) == math.prod(theirs.shape)
        return is_alike and probe.is_near(_values(ours).ravel(), _values(theirs).ravel())

    return all(any(is_same(x, y) for y in stated) for x in held)


def _in_place_of(held: View, stated: Mapping[str, View], noise: Levels) -> list[tuple[str, Array]]:
    """The model's weights that a dumped one may stand for, in their shape, unless it is one."""
    found: list[tuple[str, Array]] = []
    for name, view in stated.items():
        if math.prod(view.shape) != math.prod(held.shape):
            continue
        ours, theirs = _values(held), _values(view)
        is_turned = ours.shape == theirs.shape[::-1] and ours.ndim == 2
        for values in [ours.reshape(theirs.shape)] + [ours.T] * is_turned:
            if np.linalg.norm(values - theirs) <= noise.error * np.linalg.norm(theirs):
                # A square matrix that matches when transposed may still be read as it lies.
                return [x for x in found if x[0] == name and ours.shape == theirs.shape]
            found.append((name, values))
    return found


def _values(view: View) -> Array:
    return np.asarray(boxes.read(view, boxes.whole(view.shape)), np.float64)
