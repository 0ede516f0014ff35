"""From a compiled operator's output to the reference tensor that should equal it."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from opdiff.core.compact import make
from opdiff.core.dtypes import UINT8
from opdiff.core.graph import INPUT_TYPES, Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.pairing import quantisation
from opdiff.pairing.operators import Operators
from opdiff.pairing.origins import AIPP, CONVERSION_TYPES, Origins, Traced, is_conversion, is_piece
from opdiff.pairing.plan import Unpaired
from opdiff.pairing.references import References

_CODES = Message("pairing.codes")
_RAW_IMAGE = Message("pairing.raw_image")


class Matcher:
    def __init__(
        self,
        operators: Operators,
        origins: Origins,
        references: References,
        coded: Collection[Port],
    ) -> None:
        self._graph, self._records = operators.graph, operators.records
        self._guessed = operators.guessed
        self._origins, self._references, self._coded = origins, references, coded
        self._raw_images = _raw_images(self._graph)

    def trace(self, port: Port) -> Traced:
        op = self._graph.ops.get(port.op)
        # A guessed edge is no basis for more.
        if op and (self._guessed or not is_conversion(op)):
            origin = self._origins.own(op, port.slot)
            return make(Traced, (port, port if origin == port else origin))  # one object fewer
        return self._origins.trace(port, self._references.has)

    def reference(self, tensor: Tensor, port: Port, traced: Traced) -> Tensor:
        """What `tensor`, which is `port` or a copy of it, should equal. Raises Unpaired."""
        producer = self._graph.ops.get(traced.source.op)
        if producer is None:
            if traced.origin is None:
                raise Unpaired("internal", Message("pairing.unknown_producer"))
        elif producer.name in self._raw_images:
            raise Unpaired("internal", _RAW_IMAGE)
        found = self._look_up(producer, traced.origin)
        if tensor.dtype.kind == "int" and found.dtype.kind == "float":
            # Graphs and dumps do not always show AIPP, or the edges of a quantised region.
            if tensor.dtype is UINT8 and producer and producer.type in INPUT_TYPES:
                raise Unpaired("internal", _RAW_IMAGE)
            if self._coded and self._guessed:
                raise Unpaired("quantised", _CODES)
        elif found.dtype.kind == "int" and tensor.dtype.kind == "float" and self._against_codes:
            raise Unpaired("no_reference", Message("pairing.reference_codes"))
        return found

    @cached_property
    def _against_codes(self) -> bool:
        records = self._references.run.ops
        return any(quantisation.is_added(name) for op in records for name in (op.name, op.type))

    def _look_up(self, producer: Op | None, origin: Port | None) -> Tensor:
        if origin is None:
            if producer and (producer.is_multiop or not producer.originals or is_piece(producer)):
                raise Unpaired("internal", Message("pairing.made_by_compiler"))
            raise Unpaired("no_reference", Message("pairing.unknown_origin"))
        references = self._references
        if self._guessed and producer:
            record = self._records[producer.name]
            namesake = references.run.counterpart(record) if origin.op == producer.name else None
            if producer.type in CONVERSION_TYPES and (not namesake or references.run.is_device):
                raise Unpaired("internal", Message("pairing.conversion"))
            origin = Port(namesake.name, origin.slot) if namesake else origin
        try:
            return references.get(origin)
        except Unpaired as why:
            if why.skip == "no_reference" and quantisation.is_added(origin.op):
                reason = Message("pairing.added_by_quantiser", origin=origin)
                raise Unpaired("no_reference", reason) from None
            raise


def _raw_images(graph: Graph) -> set[str]:
    """AIPP converts its input on the device, as an operator or inside the first one."""
    inputs = {op.name for op in graph.ops.values() if op.type in INPUT_TYPES}
    readers = [(name, op) for op in graph.ops.values() for name, _ in op.inputs if name in inputs]
    raw = {name for name, op in readers if op.type == AIPP or "aipp" in op.attrs}
    return raw | {name for name in inputs if graph.ops[name].type == "AippData"}
