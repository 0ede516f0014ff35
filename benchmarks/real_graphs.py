"""How much of each graph that ATC really compiled pairs, and how much replays.

    python -m benchmarks.real_graphs

Three graphs are executed, in float16 and in float32, and the two runs are compared. Only outputs
are dumped, the originals' types are given, and no model is. The others hold operators that
`real_device` lacks. Their tensors are noise, so a replay counts if it runs on the graph's shapes.
"""

import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import opdiff
from benchmarks import real_device as device
from opdiff.core.graph import CONSTANT_TYPES, Graph
from opdiff.core.optypes import Trait, traits
from opdiff.core.view import View
from opdiff.formats.graphs import read_graph
from opdiff.pairing.originals import as_in_model
from opdiff.pairing.weights import weight
from opdiff.replay.protocol import Declined, Dumped, Site
from opdiff.replay.sources.compiled.backend import Compiled

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
EXECUTED = ("om/hh_om.om", "om/a3c_pong_model.om", "graphs/test.om.json")
SHAPES_ONLY = (
    *("graphs/model.json", "graphs/resnet50_om_model.json", "graphs/resnet-50_v1_quantized.json"),
    *("graphs/ge_proto_subgraphs_Build.txt", "graphs/ge_proto_00001_AfterInsertEventNodes.txt"),
)


def computing(graph: Graph):
    """Not inputs, constants, or the operators that only order the streams."""
    given = (*CONSTANT_TYPES, "Data", "NetOutput")
    return [op for op in graph.ops.values() if op.outputs and op.type not in given]


def feeds(graph):
    inputs = (op for op in graph.ops.values() if op.type == "Data")
    return {op.name: np.random.default_rng(1).random(op.outputs[0].origin_shape) for op in inputs}


def executed(file, folder):
    graph = device.with_types(device.with_weights(read_graph(DATA / file)))
    dumps = device.write_dumps(folder / "npu", device.execute(graph, feeds(graph), True))
    reference = device.write_reference(folder / "cpu", device.execute(graph, feeds(graph), False))
    result = opdiff.compare(dumps, reference, graph, jobs=1)
    return graph, result, {op.name for op in result.ops if op.basis == "operator"}


def shapes_only(file, folder):
    graph = device.with_weights(read_graph(DATA / file))
    ops = [op for op in graph.order if op.outputs and op.type not in ("Const", "Constant")]
    ops = [op._replace(outputs=tuple(map(_static, op.outputs))) for op in ops]
    results = [(op, *(np.ones(device.shape_of(x), "i1") for x in op.outputs)) for op in ops]
    graph = replace(graph, ops={**graph.ops, **{op.name: op for op in ops}})
    dumps = device.write_dumps(folder / "npu", results)
    result = opdiff.compare(dumps, device.write_reference(folder / "cpu", results), graph, jobs=1)
    return (
        graph,
        result,
        {op.name for op in computing(as_in_model(graph, None)) if _runs(graph, op)},
    )


def _static(info):
    return info._replace(
        shape=tuple(max(n, 1) for n in info.shape), origin_shape=device.shape_of(info)
    )


def _runs(graph, op):
    def ones(info):
        tensor = device.stored(np.ones(device.shape_of(info), "i1"), _static(info))
        return View(tensor, tensor.recipe())

    inputs = [
        Dumped(held or ones(info), None, None, bool(held))
        for slot, info in enumerate(op.input_infos)
        for held in [weight(graph, op, slot)]
    ]
    result = Dumped(ones(op.outputs[0]), None, None)
    with suppress(Declined):
        for replay in Compiled().replays(Site(op, 0, result, inputs, {})):
            with suppress(Declined), np.errstate(all="ignore"):
                return replay.run(replay.sample((0,) * len(result.actual.shape))) is not None
    return False


def is_float_product(op):
    is_float = all(info.dtype.kind == "float" for info in op.input_infos[:2])
    return bool(traits(op.type) & Trait.MATRIX) and is_float


def main():
    print("| Graph | Operators | Pair | Replay | Float products | Verdict | Unpaired | Others |")
    for file in (*EXECUTED, *SHAPES_ONLY):
        with tempfile.TemporaryDirectory() as folder:
            graph, result, replayed = (executed if file in EXECUTED else shapes_only)(
                file, Path(folder)
            )
        ops = computing(graph)
        paired = {x.op for x in result.tensors if x.direction == "output" and not x.skip}
        products = [op.name in replayed for op in ops if is_float_product(op)]
        cells = [file, len(ops)]
        cells += [f"{np.mean([op.name in x for op in ops]):.0%}" for x in (paired, replayed)]
        cells += [f"{sum(products)} of {len(products)}", result.verdict * (file in EXECUTED)]
        cells += [
            dict(Counter(op.type for op in ops if op.name not in x)) for x in (paired, replayed)
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
