"""An operator's rows: each tensor and its reference in one shape, or the reason why not."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opdiff.core.compact import make
from opdiff.core.graph import Op, Port, TensorInfo
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.precision import PRECISIONS
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.core.view import View
from opdiff.pairing import shapes
from opdiff.pairing.matching import Matcher
from opdiff.pairing.operators import UNKNOWN, Operators
from opdiff.pairing.origins import UNSTATED, output_info
from opdiff.pairing.plan import Row, Unpaired
from opdiff.pairing.references import usable
from opdiff.pairing.upstream import coarseness

if TYPE_CHECKING:
    from opdiff.core.result import Direction, Skip

Convert = Callable[[Tensor, TensorInfo], Tensor]


@dataclass
class RowMaker:
    operators: Operators
    matcher: Matcher
    twins: Mapping[str, OpRecord]
    constants: frozenset[str]
    coarseness: Mapping[str, int]
    convert: Convert | None
    _paired: dict[Port, Row] = field(default_factory=dict)  # outputs' rows, for their consumers

    def rows_of(self, op: Op) -> list[Row]:
        """An operator's rows, inputs first. Call this for producers before their consumers."""
        name = op.name
        record = self.operators.records.get(name)
        if record is None:
            doubt = self.operators.ambiguous.get(name)
            return [Row(name, None, 0, skip="damaged", reason=doubt)] if doubt else []
        if record.damage:
            return [Row(name, None, 0, skip="damaged", reason=record.damage)]
        twin, rows = self.twins.get(name), []
        for slot, tensor in sorted(record.inputs.items()):
            port = op.inputs[slot] if slot < len(op.inputs) else UNKNOWN
            copy = None if twin else self._copy(name, slot, tensor, port)
            rows.append(copy or self._row(op, twin, "input", slot, tensor, port))
        for slot, tensor in sorted(record.outputs.items()):
            port = make(Port, (name, slot))
            rows.append(row := self._row(op, twin, "output", slot, tensor, port))
            if row.paired_by_origin:
                self._paired[port] = row
        if twin and record.outputs:
            for slot in sorted(twin.outputs.keys() - record.outputs.keys()):
                reason = Message("pairing.only_in_reference")
                rows.append(Row(name, "output", slot, skip="not_dumped", reason=reason))
        return rows or [Row(name, None, 0, skip="not_dumped", reason=Message("pairing.empty_dump"))]

    def _copy(self, name: str, slot: int, tensor: Tensor | Unreadable, port: Port) -> Row | None:
        """Most inputs are stored just as their producer's output, and pair as it did."""
        made = self._paired.get(port)
        if not (made and made.actual and isinstance(tensor, Tensor)):
            return None
        first, recipe = made.actual
        if shapes.storage(tensor) != shapes.storage(first):
            return None
        return make(Row, (name, "input", slot, port, make(View, (tensor, recipe)), *made[5:]))

    def _row(
        self,
        op: Op,
        twin: OpRecord | None,
        direction: Direction,
        slot: int,
        tensor: Tensor | Unreadable,
        port: Port,
    ) -> Row:
        name, link = op.name, None if port is UNKNOWN else port
        if isinstance(tensor, Unreadable):
            skip: Skip = "damaged" if tensor.damaged else "unsupported"
            return Row(name, direction, slot, link, skip=skip, reason=tensor.reason)
        is_input = direction == "input"
        traced = source, origin = self.matcher.trace(port)
        is_copy = is_input or source != port
        stated = self._stated(op, slot, is_input, port, source) if is_copy else None
        stated = stated or (output_info(op, slot),)
        if self.convert:
            tensor = self.convert(tensor, stated[0])
        reference = None
        try:
            if twin:
                reference = usable(twin, twin.inputs if is_input else twin.outputs, slot)
            by_origin = reference is None
            if reference is None:
                reference = self.matcher.reference(tensor, port, traced)
            elif twin and not origin:
                origin = Port(twin.name, slot)
            if self.convert:
                reference = self.convert(reference, stated[0])
            produced = self._produced_shape(source) if is_copy else None
            view, other, remark = shapes.align(tensor, stated, reference, produced)
        except Unpaired as why:
            view = shapes.logical_view(tensor, *stated) or shapes.stored_view(tensor)
            unused = shapes.stored_view(reference) if reference else None
            shown = None if why.skip == "unsupported" and reference else view
            return Row(name, direction, slot, link, shown, unused, origin, *self._excuse(port, why))
        level = self.coarseness.get(port.op, self.coarseness[name])
        precision = PRECISIONS[max(level, coarseness(tensor.dtype), coarseness(reference.dtype))]
        return Row(
            name, direction, slot, link, view, other, origin, None, remark, precision, by_origin
        )

    def _excuse(self, port: Port, why: Unpaired) -> tuple[Skip, str]:
        """Some tensors are not expected to fit anything in the reference."""
        if port.op in self.constants and why.skip in ("no_reference", "internal"):
            return "constant", Message("pairing.constant_without_reference")
        if why.skip == "shape_mismatch":
            if port.op in self.constants:
                return "constant", Message("pairing.constant_reshaped")
            if self._stays_in_l1(port):
                return "internal", Message("pairing.inside_l1")
        return why.skip, why.reason

    def _stays_in_l1(self, port: Port) -> bool:
        graph = self.operators.graph
        if port.op not in graph.ops or not (group := graph.ops[port.op].l1_group):
            return False
        readers = [graph.ops[name] for name in graph.consumers[port.op]]
        return {op.l1_group for op in readers if port in op.inputs} == {group}

    def _stated(
        self, op: Op, slot: int, is_input: bool, port: Port, source: Port
    ) -> tuple[TensorInfo, ...]:
        """What the graph says of a copy, the nearest statement first."""
        own = op.input_infos[slot : slot + 1] if is_input else ()
        return *own, self._info(port), self._info(source)

    def _info(self, port: Port) -> TensorInfo:
        op = self.operators.graph.ops.get(port.op)
        return output_info(op, port.slot) if op else UNSTATED

    def _produced_shape(self, source: Port) -> Shape | None:
        record, info = self.operators.records.get(source.op), self._info(source)
        tensor = record.outputs.get(source.slot) if record else None
        view = shapes.logical_view(tensor, info) if isinstance(tensor, Tensor) else None
        return view.shape if view else info.origin_shape or info.shape
