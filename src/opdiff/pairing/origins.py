"""Which tensor of the original model a compiled operator's output holds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

from opdiff.core.graph import CONSTANT_TYPES, Graph, Op, Port, TensorInfo
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor
from opdiff.pairing.originals import bare

CONVERSION_TYPES = frozenset({"Cast", "TransData", "TransDataRNN"})
AIPP = "Aipp"
UNSTATED = TensorInfo()
_COPY_TYPES = ("Identity", "MemcpyAsync", "MemcpyAddrAsync")
_PIECE = "PartitionedCall_"


class Traced(NamedTuple):
    source: Port  # the output behind any conversions
    origin: Port | None


def is_conversion(op: Op) -> bool:
    return op.type in CONVERSION_TYPES or (op.originals == () and op.type in _COPY_TYPES)


def is_piece(op: Op) -> bool:
    """Whether it ends in one of the operators into which ATC expanded a node."""
    return bool(op.originals) and _PIECE in op.name


def output_info(op: Op, slot: int) -> TensorInfo:
    return op.outputs[slot] if slot < len(op.outputs) else UNSTATED


class Origins:
    def __init__(
        self, graph: Graph, groups: Mapping[str, int], records: Mapping[str, OpRecord]
    ) -> None:
        """`records` are those whose headers may name origins."""
        self._graph, self._groups, self._records = graph, groups, records
        self._traced: dict[Port, tuple[Port, Port | None, Port | None]] = {}  # with origin, label

    def own(self, op: Op, slot: int) -> Port | None:
        """What the graph, or else the dump's header, says of this very output."""
        tensor = self._dumped(op, slot)
        if origin := output_info(op, slot).origin or (tensor and tensor.origin):
            if origin.op.startswith(_PIECE) and op.originals and origin.op not in op.originals:
                return self._of_piece(op, origin.op, origin.slot)
            return Port(bare(origin.op), origin.slot)
        if op.type == AIPP and op.inputs:  # it makes what the original model takes as input
            return op.inputs[0] if op.inputs[0].op else None
        if op.originals is None:
            return None if op.is_multiop else Port(op.name, slot)
        if len(set(op.originals)) != 1:
            return None
        if op.name.startswith(_PIECE):
            return self._of_piece(op, op.name, slot)
        return (
            Port(op.originals[0], slot) if self._group_sizes[self._groups[op.name]] == 1 else None
        )

    def _of_piece(self, op: Op, piece: str, slot: int) -> Port | None:
        """ATC expands some nodes. The result is that of the one piece that others read."""
        names = op.original_names
        node = max(
            (x for x in names if piece.startswith(f"{_PIECE}{x}_")), key=len, default=names[-1]
        )
        exits = self._exits.get(node, set())
        return Port(node, slot) if exits == {op.name} else None

    @cached_property
    def _exits(self) -> dict[str, set[str]]:
        """For each original node, those of its operators that no other one of them reads."""
        found = defaultdict[str, set[str]](set)
        behind: dict[str, str] = {}  # for what the compiler inserted, the operator that feeds it
        for op in self._graph.order:
            sources = [behind.get(port.op, port.op) for port in op.inputs]
            if op.originals == () and len(sources) == 1:
                behind[op.name] = sources[0]
            for node in op.originals or () if op.type not in CONSTANT_TYPES else ():
                found[node].difference_update(sources)
                found[node].add(op.name)
        return found

    def trace(self, port: Port, exists: Callable[[Port], bool]) -> Traced:
        """The output behind any conversions that keep its values, and its origin.

        A conversion's own label comes last: ATC sometimes names it after its consumer.
        """
        labels: dict[Port, Port | None] = {}  # of the conversions passed; a loop of them ends too
        while port not in self._traced and port not in labels:
            op = self._graph.ops.get(port.op)
            origin = self.own(op, port.slot) if op else None
            if not (op and is_conversion(op) and self._only_converts(op, origin, exists)):
                self._traced[port] = port, origin, None
                break
            is_label = origin and exists(origin) and not self._feeds(op, origin)
            labels[port], port = origin if is_label else None, op.inputs[0]
        source, origin, label = self._traced.get(port, (port, None, None))
        for passed, own in reversed(labels.items()):
            label = own or label
            self._traced[passed] = source, origin, label
        return Traced(source, origin or label)

    def _only_converts(self, op: Op, origin: Port | None, exists: Callable[[Port], bool]) -> bool:
        """A fused operator takes its first member's type, so a Cast may do much else."""
        if len(op.inputs) != 1:
            return False
        if op.originals == ():
            return True
        if op.originals and (origin or not op.is_multiop):
            return False
        dtype = (self._dumped(op, 0) or output_info(op, 0)).dtype
        truncates = op.type == "Cast" and dtype is not None and dtype.kind != "float"
        return not (truncates or (origin and exists(origin)))

    def _dumped(self, op: Op, slot: int) -> Tensor | None:
        record = self._records.get(op.name)
        tensor = record.outputs.get(slot) if record else None
        return tensor if isinstance(tensor, Tensor) else None

    def _feeds(self, op: Op, origin: Port) -> bool:
        consumers = self._graph.consumers[op.name]
        return any(origin.op in self._graph.ops[name].original_names for name in consumers)

    @cached_property
    def _group_sizes(self) -> Counter[int]:
        return Counter(self._groups.values())
