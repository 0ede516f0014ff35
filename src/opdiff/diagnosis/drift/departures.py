"""Sizes and errors that part from the reference's otherwise than drift would make them.

Drift reaches a step only through its weights, and those move a little at a time. So it makes no
lasting jump, and it changes no size by far more than the weights have changed.
"""

from __future__ import annotations

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.diagnosis.drift.lookout import Lookout, NearSteps, StepFault, worded


def jump(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """A size or an error leaves the range of the steps before at once, and stays away."""
    if len(window.before) < thresholds.STEPS_AFTER:
        return None
    shifts, owns, errors = (
        [np.array([getattr(x, name) for x in steps]) for steps in window]
        for name in ("shift", "own", "error")
    )
    of_sizes = np.fmax(*(_size_jump(lookout, window, *each) for each in (shifts, owns)))
    usual = np.maximum(_growth(window) * errors[0].mean(0), _drift(window))
    # A tie, as at a ReLU, changes a gradient's element by its whole size. Among the few that are
    # sampled, that can happen several steps in a row. So a gradient's error must last longer.
    is_gradient = lookout.pair.are("backward", "gradient")
    least = np.where(is_gradient, thresholds.GROSS, lookout.tolerance.bias)
    is_long = len(window.after) == thresholds.STEPS_AFTER
    held = np.where(is_gradient, errors[1].min(0), errors[1][: thresholds.STEPS_AFTER].min(0))
    held *= is_long
    excess = np.fmax(of_sizes, held / np.maximum(thresholds.CLEARLY * usual, least))
    # Rows in another order, as an expert's tokens, accuse nobody. They may still show where.
    if not (np.where(window.is_reordered, of_sizes, excess) > 1).any():
        return None
    moved = np.abs(shifts[1][0] - shifts[0].mean(0))
    # The fault may be fainter where it starts than where it shows best.
    place, quantity = lookout.pair.first_of(excess > thresholds.MAJORITY, np.fmax(moved, held))
    is_size = of_sizes[place] >= min(excess[place], 1)
    before, after = map(_as_gain, shifts) if is_size else errors
    said = Message(
        "drift.size_jumps" if is_size else "drift.error_jumps",
        what=worded(quantity),
        before=before[:, place].mean(),
        after=after[0, place],
        drift=window.now.drift,
    )
    size = moved[place] if is_size else errors[1][0, place]
    return StepFault(window.now.step, quantity, "statistics", said, size)


def _size_jump(lookout: Lookout, window: NearSteps, before: Array, ahead: Array) -> Array:
    """Each quantity's move over its allowance. The longer a move lasts, the less is needed."""
    now, are = window.now, lookout.pair.are
    # An optimiser remembers one odd gradient for many steps, so there it proves little to last.
    odd = np.nan_to_num(now.error[are("backward", "gradient")]).max(initial=0)
    remembered = thresholds.GRADIENT_GAIN + thresholds.CLEARLY * odd
    least = np.where(are("state", "update"), remembered, max(thresholds.LEAST_SHIFT, now.drift))
    allowed = np.maximum(thresholds.JUMP_SPREADS * _growth(window) * before.std(0), least)
    moves = ahead - before.mean(0)
    # An activation is steady enough to show a gross fault that lasts one step.
    once = np.abs(moves[0]) / np.maximum(thresholds.GROSS, thresholds.CLEARLY * allowed)
    excess = np.where(are("forward") & (once > 1), once, 0)
    if len(ahead) < thresholds.STEPS_AFTER:
        return excess
    excess = np.maximum(excess, _held(moves[: thresholds.STEPS_AFTER]) / allowed)
    if len(ahead) == len(before) == thresholds.STEPS_BEFORE:
        excess = np.maximum(excess, _new_level(before, ahead, least))
    # A weight keeps all that it was given, so it lasts whether or not it is a fault.
    stair = _stair(window, before, ahead)
    return np.select([are("weight"), are("forward")], [stair, np.maximum(stair, excess)], excess)


def _new_level(before: Array, ahead: Array, least: Array) -> Array:
    """A move of the mean, as far as the slope on both sides does not explain it."""
    move, times = ahead.mean(0) - before.mean(0), np.arange(len(ahead)) - (len(ahead) - 1) / 2
    slope = times @ (before + ahead) / (2 * times @ times)
    unexplained = _held(np.array([move, move - slope * len(ahead)]))
    spread = np.sqrt((before.var(0) + ahead.var(0)) / 2)
    is_now = (ahead[0] - before[-1]) / move > thresholds.MAJORITY
    return np.asarray(is_now * unexplained / np.maximum(thresholds.CLEARLY * spread, least))


def _stair(window: NearSteps, before: Array, ahead: Array) -> Array:
    """A move in this one step, over the moves in the steps on either side.

    What the weights do in one step does not depend on how far apart they already are.
    """
    after = ahead[: thresholds.STEPS_AFTER]
    usual = np.maximum(*(np.sqrt(np.square(np.diff(x, axis=0)).mean(0)) for x in (before, after)))
    least = max(thresholds.LEAST_SHIFT, window.now.parted_since(window.before[-1]))
    return np.asarray(
        _held(after - before[-1]) / np.maximum(thresholds.JUMP_SPREADS * usual, least)
    )


def beyond_drift(lookout: Lookout, window: NearSteps) -> StepFault | None:
    """A size or an error stays further off than rounding and the weights' drift explain."""
    if window.before and len(window.after) < thresholds.STEPS_AFTER:
        return None
    shifts = np.array([each.shift for each in window.after])
    errors = np.array([each.error for each in window.after])
    drift, tolerance, are = _drift(window), lookout.tolerance, lookout.pair.are
    is_rough = are("backward", "gradient") | (are("update") & lookout.are_weights_alike)
    steady = max(tolerance.bias, thresholds.LEAST_SHIFT) + thresholds.DRIFT_GAIN * drift
    rough = thresholds.GRADIENT_GAIN + thresholds.GROWTH * drift
    limits, held = np.select([are("forward"), is_rough], [steady, rough], np.inf), _held(shifts)
    excess = held / (limits + thresholds.CLEARLY * shifts.std(0))
    is_comparable = are("forward") & ~window.is_reordered & (not lookout.is_random)
    errors = np.where(is_comparable, errors.min(0), 0)
    allowed = np.full(len(errors), tolerance.error + thresholds.GROWTH * drift)
    if window.now.step == 0 and lookout.sees_most:
        # No weight has moved yet, so a module can only enlarge the error that came before it.
        first = np.where(is_comparable, window.now.error, 0)
        earlier = np.fmax.accumulate(np.append(tolerance.matrix_step, first[:-1]))
        allowed = np.minimum(allowed, thresholds.GROWTH * earlier)
    excess = np.fmax(excess, errors / allowed)
    if not (excess > 1).any():
        return None
    sizes = np.fmax(held, errors)
    place, quantity = lookout.pair.first_of(excess > thresholds.MAJORITY, sizes)
    least_off = np.fmax(_held(_as_gain(shifts)), errors)[place]
    said = Message("drift.beyond", what=worded(quantity), error=least_off, drift=window.now.drift)
    fault = StepFault(window.now.step, quantity, "statistics", said, sizes[place])
    if not window.before:
        return fault
    return lookout.traced_back(fault, window, lambda x: x.shift[place])


def _as_gain(shifts: Array) -> Array:
    """Over the reference's size, as a reader expects, and not over the mean of both."""
    return np.asarray(2 * shifts / (2 - shifts))


def _drift(window: NearSteps) -> float:
    return max(x.drift for x in window.after)


def _growth(window: NearSteps) -> float:
    """While the weights part quickly, the steps before understate the noise by this factor."""
    return max(_drift(window) / (float(np.mean([x.drift for x in window.before])) or 1), 1)


def _held(moves: Array) -> Array:
    """How far each quantity stays to one side, in all these steps."""
    return np.maximum(np.maximum(moves.min(0), -moves.max(0)), 0)
