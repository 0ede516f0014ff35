"""Runs as users really bring them: with parts that are missing, wrong or unrelated."""

import shutil

import numpy as np

import opdiff
from benchmarks import workloads as w
from opdiff.core.graph import CONSTANT_TYPES
from opdiff.core.tensor import Tensor
from opdiff.formats.graphs import read_graph
from opdiff.formats.names import dump_name, fitting_path
from opdiff.formats.runs import read_run
from opdiff.formats.v2 import write_dump


def _emulator(seed=7, **options):
    from benchmarks import models

    return models.emulator("resnet50", 1, seed, **options)


@w.kept
def other_weights(folder):
    """Each dumped filter lacks a gain for each channel, as if BatchNorm were not folded in."""
    shutil.copytree(w.emulated("resnet50", 1), folder, dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    for op in read_run(folder / "npu").ops:
        if op.type == "Conv2D":
            inputs, recipe = list(op.inputs.values()), op.inputs[1].recipe()
            gains = rng.uniform(0.3, 3, (recipe.shape[0], 1, 1, 1))
            held = Tensor.of(recipe.pack((op.inputs[1].read() * gains).astype(np.float16)))
            inputs[1] = inputs[1]._replace(offset=0, fetch=held.fetch)
            write_dump(op.path, op.name, inputs, list(op.outputs.values()), op.timestamp)


@w.kept
def unrelated_tensors(folder):
    """Random tensors in ATC's real graph. Each agrees with its reference, and follows from none."""
    from benchmarks import real_device as device

    shutil.copy(w.DATA / "graphs/resnet-50_v1_quantized.json", folder / "graph.json")
    graph, rng = read_graph(folder / "graph.json"), np.random.default_rng(0)
    values = {
        (op.name, slot): (4 * rng.standard_normal(device.shape_of(info))).astype(info.dtype.decoded)
        for op in graph.order
        for slot, info in enumerate(op.outputs)
    }
    (folder / "npu").mkdir()
    results = []
    for task, op in enumerate(x for x in graph.order if x.outputs and x.type not in CONSTANT_TYPES):
        arrays = [values[op.name, slot] for slot in range(len(op.outputs))]
        inputs = [device.stored(values[x], graph.ops[x.op].outputs[x.slot]) for x in op.inputs]
        path = fitting_path(folder / "npu", dump_name(op.type, op.name, task, w.TIME + task))
        write_dump(path, op.name, inputs, [*map(device.stored, arrays, op.outputs)])
        results.append((op, *arrays))
    device.write_reference(folder / "reference", results)


@w.kept
def wrong_reference(folder):
    shutil.copytree(w.emulated("resnet50", 1), folder, dirs_exist_ok=True)
    shutil.rmtree(folder / "reference")
    _emulator(seed=8).write_reference(folder / "reference")


@w.kept
def partial_dump(folder):
    emulator = _emulator()
    names = [op.name for op in emulator.graph.order if op.type not in CONSTANT_TYPES]
    emulator.write_run(folder, mode="output", layers=[*names[1:-3:4], *names[-3:-1]])


@w.kept
def many_faults(folder):
    from opdiff.emulation.planting import Fault

    emulator = _emulator()
    places = [op.name for op in emulator.graph.order if op.type == "Conv2D"][3::4]
    kinds = ("scale", "tail", "noise") * 4
    emulator.write_run(folder, [Fault(*each) for each in zip(kinds, places, strict=False)])


@w.kept
def middle_fault(folder, batch):
    """With many operators after it, whose results all differ from the reference."""
    from benchmarks import models
    from opdiff.emulation.planting import Fault

    models.emulator("resnet50", batch, 7).write_run(folder, [Fault("tail", "layer3.2.conv2")])


@w.kept
def quantised(folder):
    _emulator(int8=True).write_run(folder)


@w.kept
def answer(folder):
    run = many_faults()
    opdiff.compare(run / "npu", run / "reference", run / "graph.json", out=folder)
