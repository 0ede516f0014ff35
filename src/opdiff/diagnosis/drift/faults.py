"""The first step of a watched run that does something that drift does not explain.

`_SIGNS` lists what a step can show. Those in this file hold however far the runs have parted.
Those in `departures` weigh a difference against the drift.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import BFLOAT16
from opdiff.core.messages import Message, sentences
from opdiff.diagnosis.drift.departures import beyond_drift, jump
from opdiff.diagnosis.drift.distances import Distance, LogPair
from opdiff.diagnosis.drift.lookout import Lookout, NearSteps, StepFault, worded
from opdiff.diagnosis.drift.replicas import UNREDUCED
from opdiff.diagnosis.recorded import settings
from opdiff.formats.calls import ROOT
from opdiff.formats.run_log import KINDS, TRAINED, TURNS, Quantity

OWN_ERROR = "unknown"  # the cause of a wrong product. The statistics cannot say more


def first_fault(lookout: Lookout, distances: Iterable[Distance]) -> StepFault | None:
    """It stops early where the reference holds NaN, as nothing after that says anything."""
    for window in lookout.windows(distances):
        if window.now.is_broken[1].any():
            return None
        with np.errstate(all="ignore"):
            found = [fault for sign in _SIGNS if (fault := sign(lookout, window))]
        if any(fault.cause == "statistics" for fault in found):
            found += filter(None, [_proved_in_its_turn(lookout, window)])
        if found:
            return min(found, key=lambda fault: earliness(fault, lookout.pair))
    return None


def _proved_in_its_turn(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """A layer that went wrong in this step may be checked only in one of the next."""
    for wait in range(1, min(TURNS, len(window.ahead))):
        fault = wrong_product(lookout, window._replace(ahead=window.ahead[wait:]))
        if fault:
            return fault._replace(step=min(fault.step, window.now.step))
    return None


def earliness(fault: StepFault, pair: LogPair) -> tuple[int, ...]:
    """A cause comes before its effects, within a step. A wrong product is no effect."""
    kind, place = KINDS.index(fault.quantity.kind), pair.places.get(fault.quantity, 0)
    return fault.cause != OWN_ERROR, kind, fault.cause != UNREDUCED, place


def nan_in(distance: Distance, side: int, pair: LogPair) -> StepFault | None:
    if not (shows := distance.is_broken[side]).any():
        return None
    quantity = pair.quantities[int(shows.argmax())]
    return StepFault(distance.step, quantity, "nan", Message("drift.nan", what=worded(quantity)))


def other_start(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """The batch differs, or the weights do before any step has moved them."""
    now, pair = window.now, lookout.pair
    errors = np.fmax(now.error, np.abs(now.shift))
    allowed = lookout.tolerance.step * thresholds.COPY_ROUNDINGS
    if now.step == 0 and (shows := pair.are("weight") & (errors > allowed)).any():
        place, quantity = pair.first_of(shows, errors)
        said = Message("drift.other_weights", error=errors[place])
        return StepFault(now.step, quantity, "constant", said, errors[place])
    if (shows := pair.are("input") & (errors > lookout.tolerance.error)).any():
        place, quantity = pair.first_of(shows, errors)
        said = Message("drift.other_batch", error=errors[place])
        return StepFault(now.step, quantity, "input", said, errors[place])
    return None


def frozen_on_one_side(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """Only one run updates a weight, and that is because the other has frozen it."""
    if window.before:
        return None
    pair = lookout.pair
    for name in (x.name.rpartition(".")[0] for x in pair.unpaired if x.kind == "update"):
        ours, theirs = ({TRAINED: x.modules.get(name, {}).get(TRAINED, True)} for x in pair.headers)
        if phrases := settings.differing(ours, theirs):
            said = Message("training.module_settings", settings=phrases)
            return StepFault(window.now.step, Quantity("weight", name), "setting", said)
    return None


def first_nan(lookout: Lookout, window: NearSteps) -> StepFault | None:
    return nan_in(window.now, 0, lookout.pair)


def other_settings(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """The optimiser's. A scheduler may wait for the steps that a loss scaler skips."""
    groups = zip(window.now.ours.optimisers, window.now.theirs.optimisers, strict=False)
    left_out = {"lr": None} if lookout.has_skipped else {}
    found = (settings.of_optimiser({**x, **left_out}, {**y, **left_out}) for x, y in groups)
    if not (phrases := list(dict.fromkeys(chain(*found)))):
        return None
    said = Message("drift.optimiser_settings", settings=phrases)
    return StepFault(window.now.step, Quantity("state", ROOT), "setting", said)


def wrong_product(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """Elements of a product are not the sums of their own terms."""
    # Statistics cannot show whether a device multiplies with as few digits as bfloat16 has.
    limit = thresholds.FLOORS * max(lookout.tolerance.step, BFLOAT16.roundoff)
    ours = np.where(lookout.pair.are("product"), window.now.figures[0], 0)
    if not (ours > limit).any():
        return None
    # A hook or a tied weight changes the sum on the reference too.
    theirs = np.fmax.reduce([x.figures[1] for x in chain(*window)])
    limits = np.maximum(limit, thresholds.CLEARLY * theirs)
    is_repeated = np.any([x.figures[0] > limits for x in window.ahead[1:]], 0)
    is_borne_out = is_repeated | (ours > thresholds.CLEARLY * limits)
    if not (shows := (ours > limits) & is_borne_out).any():
        return None
    quantities = lookout.pair.quantities
    place = min(np.flatnonzero(shows), key=lambda x: KINDS.index(quantities[x].part))
    quantity = Quantity(quantities[place].part, quantities[place].name, "0")
    said = Message("drift.wrong_product", what=worded(quantity), error=ours[place])
    fault = StepFault(window.now.step, quantity, OWN_ERROR, said, ours[place])
    if any(x.figures[0, place] > thresholds.MAJORITY * ours[place] for x in window.before):
        return lookout.traced_back(fault, window, lambda x: x.figures[0, place])
    return fault


def wrong_update(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """An update is far past its own floor, or lost."""
    (ours, theirs), step, are = window.now.figures, window.now.step, lookout.pair.are
    is_known = are("floors") & (theirs <= thresholds.FLOORS)
    if (shows := is_known & (ours > thresholds.CERTAIN_FLOORS)).any():
        said = sentences(
            Message("drift.wrong_update", floors=ours[shows].max()),
            Message("training.in_weights", count=shows.sum(), total=is_known.sum()),
        )
        name = lookout.pair.first_of(shows, shows)[1].name
        return StepFault(step, Quantity("update", name), "update", said)
    if (shows := are("lost") & (ours - theirs > thresholds.MAJORITY)).any():
        place = int(shows.argmax())
        said = Message("drift.lost", share=ours[place], theirs=theirs[place])
        return StepFault(step, Quantity("update", ROOT), "lost_update", said, ours[place])
    return None


_SIGNS: tuple[Callable[[Lookout, NearSteps], StepFault | None], ...] = (
    other_start,
    frozen_on_one_side,
    first_nan,
    other_settings,
    wrong_product,
    wrong_update,
    jump,
    beyond_drift,
)
