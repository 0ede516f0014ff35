"""A flat graph nested as ATC nests one, in parts that PartitionedCall operators run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from opdiff.core.graph import OUTPUT_TYPE, Graph, Op, Port, TensorInfo
from opdiff.formats import atc_json

_PARENT_SLOT = "_parent_node_index"


class Nested(NamedTuple):
    sections: Mapping[str, Sequence[Op]]  # by graph name, the root first
    calls: Mapping[str, Sequence[str]]  # the subgraphs of each operator that has some

    def encode(self, model: str) -> bytes:
        graphs = []
        for name, ops in self.sections.items():
            flat = atc_json.encode(Graph(name, {op.name: op for op in ops}))
            (graph,) = orjson.loads(flat)["graph"]
            for op in graph["op"]:
                if op["name"] in self.calls:
                    op["subgraph_name"] = self.calls[op["name"]]
                if graphs and op["type"] == OUTPUT_TYPE:
                    for slot, desc in enumerate(op.get("input_desc", ())):
                        desc["attr"].append({"key": _PARENT_SLOT, "value": {"i": slot}})
            graphs.append(graph)
        return orjson.dumps({"name": model, "graph": graphs})


def partitioned(graph: Graph, parts: int) -> Nested:
    """Runs of about equal length. Every second one has unknown shapes, as in a dynamic model."""
    inputs, body, sink = divided(graph)
    parts = min(parts, len(body))
    root: list[Op] = [*inputs]
    sections: dict[str, Sequence[Op]] = {graph.name: root}
    calls = {}
    outside: dict[Port, Port] = {}  # each value that has left its part, as the root sees it
    for k in range(parts):
        ops, later = (
            body[k * len(body) // parts : (end := (k + 1) * len(body) // parts)],
            body[end:],
        )
        name = f"{graph.name}_sub_{k}_{'unknow' if k % 2 else 'know'}"
        own = {op.name for op in ops}
        taken = [*dict.fromkeys(p for op in ops for p in op.inputs if p.op not in own)]
        given = [*dict.fromkeys(p for op in (*later, sink) for p in op.inputs if p.op in own)]
        entries = {port: f"{name}_Data_{slot}" for slot, port in enumerate(taken)}
        section = subgraph(graph, ops, entries, given, f"{name}_Node_Output")
        sections[name] = [*map(_of_unknown_shape, section)] if k % 2 else section
        call = Op(
            f"{name}_PartitionedCall_{k}",
            "PartitionedCall",
            inputs=tuple(outside.get(port, port) for port in taken),
            outputs=stated(graph, given),
            input_infos=stated(graph, taken),
        )
        root.append(call)
        calls[call.name] = [name]
        outside.update((port, Port(call.name, slot)) for slot, port in enumerate(given))
    root.append(sink._replace(inputs=tuple(outside.get(port, port) for port in sink.inputs)))
    return Nested(sections, calls)


def divided(graph: Graph) -> tuple[list[Op], list[Op], Op]:
    """The model's inputs, the operators between, and NetOutput."""
    *ops, sink = graph.ops.values()
    return [op for op in ops if op.type == "Data"], [op for op in ops if op.type != "Data"], sink


def subgraph(
    graph: Graph, ops: Sequence[Op], entries: Mapping[Port, str], results: Sequence[Port], end: str
) -> list[Op]:
    """`ops`, between a Data for each of `entries` and a NetOutput that is named `end`."""
    datas = [
        Op(name, "Data", outputs=stated(graph, [port]), attrs={"index": slot, _PARENT_SLOT: slot})
        for slot, (port, name) in enumerate(entries.items())
    ]
    sink = Op(end, OUTPUT_TYPE, 0, tuple(results), (), stated(graph, results), originals=())
    inside = {port: Port(name, 0) for port, name in entries.items()}
    moved = (op._replace(inputs=tuple(inside.get(p, p) for p in op.inputs)) for op in (*ops, sink))
    return [*datas, *moved]


def stated(graph: Graph, ports: Sequence[Port]) -> tuple[TensorInfo, ...]:
    return tuple(graph.ops[name].outputs[slot]._replace(origin=None) for name, slot in ports)


def _of_unknown_shape(op: Op) -> Op:
    def opened(info: TensorInfo) -> TensorInfo:
        shapes: dict[str, Any] = {
            key: (-1,) * len(getattr(info, key)) for key in ("shape", "origin_shape")
        }
        return info._replace(**shapes)

    return op if op.type == "Const" else op._replace(outputs=tuple(map(opened, op.outputs)))
