"""Looking up reference tensors, and saying why when there is none."""

from __future__ import annotations

import bisect
from functools import cached_property
from itertools import takewhile

from opdiff.core.graph import Graph, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.run import OpRecord, Run, Slots, mangle, spellings
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.pairing.groups import number_groups
from opdiff.pairing.originals import as_in_model
from opdiff.pairing.origins import CONVERSION_TYPES, Origins, output_info
from opdiff.pairing.plan import Unpaired

_RecordSlot = tuple[OpRecord, Slots, int]


def usable(record: OpRecord, slots: Slots, slot: int) -> Tensor | None:
    """The tensor in a slot, None if the slot is empty, or Unpaired if it cannot be read."""
    if record.damage:
        raise Unpaired("damaged", record.damage)
    tensor = slots.get(slot)
    if isinstance(tensor, Unreadable):
        raise Unpaired("damaged" if tensor.damaged else "unsupported", tensor.reason)
    return tensor


class References:
    """The reference run, by the original model's tensor names."""

    def __init__(self, run: Run, graph: Graph | None, asking: Graph) -> None:
        """`graph` is the one that the reference run was compiled to, if it was and it is known."""
        self.run, self._graph, self._asking = run, graph and as_in_model(graph, None), asking

    def has(self, origin: Port) -> bool:
        return self._locate(origin) is not None

    def get(self, origin: Port) -> Tensor:
        place = self._locate(origin)
        if place is None:
            lacking = Message("pairing.no_reference", origin=origin)
            raise Unpaired("no_reference", sentences(lacking, self.nearest(origin.op)))
        record, slots, slot = place
        if not record.exact_name and origin.op in self._rivals:
            raise Unpaired(
                "no_reference",
                Message("pairing.same_reference_name", names=self._rivals[origin.op]),
            )
        tensor = usable(record, slots, slot)
        if tensor is None:
            raise Unpaired(
                "no_reference", Message("pairing.no_such_output", op=origin.op, slot=slot)
            )
        if self._graph and origin in self._compiled_ports:
            port = self._compiled_ports[origin]
            info = output_info(self._graph.ops[port.op], port.slot)
            shape = info.origin_shape if tensor.origin_shape is None else tensor.origin_shape
            layout = tensor.origin_layout or info.origin_layout
            return tensor._replace(origin_shape=shape, origin_layout=layout)
        return tensor

    def _locate(self, origin: Port) -> _RecordSlot | None:
        if self._graph and origin in self._compiled_ports:
            return self._place_of(self._graph, self._compiled_ports[origin])
        if self.run.is_device and origin in self._named_by_headers:
            return self._named_by_headers[origin]
        record = self.run.find(origin.op)
        if record and self.run.is_device:
            tensor = record.outputs.get(origin.slot)
            if isinstance(tensor, Tensor) and tensor.origin not in (None, origin):
                return None  # a fusion of that name, which holds a later node's result
        return (record, record.outputs, origin.slot) if record else None

    def _place_of(self, graph: Graph, port: Port) -> _RecordSlot | None:
        """An output or, as with a model's inputs that are not dumped, a consumer's copy."""
        record = self.run.find(port.op)
        if record and (record.outputs or record.damage):
            return record, record.outputs, port.slot
        for name in graph.consumers[port.op]:
            reader, ports = self.run.find(name), graph.ops[name].inputs
            if reader and port in ports and ports.index(port) in reader.inputs:
                return reader, reader.inputs, ports.index(port)
        return None

    @cached_property
    def _named_by_headers(self) -> dict[Port, _RecordSlot]:
        """Conversions only repeat a tensor, and are sometimes mislabelled."""
        return {
            tensor.origin: (record, record.outputs, slot)
            for record in self.run.ops
            if record.type not in CONVERSION_TYPES
            for slot, tensor in record.outputs.items()
            if isinstance(tensor, Tensor) and tensor.origin
        }

    @cached_property
    def _compiled_ports(self) -> dict[Port, Port]:
        """Which output of the reference's graph holds each original tensor."""
        assert self._graph
        origins = Origins(self._graph, number_groups(self._graph), {})
        return {
            origin: Port(op.name, slot)
            for op in self._graph.ops.values()
            if op.originals != ()
            for slot in range(len(op.outputs) or 1)
            if (origin := origins.own(op, slot))
        }

    @cached_property
    def _rivals(self) -> dict[str, list[str]]:
        """The original names that spell the same file name as another."""
        ops = self._asking.ops.values()
        names = {name for op in ops for name in op.original_names}
        names.update([info.origin.op for op in ops for info in op.outputs if info.origin])
        if len(spellings(names)) == len(names):
            return {}  # as nearly always
        spelled: dict[str, list[str]] = {}
        for name in names:
            spelled.setdefault(mangle(name), []).append(name)
        return {x: sorted(alike) for alike in spelled.values() if alike[1:] for x in alike}

    def nearest(self, name: str) -> str:
        """Neighbours in sorted order, forwards and backwards: thousands can be missing at once."""
        key = mangle(name).lower()
        scores: dict[str, int] = {}
        for direction, names in self._sorted.items():
            text = key[::direction]
            at = bisect.bisect(names, (text, ""))
            for spelled, known in names[max(at - 2, 0) : at + 2]:
                shared = sum(1 for _ in takewhile(bool, map(str.__eq__, text, spelled)))
                scores[known] = scores.get(known, 0) + shared
        best = sorted(filter(scores.get, scores), key=lambda known: -scores[known])[:3]
        return Message("core.nearest", names=best) if best else ""

    @cached_property
    def _sorted(self) -> dict[int, list[tuple[str, str]]]:
        names = [(mangle(op.name).lower(), op.name) for op in self.run.ops]
        return {way: sorted((key[::way], name) for key, name in names) for way in (1, -1)}
