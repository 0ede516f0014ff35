"""A model's nodes as a graph, such as a capture's manifest holds."""

from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.replay.model import Model


def dataflow(model: Model) -> Graph:
    network, constant = model.network, Port("", 0)
    ops = {
        port.op: Op(port.op, "Input", outputs=(TensorInfo(),)) for port in network.inputs.values()
    }
    for node in network.nodes.values():
        reads = (model.ports.get(value, constant) for value in (*node.inputs, *node.captured))
        outputs = (TensorInfo(),) * len(node.outputs)
        ops.setdefault(node.name, Op(node.name, node.type, 0, tuple(reads), outputs))
    return Graph("", {name: op._replace(id=n) for n, (name, op) in enumerate(ops.items())})
