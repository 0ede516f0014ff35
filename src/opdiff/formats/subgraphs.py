"""A graph and its subgraphs as one dataflow, without the operators that only pass tensors on."""

from __future__ import annotations

from collections.abc import Iterator

from opdiff.core.graph import OUTPUT_TYPE, Op, Port, TensorInfo
from opdiff.core.run import Run

PARENT_SLOT = "_parent_node_index"  # on a Data; on a NetOutput, a list with one for each input
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("While", "StatelessWhile", "_While")
_GEAR_CHOICE = "ascend_mbatch_shape_"  # its Data, Const, MapIndex and Case are not the model's


def flattened(ops: dict[str, Op], run: Run | None) -> dict[str, Op]:
    """`run` shows which branches ran. Without one, all are kept and the first is connected."""
    if not any(op.subgraphs for op in ops.values()):
        return ops
    return _Flattening(ops, run).result()


class _Flattening:
    def __init__(self, ops: dict[str, Op], run: Run | None) -> None:
        self._ops, self._run = dict(ops), run
        self._bodies: dict[str, list[str]] = {}
        for op in ops.values():
            self._bodies.setdefault(op.subgraph, []).append(op.name)
        self._bodies.pop("", None)  # the root is nobody's body
        self._same: dict[Port, Port] = {}
        self._labels: list[tuple[Port, Port, set[str]]] = []

    def result(self) -> dict[str, Op]:
        for name, op in [*self._ops.items()]:
            if op.subgraphs and name in self._ops:
                self._open(op)
        for name in [x for x in self._ops if x.startswith(_GEAR_CHOICE)]:
            if not self._ops[name].subgraphs:
                self._keep_if_dumped(self._ops[name]._replace(type="Const", inputs=()))
        for name, op in self._ops.items():
            self._ops[name] = op._replace(inputs=tuple(map(self._source, op.inputs)))
        for port, origin, body in self._labels:
            self._label(self._source(port), origin, body)
        return self._ops

    def _open(self, parent: Op) -> None:
        bodies = [self._members(name) for name in parent.subgraphs]
        if parent.type in _LOOPS:  # the condition comes first, and its result is not the loop's
            taken, ran = bodies[-1], bodies if self._newest(bodies[-1]) >= 0 else []
        else:
            is_call = parent.type in _CALLS
            ran = [body for body in bodies if is_call or self._newest(body) >= 0]
            taken = max(ran, key=self._newest, default=[])
        results = _results(taken) if ran else {}
        for body in bodies:
            if any(body is each for each in ran):
                self._connect(parent, body, results)
            else:
                for op in self._nested(body):
                    self._ops.pop(op.name, None)
        if not (ran and any(ran)):
            return
        if self._is_dumped(parent.name):
            inputs = (*parent.inputs, *results.values())
            self._ops[parent.name] = parent._replace(inputs=inputs, input_infos=())
            return
        del self._ops[parent.name]
        self._same |= {Port(parent.name, slot): port for slot, port in results.items()}
        if parent.type not in _CALLS and not parent.name.startswith(_GEAR_CHOICE):
            # A reference holds the results of the model's If or loop, and nothing from inside it.
            names, node = {op.name for op in self._nested(taken)}, parent.original_names[-1:]
            self._labels += [(x, Port(n, slot), names) for slot, x in results.items() for n in node]

    def _connect(self, parent: Op, body: list[Op], results: dict[int, Port]) -> None:
        for op in body:
            slot = op.attrs.get(PARENT_SLOT) if op.type in ("Data", "RefData") else None
            if op.type == OUTPUT_TYPE:
                self._ops.pop(op.name, None)
            elif isinstance(slot, int) and 0 <= slot < len(parent.inputs):
                copy = op._replace(originals=(), input_infos=())
                if parent.type in _LOOPS and results.get(slot) != Port(op.name, 0):
                    # The dump is of the last turn, whose inputs are no longer the loop's.
                    self._ops[op.name] = copy._replace(type="Merge", inputs=parent.inputs)
                    continue
                source = parent.inputs[slot]
                if not self._keep_if_dumped(copy._replace(type="Identity", inputs=(source,))):
                    self._same[Port(op.name, 0)] = source

    def _label(self, port: Port, origin: Port, body: set[str]) -> None:
        for _ in body:
            op = self._ops.get(port.op)
            if op is None or op.name not in body or op.type == "Merge":
                return
            if op.originals != () or len(op.inputs) != 1:
                outputs = [*op.outputs, *[TensorInfo()] * (port.slot + 1 - len(op.outputs))]
                outputs[port.slot] = outputs[port.slot]._replace(origin=origin)
                self._ops[op.name] = op._replace(outputs=tuple(outputs))
                return
            port = op.inputs[0]  # behind a conversion

    def _source(self, port: Port) -> Port:
        passed = set()
        while port in self._same and port not in passed:
            passed.add(port)
            port = self._same[port]
        self._same |= dict.fromkeys(passed - {port}, port)
        return port

    def _members(self, subgraph: str) -> list[Op]:
        return [self._ops[name] for name in self._bodies.get(subgraph, ()) if name in self._ops]

    def _nested(self, body: list[Op]) -> Iterator[Op]:
        pending, seen = list(body), set[str]()
        while pending:
            yield (op := pending.pop())
            pending += [x for name in {*op.subgraphs} - seen for x in self._members(name)]
            seen.update(op.subgraphs)

    def _newest(self, body: list[Op]) -> int:
        """When it was last dumped, or -1 if never."""
        if self._run is None:
            return 0
        records = filter(None, (self._run.find(op.name) for op in self._nested(body)))
        return max((record.timestamp for record in records), default=-1)

    def _is_dumped(self, name: str) -> bool:
        """As a device does. A framework's run has the parent, and nothing of its body."""
        return bool(self._run and self._run.find(name))

    def _keep_if_dumped(self, op: Op) -> bool:
        self._ops[op.name] = op
        if not self._is_dumped(op.name):
            del self._ops[op.name]
        return op.name in self._ops


def _results(body: list[Op]) -> dict[int, Port]:
    """The parent's outputs, by slot."""
    found: dict[int, Port] = {}
    for op in body:
        if op.type == OUTPUT_TYPE:
            slots = op.attrs.get(PARENT_SLOT)
            found.update(zip(slots or range(len(op.inputs)), op.inputs, strict=False))
    return found
