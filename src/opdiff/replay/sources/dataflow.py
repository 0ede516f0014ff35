"""For a reference without a manifest, what one would hold: the dataflow, and the true names."""

from collections import Counter
from dataclasses import replace

from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.run import Run, mangle
from opdiff.replay.sources.loading import load_model
from opdiff.replay.sources.model import Model


def with_model_dataflow(reference: Run) -> Run:
    model, reference = load_model(reference)
    if model is None:
        return reference
    graph = _dataflow(model)
    spellings = Counter(map(mangle, graph.ops))
    nodes = {mangle(name): op for name, op in graph.ops.items() if spellings[mangle(name)] == 1}
    records = [
        record._replace(name=node.name, type=record.type or node.type, exact_name=True)
        if not record.exact_name and (node := nodes.get(mangle(record.name)))
        else record
        for record in reference.ops
    ]
    return replace(reference, ops=records, graph=graph)


def _dataflow(model: Model) -> Graph:
    network, constant, one = model.network, Port("", 0), (TensorInfo(),)
    ops = {port.op: Op(port.op, "Input", outputs=one) for port in network.inputs.values()}
    for node in network.nodes.values():
        reads = (model.ports.get(value, constant) for value in (*node.inputs, *node.captured))
        ops.setdefault(
            node.name, Op(node.name, node.type, 0, tuple(reads), one * len(node.outputs))
        )
    return Graph("", {name: op._replace(id=n) for n, (name, op) in enumerate(ops.items())})
