"""Do the device's values lie on a coarse grid, each at a point next to what it should be?"""

from collections.abc import Iterator

import numpy as np

from opdiff.causes.probe import RARE, Guess, Probe
from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.replay.rounding import is_held

# The steps that are tried for a few values, as shares of their least gap. It bounds the cost.
_SHARES = np.geomspace(1.1, 1 / 16, 4096)
_FEW = 64


def even_grid(probe: Probe) -> Iterator[Guess]:
    levels = np.unique(probe.sample[0]).astype(np.float64)
    if levels.size < 2 or not (step := _step(probe, levels)):
        return
    # The dtype's own least step is no choice of the device, and a grid makes errors of its size.
    least = probe.narrow_type.smallest if probe.is_float else 1
    is_coarse = step > max(probe.noise.bias * probe.size, least / thresholds.BETTER)
    if not is_coarse or step > thresholds.CLEARLY * np.abs(np.subtract(*probe.sample)).max():
        return
    yield Guess("quantisation_step", Message("evidence.lattice", step=step), probe.within(step / 2))
    if (
        levels.size > thresholds.FIT_BY_CHANCE + 1
    ):  # within a whole step of very few, any values fit
        moved = probe.within(step)
        for down in (1, np.sign(probe.expected)):  # floor, and truncation
            cut = np.where(down * (moved - probe.expected) < 0, moved, probe.expected)
            yield Guess("quantisation_step", Message("evidence.lattice_down", step=step), cut)


def _step(probe: Probe, levels: Array) -> float | None:
    """The step between the distinct values, unless they would lie so near to it by chance."""
    anchor = levels[np.abs(levels).argmin()]
    distances = levels[levels != anchor] - anchor
    step, is_full = np.abs(distances).min(), 2 * levels.size < probe.sample[0].size
    if not is_full:  # neighbouring points may be empty
        if np.diff(levels).min() * _SHARES[0] <= probe.noise.bias * probe.size:
            return None  # no finer grid is coarse
        near, steps = distances[np.abs(distances).argsort()[:_FEW]], np.diff(levels).min() * _SHARES
        agreement = np.cos(2 * np.pi * near / steps[:, None]).mean(1)
        step = steps[np.argmax(agreement >= (1 - thresholds.OFF_LATTICE) * agreement.max())]
    for reach in (4, 16, 64, 256):  # the step is known only to the stored precision
        points = np.rint(distances / step)
        if (near := (np.abs(points) <= reach) & (points != 0)).any():
            step = distances[near] @ points[near] / (points[near] @ points[near])
    slack = probe.view.tensor.dtype.roundoff * (np.abs(distances + anchor) + abs(anchor)) / step
    if np.any(
        np.abs(distances / step - np.rint(distances / step)) > 2 * slack + thresholds.OFF_LATTICE
    ):
        return None
    chance = np.minimum(2 * (slack + thresholds.OFF_LATTICE), 1).prod() * np.ptp(levels) / step
    return float(step) if is_full or chance < RARE else None


def fewer_bits(probe: Probe) -> Iterator[Guess]:
    """The grid of a narrower float type, whose roundings are then all the error."""
    values = np.unique(probe.sample[0])
    # Whole numbers and subnormal ones have few bits anyway.
    values = values[
        (values != np.rint(values)) & (np.abs(values) >= probe.narrow_type.least_normal)
    ]
    if values.size < thresholds.TELLING:
        return
    bits = next((n for n in range(1, 16) if is_held(values, 2.0**-n).all()), None)
    if bits and (step := 2.0**-bits) > probe.noise.error:
        margin = thresholds.SLIGHT_STEPS * step * (np.abs(probe.expected) + np.float32(probe.size))
        yield Guess("quantisation_step", Message("evidence.bits", bits=bits), probe.within(margin))
