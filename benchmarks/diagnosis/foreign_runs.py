"""Runs of the devices that we did not write, saved as a user would save them. Each is kept.

captured-MODEL/reference/            from `opdiff.capture`
healthy-MODEL-DEVICE/dump/           NAME.SLOT.TIMESTAMP.npy, of each input and node
faulty-MODEL-DEVICE-NUMBER/dump/     the same, with one fault
"""

import filecmp
import json
import os

import numpy as np
import onnx

import opdiff
from benchmarks import models
from benchmarks.diagnosis import truth
from benchmarks.diagnosis.runtimes import RUNTIMES
from benchmarks.workloads import TIME, kept

# Even in bfloat16, 2% is over 4 units of roundoff.
FAULTS = (("scale", 0.02), ("noise", 0.05), ("scale", 0.05), ("noise", 0.02))


@kept
def captured(folder, name):
    feeds = models.inputs(name)
    np.savez(folder / "inputs.npz", **feeds)
    opdiff.capture(models.model_path(name), folder / "reference", inputs=feeds)


@kept
def healthy(folder, name, device):
    _write(folder, name, device, onnx.load(models.model_path(name)), None)


@kept
def faulty(folder, name, device, number):
    model, rng = onnx.load(models.model_path(name)), np.random.default_rng([number, *name.encode()])
    kind, strength = FAULTS[number % len(FAULTS)]
    index, sound = _place(model, name, device, rng)
    node = model.graph.node[index]
    factor = 1 + strength * (rng.standard_normal(sound.shape) if kind == "noise" else 1)
    fault = {"op": node.name, "type": node.op_type, "kind": kind, "strength": strength}
    _multiply(model.graph, index, np.asarray(factor, np.float32))
    _write(folder, name, device, model, fault)
    planted = np.load(truth.saved(folder / "dump")[truth.spelled(fault["op"]), 0])
    if not truth.is_beyond_rounding(*truth.sizes(planted, sound), RUNTIMES[device].precision):
        raise RuntimeError(f"{device} did not carry out {fault}.")
    _share_files(folder / "dump", healthy(name, device) / "dump")


def _share_files(dump, other):
    """All that precedes a fault is as in the healthy run, and need not fill the disk twice."""
    for name in filecmp.cmpfiles(dump, other, os.listdir(dump), shallow=False)[0]:
        (dump / name).unlink()
        (dump / name).hardlink_to(other / name)


def _place(model, name, device, rng):
    """A random node whose output is data, not a mask or random numbers, and that output."""
    ours = truth.saved(healthy(name, device) / "dump")
    theirs = truth.saved(captured(name) / "reference")
    for index in map(int, rng.permutation(len(model.graph.node))):
        node = model.graph.node[index]
        port = truth.spelled(node.name), 0
        # Exporters use Identity to share weights.
        if node.op_type == "Identity" or len(node.output) > 1 or port not in ours:
            continue
        actual, expected = np.load(ours[port]), np.load(theirs[port])
        is_data = expected.dtype.kind == "f" and np.unique(expected).size >= 64
        is_data = is_data and np.abs(expected).max() < truth.FLOAT16_LARGEST / 2
        if is_data and truth.output_error(actual, expected) < 0.5:
            return index, actual
    raise RuntimeError(f"No node of {name} can take a fault.")


def _multiply(graph, index, factor):
    """The product takes the node's name and readers, so the fault is dumped and propagates."""
    node = graph.node[index]
    name, value = node.name, node.output[0]
    node.name, node.output[0] = "sound_node", "sound_value"
    graph.initializer.append(onnx.numpy_helper.from_array(factor, "fault_factor"))
    product = onnx.helper.make_node("Mul", ["sound_value", "fault_factor"], [value], name)
    graph.node.insert(index + 1, product)


def _write(folder, name, device, model, fault):
    home, dump = captured(name), folder / "dump"
    feeds, original = dict(np.load(home / "inputs.npz")), onnx.load(models.model_path(name))
    nodes = [node.name for node in original.graph.node if node.op_type != "Constant"]
    order = {each: index for index, each in enumerate([*feeds, *nodes])}
    arrays = {(each, 0): array for each, array in feeds.items()}
    arrays |= RUNTIMES[device].run(model, feeds, set(nodes))
    dump.mkdir()
    for (node, slot), array in arrays.items():
        np.save(dump / f"{truth.spelled(node)}.{slot}.{TIME + order[node]}.npy", array)
    facts = truth.facts(original, dump, home / "reference") | {"fault": fault}
    (folder / "truth.json").write_text(json.dumps(facts, indent=1))
