"""Whether a tensor differs only because its reference holds another tensor's values."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import islice

from opdiff.core import boxes, thresholds
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.diagnosis.evidence.replaying import focus
from opdiff.diagnosis.flow import Flow, Reading
from opdiff.diagnosis.inserted import computing_readers
from opdiff.diagnosis.tolerance.one_tensor import judge
from opdiff.metrics.copies import same_bytes
from opdiff.metrics.measure import measure, measure_arrays

_CHAIN = 8  # in-place layers in a row
_MOST_SWAPS = 8
_READ = 1 << 21  # elements


class MixUps:
    """Finds wrong references. It keeps what it learns of the graph, for the next output."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.readers = cache(partial(computing_readers, flow))
        self.readers_agree = cache(partial(_consumers_agree, flow))

    def found(self, op: Op, result: Reading, is_replayed: bool) -> str | None:
        """The proof that this result's reference holds another tensor's values, if it does.

        `is_replayed` means that a replay gives the device's values, and not the reference's.
        """
        if evidence := self.in_place(op, result):
            return evidence
        if result.levels.error < thresholds.GROSS or not self.readers_agree(op.name):
            return None
        swapped = _swapped(self._diverging, result)
        return swapped or (Message("excuse.contradicted") if is_replayed else None)

    def in_place(self, op: Op, result: Reading) -> str | None:
        return _overwritten_in_place(self._flow, op, result, self.readers)

    @cached_property
    def _diverging(self) -> list[Reading]:
        return [x for x in map(self._flow.reading, self._flow.witness) if x and x.divergence]


def _consumers_agree(flow: Flow, producer: str) -> bool:
    """Whether the operators that compute on this one's results were all compared, and agree."""
    if not flow.graph.consumers[producer]:
        return False  # whatever merely runs next proves nothing
    consumers = computing_readers(flow, producer)
    ports = [port for name in consumers for port in flow.ports.get(name, [Port(name, 0)])]
    readings = list(map(flow.reading, ports))
    return bool(readings) and all(each and not each.divergence for each in readings)


def _overwritten_in_place(
    flow: Flow, op: Op, result: Reading, consumers_of: Callable[[str], list[str]]
) -> str | None:
    """The proof that its reference holds a later layer's values.

    Caffe's in-place layers, and TensorFlow's fusions, leave those behind.
    """
    assert result.row.reference
    if not result.stats.reference.std or result.stats.nonfinite_mismatches:
        return None  # any two tensors of zeros are equal
    ours, name, is_altered = result.row.reference.tensor, op.name, False
    for _ in range(_CHAIN):
        consumers = consumers_of(name)
        if len(consumers) != 1 or traits(flow.graph.ops[consumers[0]].type) & Trait.MOVES:
            return None
        name = consumers[0]
        later_op = flow.graph.ops[name]
        kind = traits_of_any((later_op.type, *later_op.original_types))
        is_altered = is_altered or bool(kind & Trait.ALTERS_IN_PLACE)
        for later in filter(None, map(flow.reading, flow.ports.get(name, ()))):
            assert later.row.reference
            theirs = later.row.reference.tensor
            if theirs == ours or theirs.nbytes != ours.nbytes or not same_bytes(ours, [theirs])[0]:
                return None
            # Equal references prove nothing if the layers in between had nothing to change.
            has_changed = not later.divergence or not _has_same_bytes(later, result)
            if (is_altered and has_changed) or _agrees_once_rectified(result):
                return Message("excuse.in_place", other=later.row.origin)
            if not later.divergence:
                return None
    return None


def _has_same_bytes(one: Reading, other: Reading) -> bool:
    """Whether the device saved the same for both."""
    assert one.row.actual and other.row.actual
    ours, theirs = one.row.actual.tensor, other.row.actual.tensor
    return ours.nbytes == theirs.nbytes and same_bytes(ours, [theirs])[0]


def _agrees_once_rectified(result: Reading) -> bool:
    assert result.row.actual and result.row.reference
    view = result.row.actual
    if view.tensor.dtype.kind != "float":
        return False
    box = boxes.slab(view.shape, focus(view.shape, result), _READ)
    ceiling = 6 if result.stats.reference.max == 6 else None  # ReLU6
    rectified = boxes.read(view, box).clip(0, ceiling)
    stats = measure_arrays(rectified, boxes.read(result.row.reference, box))
    return judge(stats, result.tolerance) is None


def _swapped(diverging: list[Reading], result: Reading) -> str | None:
    assert result.row.actual
    view = result.row.actual
    others = (x for x in diverging if x.row.origin != result.row.origin)
    for other in islice(others, _MOST_SWAPS):
        reference = other.row.reference
        if reference and reference.shape == view.shape and reference.tensor.dtype.kind != "bool":
            stats = measure(view, reference)
            if stats.reference.std and judge(stats, result.tolerance) is None:
                return Message("excuse.swapped", other=other.row.origin)
    return None
