"""An operator's own error: its dumped result against its replay, beside the rounding floor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.layouts import Shape
from opdiff.core.precision import coarsest, precision_of
from opdiff.core.stats import Stats
from opdiff.core.view import View
from opdiff.diagnosis import kinds
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.judge import judge
from opdiff.diagnosis.levels import NO_ERROR, Levels, own_allowance
from opdiff.diagnosis.replay.call import Declined, Knob
from opdiff.diagnosis.replay.compiled import CompiledReplay
from opdiff.metrics.measure import measure_arrays

if TYPE_CHECKING:
    from opdiff.diagnosis.replay.original import Original, OriginalReplay

SAMPLE = 1 << 12  # elements, for a first look
SLAB = 1 << 21  # elements held at a time
_FLOOR_MARGIN = 3  # one draw of rounding errors against another


class Replay(Protocol):
    def run(self, box: Box, turned: Mapping[str, Any] | None = None) -> Array: ...

    def knobs(self) -> list[Knob]: ...

    def on_reference(self) -> Replay | None:
        """The same computation on the reference's inputs, if it has them all."""


class OwnError(NamedTuple):
    """What replay found in one box of an output."""

    replay: Replay
    shape: Shape
    box: Box
    expected: Array | None  # kept only for a fault
    focus: tuple[int, ...]  # where it is worst
    levels: Levels
    allowed: Levels
    out_of_range: bool  # the right result is too large or too small for the dtype
    in_model: bool = False  # `replay` runs the model's nodes
    # The device computed rightly, but what it was given to compute is not the reference's model.
    source_differs: bool = False

    @property
    def is_fault(self) -> bool:
        return self.levels.over(self.allowed) > 1

    def whole(self) -> Array:
        return self.replay.run(boxes.whole(self.shape))


class Examiner:
    """Replays one output, as cheaply as the question allows."""

    def __init__(self, flow: Flow, port: Port, original: Original | None) -> None:
        self.flow, self.port, self.original = flow, port, original
        self.op, self.reading = flow.graph.ops[port.op], flow.reading(port)
        view = flow.rows[flow.witness[port]].actual
        assert view
        self.view = view
        self.step = own_step(flow, port)

    def examine(self, thorough: bool) -> OwnError | None:
        """None if the operator cannot be replayed, or its replay cannot be trusted."""
        if 0 in self.view.shape or self.view.tensor.dtype.kind == "complex":
            return None
        in_model = _attempt(self._against_model)
        if in_model and not in_model.is_fault:
            return _attempt(self._checked_on_reference, in_model)
        # The dumped constants are exactly the device's, so this replay has the lower floor.
        compiled = _attempt(self._against_compiled, thorough)
        if in_model is None or (compiled and compiled.is_fault and not compiled.source_differs):
            return compiled
        in_model = _attempt(self._above_floor, in_model)
        if in_model and in_model.is_fault:
            return in_model._replace(source_differs=compiled is not None)
        return compiled or in_model

    def _against_model(self) -> OwnError | None:
        replay = self.original.replay(self.flow, self.port) if self.original else None
        if replay is None:
            return None
        return self._compare(replay, boxes.whole(self.view.shape))._replace(in_model=True)

    def _above_floor(self, found: OwnError) -> OwnError:
        """Allow what rounding the model's constants and inner results can do."""
        assert found.expected is not None
        rounded = cast("OriginalReplay", found.replay).rounded(found.box, self.step)
        floor = Levels.of(self._stats(self._typed(rounded), self._typed(found.expected)))
        # Rounded weights can err all one way, and one draw says little about how far.
        floor = floor._replace(bias=max(floor.bias, floor.error / 2))
        allowed = found.allowed.joined(floor.times(_FLOOR_MARGIN))
        expected = found.expected if found.levels.over(allowed) > 1 else None
        return found._replace(allowed=allowed, expected=expected)

    def _against_compiled(self, thorough: bool) -> OwnError | None:
        if (replay := CompiledReplay.of(self.flow, self.port, self.view)) is None:
            return None
        shape, centre = self.view.shape, focus(self.view, self.reading)
        parts = [boxes.slab(shape, centre, SLAB)]
        if thorough or (self.reading and self.reading.divergence and math.prod(shape) <= SLAB):
            parts += [box for box in boxes.slabs(shape, SLAB) if box != parts[0]]
        elif not (found := self._compare(replay, boxes.sample(shape, centre, SAMPLE))).is_fault:
            parts = []
        for box in parts:
            if (found := self._compare(replay, box)).is_fault:
                break
        return self._checked_on_reference(found)

    def _checked_on_reference(self, found: OwnError) -> OwnError | None:
        """Fed the reference's inputs, a replay that means the right thing gives its result."""
        reading = self.reading
        if reading is None or not (found.is_fault or reading.divergence):
            return found
        assert reading.row.reference
        centre = found.focus if found.is_fault else focus(self.view, reading)
        box = boxes.sample(self.view.shape, centre, 4 * SAMPLE)
        reference = boxes.read(reading.row.reference, box)

        def against_reference(values: Array) -> Stats:
            return self._stats(self._typed(values), reference)

        device = against_reference(boxes.read(self.view, box))
        if (sound := found.replay.on_reference()) is None:
            is_closer = against_reference(found.replay.run(box)).rms_error < device.rms_error
            return found if found.is_fault and (is_closer or device.nonfinite_mismatches) else None
        left = against_reference(sound.run(box))
        # Where large terms cancel, even the reference's own rounding is past the tolerance.
        is_small = Levels.of(left).error < Levels.of(device).error / (2 if found.is_fault else 10)
        if judge(left, reading.tolerance) is None or is_small:
            return found
        if found.is_fault:
            return None
        return found._replace(levels=Levels.of(reading.stats), source_differs=True, in_model=False)

    def _compare(self, replay: Replay, box: Box) -> OwnError:
        expected = self._typed(replay.run(box))
        stats, dtype = self._stats(boxes.read(self.view, box), expected), self.view.tensor.dtype
        allowed = own_allowance(self.step)
        if dtype.kind != "float" and self.port not in self.flow.plan.coded:
            allowed = NO_ERROR.times(1)  # any difference counts
        # Kernels reach these functions' tails through sums near 1, which round them away.
        faint = stats.worst_dense_slice
        if faint and faint.error_rms < 2 * self.step and kinds.is_a(self.op, kinds.EXPONENTIAL):
            allowed = allowed._replace(slice=math.inf)
        levels, values = Levels.of(stats), stats.reference
        is_fault = levels.over(allowed) > 1
        # The statistics leave out the places where the device holds inf, so they cannot tell.
        is_beyond = is_fault and not np.all(np.abs(expected) <= np.float64(dtype.largest))
        worst = _worst_place(stats, allowed.slice) or (0,) * len(box)
        return OwnError(
            replay=replay,
            shape=self.view.shape,
            box=box,
            expected=expected if is_fault else None,
            focus=tuple(part.start + index for part, index in zip(box, worst, strict=True)),
            levels=levels,
            allowed=allowed,
            out_of_range=is_beyond or values.rms < dtype.smallest / self.step,
        )

    def _typed(self, result: Array) -> Array:
        dtype = np.dtype(self.view.tensor.dtype.decoded)
        return result.astype(np.promote_types(dtype, np.float32) if dtype.kind == "f" else dtype)

    def _stats(self, actual: Array, expected: Array) -> Stats:
        return measure_arrays(*self.flow.without_mask(self.op.name, actual, expected))


def _attempt(replay: Callable[..., OwnError | None], *args: Any) -> OwnError | None:
    try:
        with np.errstate(all="ignore"):  # a worker thread does not inherit this from `diagnose`
            return replay(*args)
    except (Declined, OpdiffError):
        return None


def focus(view: View, reading: Reading | None) -> tuple[int, ...]:
    """Where the comparison with the reference saw the most harm."""
    worst = reading and _worst_place(reading.stats, reading.tolerance.slice)
    return worst or (0,) * len(view.shape)


def _worst_place(stats: Stats, slice_limit: float) -> tuple[int, ...] | None:
    if stats.first_nonfinite_mismatch is not None:
        return stats.first_nonfinite_mismatch
    # Error all over is best seen from the start, where rearrangements begin.
    if stats.worst_element is None or stats.typical_error > 0.3:
        return None
    place, part = list(stats.worst_element.index), stats.worst_dense_slice
    if part and part.axis < len(place) and Levels.of(stats).slice > slice_limit:
        place[part.axis] = part.index
    return tuple(place)


def own_step(flow: Flow, port: Port) -> float:
    """The rounding step of the arithmetic inside one operator."""
    op = flow.graph.ops[port.op]
    numbers = [flow.witness[port], *(flow.input_row(op, slot) for slot in flow.input_slots(op))]
    views = [flow.rows[number].actual for number in numbers if number is not None]
    dtypes = [view.tensor.dtype for view in views if view]
    dtypes += [info.dtype for info in op.outputs if info.dtype]
    if kinds.is_a(op, kinds.MULTIPLIES_MATRICES):
        dtypes.append(FLOAT16)  # matrix units can round float32 to about this
    quantised = ["int8"] if op.name in flow.plan.quantised else []
    return flow.tolerances[coarsest([*map(precision_of, dtypes), *quantised])].step
