"""Statistics files that were cut at the end of a line, which the file alone does not show."""

from __future__ import annotations

from dataclasses import replace

from opdiff.core.graph import OUTPUT_TYPE, Graph, Op
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor


def with_cuts_marked(run: Run, graph: Graph | None, other: Run) -> Run:
    """The run, in which each file that ends before a line that it must have is damaged.

    CANN lists inputs and then outputs, for all operators alike. The graph says which of them an
    operator has. Without one, `other` does if it is a device's run too.
    """
    if not (run.is_device and run.ops and run.ops[0].path.lower().endswith(".csv")):
        return run
    has_outputs = any(record.outputs for record in run.ops)
    ops = graph.ops.values() if graph else ()
    placed = {run.place(op.name): op for op in ops}
    # An optional output that nothing reads need not be dumped.
    last_read = dict(sorted(port for op in ops for port in op.inputs))

    def last_slot(record: OpRecord, op: Op | None) -> int:
        if op and has_outputs:
            return last_read.get(op.name, 0 if op.outputs else -1)
        if op:
            return len(op.inputs) - 1
        if twin := other.counterpart(record):
            if other.is_device and (slots := twin.outputs if has_outputs else twin.inputs):
                return max(slots)
            if has_outputs and isinstance(twin.outputs.get(0), Tensor):
                return 0
        return -1

    def marked(place: int, record: OpRecord) -> OpRecord:
        role, slots = ("Output", record.outputs) if has_outputs else ("Input", record.inputs)
        needed = -1 if record.type == OUTPUT_TYPE else last_slot(record, placed.get(place))
        if record.damage or max(slots, default=-1) >= needed:
            return record
        damage = Message("statistics.ends_early", path=record.path, row=f"{role},{needed}")
        return record._replace(inputs={}, outputs={}, damage=damage)

    return replace(run, ops=[marked(*each) for each in enumerate(run.ops)])
