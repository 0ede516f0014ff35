"""A Hi3403 board's dumps, hand-written from real Caffe's values or from an emulated run."""

import re

import numpy as np

from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.run import mangle
from opdiff.formats.graphs import read_graph, write_graph
from opdiff.formats.prototxt import read_network
from opdiff.formats.runs import read_run
from tests.capture.runs import files
from tests.formats.samples import board_bytes
from tests.support import DATA

TINY = DATA / "caffe" / "tiny"


def board_run(folder, doubled=()):
    """The folder of the dumps, and the graph's file."""
    golden, ops = files(TINY / "golden"), {}
    (board := folder / "board_dumps").mkdir()
    for number, (layer, ports) in enumerate(read_network(TINY / "tiny.prototxt").wiring()):
        kind, spelled = layer.type.replace("Input", "Data"), re.sub("[./]", "_", layer.name)
        ops[layer.name] = Op(
            layer.name, kind, number, tuple(ports), (TensorInfo(),) * len(layer.tops)
        )
        for slot in range(len(layer.tops)):
            values = golden[f"{spelled}.{slot}"] * np.float32(2 if layer.name in doubled else 1)
            file = board / f"{kind}.{spelled}.{slot}.{100_000_000_000 + number}"
            file.write_bytes(board_bytes(layer.name, values))
    write_graph(Graph("tiny", ops), graph := folder / "net.json")
    return board, graph


def write_board(run, board, graph_file):
    """An emulated run as a board shows it: dense float32 outputs, and a graph with no dtypes."""
    dumps, graph = read_run(run / "npu"), read_graph(run / "graph.json")
    board.mkdir()
    ops, ports = {}, {}
    for op in graph.order:
        inputs = tuple(ports[port] for port in op.inputs if port in ports)
        if op.type in ("Cast", "TransData"):
            ports[Port(op.name, 0)] = inputs[0]
        elif op.type != "Const":
            outputs = tuple(TensorInfo(origin=info.origin) for info in op.outputs)
            ops[op.name] = Op(op.name, op.type, len(ops), inputs, outputs, originals=op.originals)
            for slot, info in enumerate(outputs):
                ports[Port(op.name, slot)] = Port(op.name, slot)
                values = dumps.find(op.name).outputs[slot].read().astype("f4")
                layer = info.origin.op if info.origin else op.name
                file = board / f"{op.type}.{mangle(op.name)}.{slot}.{100_000_000_000 + len(ops)}"
                file.write_bytes(board_bytes(layer, values))
    write_graph(Graph("net", ops), graph_file)
