"""A flat graph nested as ATC nests one, in parts that PartitionedCall operators run."""

from collections.abc import Mapping, Sequence
from typing import Any

from opdiff.core.graph import OUTPUT_TYPE, Graph, Op, Port, TensorInfo
from opdiff.formats.subgraphs import PARENT_SLOT


def partitioned(graph: Graph, parts: int) -> Graph:
    """Runs of about equal length. Every second one has unknown shapes, as in a dynamic model."""
    inputs, body, sink = divided(graph)
    parts = min(parts, len(body))
    root: list[Op] = [*inputs]
    inner: list[Op] = []
    outside: dict[Port, Port] = {}  # each value that has left its part, as the root sees it
    for k in range(parts):
        start, end = (len(body) * each // parts for each in (k, k + 1))
        ops, later = body[start:end], body[end:]
        name = f"{graph.name}_sub_{k}_{'unknow' if k % 2 else 'know'}"
        own = {op.name for op in ops}
        taken = [*dict.fromkeys(p for op in ops for p in op.inputs if p.op not in own)]
        given = [*dict.fromkeys(p for op in (*later, sink) for p in op.inputs if p.op in own)]
        entries = {port: f"{name}_Data_{slot}" for slot, port in enumerate(taken)}
        section = subgraph(name, graph, ops, entries, given)
        inner += map(_of_unknown_shape, section) if k % 2 else section
        call = Op(
            f"{name}_PartitionedCall_{k}",
            "PartitionedCall",
            inputs=tuple(outside.get(port, port) for port in taken),
            outputs=stated(graph, given),
            input_infos=stated(graph, taken),
            subgraphs=(name,),
        )
        root.append(call)
        outside.update((port, Port(call.name, slot)) for slot, port in enumerate(given))
    root.append(sink._replace(inputs=tuple(outside.get(port, port) for port in sink.inputs)))
    return Graph(graph.name, {op.name: op for op in (*root, *inner)})


def divided(graph: Graph) -> tuple[list[Op], list[Op], Op]:
    """The model's inputs, the operators between, and NetOutput."""
    *ops, sink = graph.ops.values()
    return [op for op in ops if op.type == "Data"], [op for op in ops if op.type != "Data"], sink


def subgraph(
    name: str,
    graph: Graph,
    ops: Sequence[Op],
    entries: Mapping[Port, str],
    results: Sequence[Port],
    first_slot: int = 0,
) -> list[Op]:
    """`ops`, between a Data for each of `entries` and a NetOutput that reads `results`."""
    datas = [
        Op(data, "Data", outputs=stated(graph, [port]), attrs={PARENT_SLOT: slot})
        for slot, (port, data) in enumerate(entries.items(), first_slot)
    ]
    sink = Op(
        f"{name}_Node_Output",
        OUTPUT_TYPE,
        0,
        tuple(results),
        (),
        stated(graph, results),
        originals=(),
    )
    inside = {port: Port(data, 0) for port, data in entries.items()}
    moved = (op._replace(inputs=tuple(inside.get(p, p) for p in op.inputs)) for op in (*ops, sink))
    return [op._replace(subgraph=name) for op in (*datas, *moved)]


def stated(graph: Graph, ports: Sequence[Port]) -> tuple[TensorInfo, ...]:
    return tuple(graph.ops[name].outputs[slot]._replace(origin=None) for name, slot in ports)


def _of_unknown_shape(op: Op) -> Op:
    def opened(info: TensorInfo) -> TensorInfo:
        shapes: dict[str, Any] = {
            key: (-1,) * len(getattr(info, key)) for key in ("shape", "origin_shape")
        }
        return info._replace(**shapes)

    return op if op.type == "Const" else op._replace(outputs=tuple(map(opened, op.outputs)))
