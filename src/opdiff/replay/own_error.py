"""One output's own error, by the best replay that can be trusted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial, reduce
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from opdiff.core import boxes, thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.view import View
from opdiff.replay import reading
from opdiff.replay.checks import require
from opdiff.replay.floor import FEW_DRAWS, Arithmetic, Weight, weigh
from opdiff.replay.protocol import Backend, Contract, Declined, Replay, Site
from opdiff.replay.rounding import Rounding

_FAR = 0.25  # a relative error from which a guess is tried last, or not at all
_LIKELIEST = 6  # guesses, of a brief search


class Question(NamedTuple):
    site: Site
    arithmetic: Arithmetic
    centre: tuple[int, ...]  # where the result is furthest from its reference
    is_whole: bool = False  # a sample is not enough
    has_grown: bool = False  # the result is further from its reference than the inputs were
    is_brief: bool = False  # only the likeliest guesses are tried


class OwnError(NamedTuple):
    replay: Replay
    weight: Weight
    share: float  # of the result's elements, that were replayed
    arithmetic: Arithmetic
    broken_rule: str | None = None  # of a result that is indices
    # The device computed what the replay does, and that is not what the reference computed.
    misfits: bool = False
    is_confirmed: bool = True  # False for a guess that no reference could check

    @property
    def step(self) -> float:
        return self.arithmetic.step

    @property
    def error(self) -> float:
        """Relative to the size of the part that was replayed."""
        return _ratio(self.weight.error, self.weight.size)

    @property
    def floor(self) -> float:
        return _ratio(self.weight.floor, self.weight.size)


def _ratio(squares: float, size: float) -> float:
    return math.sqrt(squares / size) if size else math.inf if squares else 0.0


def examine(question: Question, backends: Sequence[Backend]) -> OwnError | Message:
    """The own error by the first back end that can tell it, or else why the best one cannot."""
    result, reference, *_ = question.site.result
    if result.tensor.dtype.kind == "complex":
        return Message("declined.complex")
    if 0 in result.shape and (not reference or 0 in reference.shape):
        return Message("declined.nothing_to_judge")
    reasons: list[Message] = []

    def answers() -> Iterator[OwnError]:
        for backend in backends:
            try:
                yield _first_trusted(question, backend)
            except Declined as declined:
                reasons.append(declined.reason)

    # NaN and overflow are what we are looking into.
    with np.errstate(all="ignore"), reading.keeping_reads():
        if not (best := next(found := answers(), None)):
            return reasons[0]
        if best.weight.is_wrong and not best.broken_rule:
            # The device may compute rightly from constants that are not the model's.
            other = next(found, None)
            return best._replace(misfits=bool(other and not other.weight.is_wrong))
    return best


def _first_trusted(question: Question, backend: Backend) -> OwnError:
    """The own error by the first of a back end's replays that is trusted. Raises Declined."""
    rejected = failed = None
    for replay in _near_ones_first(question, backend.replays(question.site)):
        try:
            found = _trusted(replay, question)
        except Declined as declined:
            failed = failed or declined.reason
        except OpdiffError as error:
            failed = failed or Message("declined.failed", error=error)
        else:
            if isinstance(found, Message):
                rejected = rejected or found
            elif found.weight.judged or found.weight.is_wrong:
                return found
            else:
                raise Declined(Message("declined.nothing_to_judge"))
    raise Declined(rejected or failed or Message("declined.no_guess_fits"))


def _trusted(replay: Replay, question: Question) -> OwnError | Message:
    """The own error by one replay, or why that replay is not trusted.

    A replay accuses nobody unless, fed the reference's inputs, it gives the reference.
    """
    misfit = _misfit(replay, question, question.centre) if replay.is_guess else None
    if misfit is not None and misfit > thresholds.FLOORS:
        return Message("declined.no_guess_fits")
    found = _own_error(replay, question)
    if found.weight.is_wrong:
        # A guess that fits in one place may not fit where the device looks wrong.
        if (misfit := _misfit(replay, question, found.weight.worst)) is None:
            return found if _stands_alone(found, question) else Message("declined.unconfirmed")
        return found if misfit <= thresholds.FLOORS else Message("declined.not_the_reference")
    if found.weight.judged and question.has_grown and not replay.is_guess:
        misfit = _misfit(replay, question, question.centre)
    misfits = (misfit or 0) > thresholds.MISFIT_FLOORS
    return found._replace(misfits=misfits, is_confirmed=misfit is not None or not replay.is_guess)


def _near_ones_first(question: Question, replays: Iterator[Replay]) -> Iterator[Replay]:
    """The replays. Of the guesses that are far from the reference, only the nearest comes, last.

    To reject a guess takes many draws, and a far one is right only if its floor is as wide.
    """
    far: list[tuple[float, Replay]] = []
    for place, replay in enumerate(replays):
        if question.is_brief and place == _LIKELIEST:
            raise Declined(Message("declined.search_stopped"))
        is_guess = replay.is_guess and replay.basis == "operator"
        if is_guess and (distance := _distance(replay, question)) > _FAR:
            far.append((distance, replay))
        else:
            yield replay
    if far:
        yield min(far, key=itemgetter(0))[1]


def _distance(replay: Replay, question: Question) -> float:
    """Its relative error against the reference, or 0 where that cannot be told.

    A guess that no reference can confirm may only acquit, so it is set against the device.
    """
    sound, (view, reference, *_) = replay.on_reference(), question.site.result
    if not (sound and reference):
        sound, reference = replay, view
    with suppress(Declined, OpdiffError):
        if reference.shape == view.shape and not replay.contract():
            box = sound.sample(question.centre)
            truth = reading.read(reference, box).astype(np.float32, copy=False)
            error = sound.run(box) - truth
            return _ratio(float(np.vdot(error, error).real), float(np.vdot(truth, truth)))
    return 0.0


def _own_error(replay: Replay, question: Question) -> OwnError:
    view, known = question.site.result.actual, question.arithmetic
    if contract := replay.contract():
        broken = _broken_rule(replay, contract, view, known.step)
        floors = math.inf if broken else 0.0
        weight = Weight(floors, floors, floors, 0.0, 0.0, 1, question.centre, has_tie=True)
        return OwnError(replay, weight, 1.0, known, broken)
    if not (total := math.prod(view.shape)):
        raise Declined(Message("declined.nothing_to_judge"))
    if not question.is_whole:
        box = replay.sample(question.centre)
        share = math.prod(boxes.extents(box)) / total
        # A model's nodes may not treat each item of a batch alone, so their sample only acquits.
        is_final = share == 1 or replay.basis == "operator"
        with nullcontext() if is_final else suppress(Declined):
            weight = weight_of(replay, view, box, known)
            if is_final or not weight.is_wrong:
                return OwnError(replay, weight, share, known)
    weights = (weight_of(replay, view, box, known) for box in replay.parts())
    return OwnError(replay, reduce(_joined, weights), 1.0, known)


def weight_of(replay: Replay, view: View, box: Box, known: Arithmetic) -> Weight:
    """Weighs one part of the device's result against its replay. Raises Declined."""
    require(len(box) == len(view.shape))  # `-max` can cut a tensor to its flat start
    expected, actual = replay.run(box), reading.read(view, box)

    def typed(values: Array) -> Array:
        """In the result's dtype, as a Cast truncates. Integers stored as floats stay exact."""
        if actual.dtype.kind != "f" or values.dtype.kind == "f":
            return values.astype(actual.dtype, copy=False)
        return values.astype(view.tensor.dtype.decoded).astype(np.int64)

    def again(rounding: Rounding) -> Array | None:
        with suppress(Declined):  # a draw can change a shape that is computed
            return typed(replay.run(box, rounding))
        return None

    weight = weigh(actual, typed(expected), again, replay.traits, known)
    return weight._replace(
        worst=tuple(x.start + i for x, i in zip(box, weight.worst, strict=False))
    )


def _joined(one: Weight, other: Weight) -> Weight:
    return max(one, other, key=lambda weight: weight.floors)._replace(
        error=one.error + other.error,
        floor=one.floor + other.floor,
        size=one.size + other.size,
        judged=one.judged + other.judged,
        has_tie=one.has_tie or other.has_tie,
        loose=one.loose + other.loose,
    )


def _broken_rule(replay: Replay, contract: Contract, view: View, step: float) -> str | None:
    indices, scores = view.read(), contract.scores
    slack = np.zeros((), np.promote_types(scores.dtype, np.float32))
    check = partial(contract.broken_by, indices, step=step)
    if not check(slack=np.broadcast_to(slack, scores.shape)):
        return None
    for draw in range(FEW_DRAWS):
        drawn = replay.contract(Rounding(step, draw))
        assert drawn
        slack = np.fmax(slack, np.abs(np.subtract(drawn.scores, scores, dtype=slack.dtype)))
    return check(slack=np.nan_to_num(slack, posinf=0))


def _misfit(replay: Replay, question: Question, centre: Sequence[int]) -> float | None:
    """How many floors it is from the reference's computation. None where that cannot be told."""
    site, sound = question.site, replay.on_reference()
    if not (sound and (reference := site.result.reference)):
        return None
    # The reference has a wider range, and its constants may be rounded ones here.
    known = Arithmetic(question.arithmetic.step, holds_mask=question.arithmetic.holds_mask)
    known = known._replace(size=question.arithmetic.size, least=question.arithmetic.least)
    site = site._replace(result=site.result._replace(actual=reference))
    shape = question.site.result.actual.shape
    # After a choice, such as NMS, the model's nodes give each side its own number of items.
    is_recounted = replay.basis != "operator" and math.prod(reference.shape) != math.prod(shape)
    if reference.shape != shape and not (is_recounted or replay.contract()):
        return math.inf
    try:
        found = _own_error(sound, Question(site, known, tuple(centre)))
    except Declined:
        return math.inf
    return found.weight.overall


def _stands_alone(found: OwnError, question: Question) -> bool:
    """Whether a replay may accuse, though the reference lacks the inputs to confirm it.

    A stated meaning may, unless the device is nearer to the reference's result.
    """
    replay, (view, reference, *_) = found.replay, question.site.result
    if replay.is_guess:
        return False
    if found.broken_rule or replay.basis != "operator" or replay.traits & Trait.MOVES:
        return True
    if reference is None or reference.shape != view.shape:
        return True
    box = replay.sample(found.weight.worst)
    truth = boxes.read(reference, box).astype(np.float64)
    ours, theirs = (np.linalg.norm(x - truth) for x in (replay.run(box), boxes.read(view, box)))
    return not theirs <= ours
