"""An optimiser's update, measured by itself. Beside its weight, it is too small to show."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array, DType

STATE_KEYS = ("exp_avg", "exp_avg_sq", "momentum_buffer")  # that `due_update` reads


class UpdateError(NamedTuple):
    floors: float  # from the update that was due
    error: float  # the same, relative to that update
    due: float  # its mean size
    lost: float  # the share of it that was due to elements that did not move


def due_update(
    settings: Mapping[str, Any], before: Array, gradient: Array, state: Mapping[str, Array]
) -> Array | None:
    """What Adam, AdamW or SGD adds to a weight, from the optimiser's state after that step.

    None if the settings or the state are of another kind.
    """
    rate, decay = settings.get("lr", 0), settings.get("weight_decay", 0)
    if not _are_numbers(rate, decay):
        return None
    if "exp_avg_sq" not in state:
        change, momentum = gradient + decay * before, settings.get("momentum")
        if "momentum_buffer" in state:
            if not _are_numbers(momentum):
                return None
            speed = state["momentum_buffer"]
            change = change + momentum * speed if settings.get("nesterov") else speed
        return np.asarray(-rate * change)
    betas, count, eps = (settings.get(name) for name in ("betas", "step", "eps"))
    if not (isinstance(betas, list | tuple) and len(betas) == 2 and "exp_avg" in state):
        return None
    if not (_are_numbers(*betas, count, eps) and all(0 <= x < 1 for x in betas) and count > 0):  # type: ignore[operator]
        return None
    first, second = (1 - beta**count for beta in betas)
    change = state["exp_avg"] / first / (np.sqrt(state["exp_avg_sq"] / second) + eps)
    is_decoupled = settings.get("decoupled_weight_decay") or settings.get("optimizer") == "AdamW"
    return np.asarray(-rate * (change + (decay if is_decoupled else 0) * before))


def weigh_update(
    before: Array, after: Array, due: Array, stored: DType, computed: DType
) -> UpdateError:
    """The floor is one rounding of the weight as it is `stored`, and one of the update itself."""
    moved, sizes = after - before, np.abs(due)
    size, total = _rms(due), float(sizes.sum())
    step = max(computed.roundoff, thresholds.FLOAT32_STEP)
    rounding = stored.roundoff * np.maximum(np.abs(before), np.abs(after)) + stored.smallest
    error = moved - due
    return UpdateError(
        _rms(error / (rounding + step * (sizes + size))),
        _rms(error) / size if size else math.inf if error.any() else 0.0,
        total / due.size,
        float(sizes[moved == 0].sum()) / total if total else 0.0,
    )


def lost_share(weights: Sequence[tuple[UpdateError, int]]) -> float:
    """Of a whole step's update. Each weight comes with its number of elements."""
    total = sum(each.due * size for each, size in weights)
    return sum(each.due * size * each.lost for each, size in weights) / total if total else 0.0


def _rms(values: Array) -> float:
    return math.sqrt(np.vdot(values, values) / values.size)


def _are_numbers(*values: object) -> bool:
    return all(type(x) in (int, float) for x in values)
