"""The first step of a watched run that does something that drift does not explain.

Drift reaches a step only through its weights, and those move a little at a time. So it makes no
lasting jump, and it changes no size by far more than the weights have changed. `_SIGNS` lists what
else a step can show. Of those that answer, the one earliest in the step wins.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.messages import Message, sentences
from opdiff.core.precision import TF32, coarsest, precision_of
from opdiff.diagnosis.drift.curves import bend_of
from opdiff.diagnosis.drift.distances import OF_WEIGHTS, Distance, LogPair
from opdiff.diagnosis.recorded import settings
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import LogHeader, Quantity

_RATES = ("p", "drop_prob")  # of dropout, beside the settings that have it in their name


class StepFault(NamedTuple):
    step: int
    place: int  # of its quantity: how far into the step it is
    quantity: Quantity
    cause: str
    evidence: str
    error: float | None
    is_sudden: bool = True


class _NearSteps(NamedTuple):
    before: Sequence[Distance]
    ahead: Sequence[Distance]  # as many steps, from the one in question on

    @property
    def now(self) -> Distance:
        return self.ahead[0]

    @property
    def after(self) -> Sequence[Distance]:
        return self.ahead[: thresholds.STEPS_AFTER]

    @property
    def is_reordered(self) -> Array:
        return np.asarray(np.any([each.is_reordered for each in self.after], 0))


class Lookout:
    def __init__(self, pair: LogPair, chosen: Settings) -> None:
        self.pair = pair
        stated = (str(x.settings.get("tensors", "")).split() for x in pair.headers)
        dtypes = [BY_NAME[name] for name in chain(*stated) if name in BY_NAME]
        # Statistics cannot show whether a device multiplies float32 values with fewer digits.
        self.tolerance = chosen.tolerances()[coarsest([TF32, *map(precision_of, dtypes)])]
        self.is_random = any(map(_draws_random_numbers, pair.headers))
        self.has_skipped = False
        seen = {each.name for each in pair.quantities if each.kind == "forward"}
        self.sees_most = len(seen) > thresholds.MAJORITY * len(pair.headers[1].modules)
        self.are_weights_alike = len({str(x.settings.get("dtype")) for x in pair.headers}) == 1
        self.is_forward, self.is_input = pair.are("forward"), pair.are("input")
        self.is_weight, self.is_update = pair.are("weight"), pair.are("update")
        self.is_gradient, self.is_floors = pair.are("backward", "gradient"), pair.are("floors")
        self.is_lost = pair.are("lost")
        self.is_loss, self.has_memory = pair.are("loss"), pair.are("state", "update")

    def first_fault(self, distances: Iterable[Distance]) -> StepFault | None:
        """It stops early where both runs hold NaN, as nothing after that says anything."""
        for window in _windows(distances):
            self.has_skipped |= window.now.is_skipped
            if window.now.is_broken[1].any():
                return None
            with np.errstate(all="ignore"):
                found = [fault for sign in _SIGNS if (fault := sign(self, window))]
            if found:
                return min(found, key=lambda fault: fault.place)
        return None

    def fault(
        self, window: _NearSteps, place: int, cause: str, evidence: str, error: float | None
    ) -> StepFault:
        quantity = self.pair.quantities[place]
        return StepFault(window.now.ours.number, place, quantity, cause, evidence, error)

    def first_of(self, shows: Array, sizes: Array) -> tuple[int, Quantity]:
        """The earliest that shows it. Weights have no order, so the largest stand for them."""
        place, quantities = int(shows.argmax()), self.pair.quantities
        if (kind := quantities[place].kind) not in OF_WEIGHTS:
            return place, quantities[place]
        sizes = np.where(shows & self.pair.are(kind), sizes, 0)
        names = [quantities[x].name for x in np.flatnonzero(sizes >= sizes.max() / 2)]
        levels = zip(*(name.split(".") for name in names), strict=False)
        shared = ".".join(x[0] for x in takewhile(lambda parts: len(set(parts)) == 1, levels))
        return int(sizes.argmax()), quantities[int(sizes.argmax())]._replace(name=shared or ROOT)


def other_start(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    """The batch differs, or the weights do before any step has moved them."""
    now, allowed = window.now, lookout.tolerance.step * thresholds.COPY_ROUNDINGS
    errors = np.fmax(now.error, np.abs(now.shift))
    if now.ours.number == 0 and (shows := lookout.is_weight & (errors > allowed)).any():
        place, quantity = lookout.first_of(shows, errors)
        said = Message("drift.other_weights", error=errors[place])
        return lookout.fault(window, place, "constant", said, errors[place])._replace(
            quantity=quantity
        )
    if (shows := lookout.is_input & (errors > lookout.tolerance.error)).any():
        place = int(shows.argmax())
        said = Message("drift.other_batch", error=errors[place])
        return lookout.fault(window, place, "input", said, errors[place])
    return None


def first_nan(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    if not (shows := window.now.is_broken[0]).any():
        return None
    place = int(shows.argmax())
    said = Message("drift.nan", what=worded(lookout.pair.quantities[place]))
    return lookout.fault(window, place, "nan", said, None)


def other_settings(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    """The optimiser's. A scheduler may wait for the steps that a loss scaler skips."""
    groups = zip(window.now.ours.optimisers, window.now.theirs.optimisers, strict=False)
    left_out = {"lr": None} if lookout.has_skipped else {}
    found = (settings.of_optimiser({**x, **left_out}, {**y, **left_out}) for x, y in groups)
    if not (phrases := list(dict.fromkeys(chain(*found)))):
        return None
    place = int(lookout.pair.are("state", "update").argmax())
    said = Message("drift.optimiser_settings", settings=phrases)
    fault = lookout.fault(window, place, "setting", said, None)
    return fault._replace(quantity=Quantity("update", ROOT))


def wrong_update(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    """An update is far past its own floor, or lost. That needs no like weights."""
    ours, theirs = window.now.figures
    is_known = lookout.is_floors & (theirs <= thresholds.FLOORS)
    if (shows := is_known & (ours > thresholds.CERTAIN_FLOORS)).any():
        place, quantity = lookout.first_of(shows, shows)
        said = sentences(
            Message("drift.wrong_update", floors=ours[shows].max()),
            Message("training.in_weights", count=shows.sum(), total=is_known.sum()),
        )
        fault = lookout.fault(window, place, "update", said, None)
        return fault._replace(quantity=quantity, place=int(lookout.is_update.argmax()))
    if (shows := lookout.is_lost & (ours - theirs > thresholds.MAJORITY)).any():
        place = int(shows.argmax())
        said = Message("drift.lost", share=ours[place], theirs=theirs[place])
        fault = lookout.fault(window, place, "lost_update", said, ours[place])
        return fault._replace(place=int(lookout.is_update.argmax()))
    return None


def jump(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    """A size or an error leaves the range of the steps before at once, and stays away."""
    if len(window.before) < thresholds.STEPS_AFTER:
        return None
    drift = max(x.drift for x in window.after)
    # While the weights part quickly, the steps before understate the noise.
    growth = max(drift / (np.mean([x.drift for x in window.before]) or 1), 1)
    shifts, owns, errors = (
        [np.array([getattr(x, name) for x in steps]) for steps in window]
        for name in ("shift", "own", "error")
    )
    # An optimiser remembers one odd gradient for many steps, so there it proves little to last.
    odd = np.nan_to_num(window.now.error[lookout.is_gradient]).max(initial=0)
    steady = max(thresholds.LEAST_SHIFT, window.now.drift)
    least = np.where(
        lookout.has_memory, thresholds.GRADIENT_GAIN + thresholds.CLEARLY * odd, steady
    )
    of_sizes = np.fmax(*(_size_jump(lookout, x, y, growth, least) for x, y in (shifts, owns)))
    usual = np.maximum(growth * errors[0].mean(0), drift)
    # A tie, as at a ReLU, changes a gradient's elements by their whole size.
    least = np.where(lookout.is_gradient, thresholds.GROSS, lookout.tolerance.bias)
    is_long = len(window.after) == thresholds.STEPS_AFTER
    held = errors[1][: thresholds.STEPS_AFTER].min(0) * is_long
    excess = np.fmax(of_sizes, held / np.maximum(thresholds.CLEARLY * usual, least))
    # Rows in another order, as an expert's tokens, accuse nobody. They may still show where.
    if not (np.where(window.is_reordered, of_sizes, excess) > 1).any():
        return None
    moved = np.abs(shifts[1][0] - shifts[0].mean(0))
    # The fault may be fainter where it starts than where it shows best.
    place, quantity = lookout.first_of(excess > thresholds.MAJORITY, np.fmax(moved, held))
    is_size = of_sizes[place] >= min(excess[place], 1)
    before, after = shifts if is_size else errors
    said = Message(
        "drift.size_jumps" if is_size else "drift.error_jumps",
        what=worded(quantity),
        before=before[:, place].mean(),
        after=after[0, place],
        drift=window.now.drift,
    )
    size = moved[place] if is_size else after[0, place]
    return lookout.fault(window, place, "statistics", said, size)._replace(quantity=quantity)


def _size_jump(lookout: Lookout, before: Array, ahead: Array, growth: float, least: Array) -> Array:
    """Each quantity's move over its allowance. The longer a move lasts, the less is needed."""
    allowed = np.maximum(thresholds.JUMP_SPREADS * growth * before.std(0), least)
    moves = ahead - before.mean(0)
    # An activation is steady enough to show a gross fault that lasts one step.
    once = np.abs(moves[0]) / np.maximum(thresholds.GROSS, thresholds.CLEARLY * allowed)
    excess = np.where(lookout.is_forward & (once > 1), once, 0)
    if len(ahead) >= thresholds.STEPS_AFTER:
        excess = np.maximum(excess, _held(moves[: thresholds.STEPS_AFTER]) / allowed)
    if len(ahead) == len(before) == thresholds.STEPS_BEFORE:
        spread, move = np.sqrt((before.var(0) + ahead.var(0)) / 2), moves.mean(0)
        lasting = np.abs(move) / np.maximum(thresholds.CLEARLY * spread, least)
        is_now = (ahead[0] - before[-1]) / move > thresholds.MAJORITY
        excess = np.maximum(excess, lasting * is_now)
    return excess


def beyond_drift(lookout: Lookout, window: _NearSteps) -> StepFault | None:
    """A size or an error stays further off than rounding and the weights' drift explain."""
    if window.before and len(window.after) < thresholds.STEPS_AFTER:
        return None
    shifts = np.array([each.shift for each in window.after])
    errors = np.array([each.error for each in window.after])
    drift, tolerance = max(x.drift for x in window.after), lookout.tolerance
    is_rough = lookout.is_gradient | (lookout.is_update & lookout.are_weights_alike)
    least = max(tolerance.bias, thresholds.LEAST_SHIFT)
    steady = least + thresholds.DRIFT_GAIN * drift
    rough = thresholds.GRADIENT_GAIN + thresholds.GROWTH * drift
    limits, held = np.select([lookout.is_forward, is_rough], [steady, rough], np.inf), _held(shifts)
    excess = held / (limits + thresholds.CLEARLY * shifts.std(0))
    is_comparable = lookout.is_forward & ~window.is_reordered & (not lookout.is_random)
    errors = np.where(is_comparable, errors.min(0), 0)
    allowed = np.full(len(errors), tolerance.error + thresholds.GROWTH * drift)
    if window.now.ours.number == 0 and lookout.sees_most:
        # No weight has moved yet, so a module can only enlarge the error that came before it.
        first = np.where(is_comparable, window.now.error, 0)
        earlier = np.fmax.accumulate(np.append(tolerance.matrix_step, first[:-1]))
        allowed = np.minimum(allowed, thresholds.GROWTH * earlier)
    excess = np.fmax(excess, errors / allowed)
    if not (excess > 1).any():
        return None
    sizes = np.fmax(held, errors)
    place, quantity = lookout.first_of(excess > thresholds.MAJORITY, sizes)
    said = Message("drift.beyond", what=worded(quantity), error=sizes[place], drift=drift)
    fault = lookout.fault(window, place, "statistics", said, sizes[place])._replace(
        quantity=quantity
    )
    if not window.before:
        return fault
    last = window.after[-1].ours.number
    past = [(x.ours.number, x.shift[place]) for x in lookout.pair if x.ours.number <= last]
    start = past[bend_of(np.nan_to_num([shift for _, shift in past]))][0]
    return fault._replace(step=min(start, fault.step), is_sudden=False)


_SIGNS: tuple[Callable[[Lookout, _NearSteps], StepFault | None], ...] = (
    other_start,
    first_nan,
    other_settings,
    wrong_update,
    jump,
    beyond_drift,
)


def worded(quantity: Quantity) -> str:
    name = f"{quantity.name} ({quantity.part})" if quantity.kind == "state" else quantity.name
    return Message(f"quantity.{quantity.kind}", name=name)


def _held(moves: Array) -> Array:
    """How far each quantity stays to one side, in all these steps."""
    return np.maximum(np.maximum(moves.min(0), -moves.max(0)), 0)


def _windows(distances: Iterable[Distance]) -> Iterator[_NearSteps]:
    before: deque[Distance] = deque(maxlen=thresholds.STEPS_BEFORE)
    rest = iter(distances)
    ahead = deque(islice(rest, thresholds.STEPS_BEFORE))
    while ahead:
        now = ahead.popleft()
        yield _NearSteps(list(before), [now, *(x for x in ahead if not x.is_skipped)])
        before.extend([] if now.is_skipped else [now])
        ahead.extend(islice(rest, 1))


def _draws_random_numbers(header: LogHeader) -> bool:
    return any(
        (key in _RATES or "dropout" in key) and isinstance(rate, float) and 0 < rate < 1
        for module in header.modules.values()
        if module.get("training")
        for key, rate in module.items()
    )
