"""Faults in int8 models, quantised as AMCT does and by onnxruntime's own quantiser."""

import shutil
from collections import deque

import numpy as np

import opdiff
from benchmarks import models
from benchmarks.diagnosis.scoring import line, share, titles
from opdiff.emulation import demo_network, recording
from opdiff.emulation.emulator import Emulator
from opdiff.frameworks.onnx_model import OnnxModel

NETWORKS = ("resnet50",)
KINDS = ("gain", "offset", "noise", "tail", "channel")
WAYS = ("quantised model", "quantised reference alone", "float model", "float reference alone")
LOSSES = ("clipping", "quantisation_step")


class Fault:
    """Moves some of an operator's results by a number of steps, of which int8 has 255."""

    at_input = False

    def __init__(self, op, kind, rng):
        self.op, self.kind, self.rng, self.steps = op, kind, rng, 0.0

    def __call__(self, device, step, inputs, sound):
        x, rng = sound.values.astype(np.float32), self.rng
        is_coded, size = sound.dtype.kind == "int", 2 ** rng.uniform(1, 4)
        levels, counts = np.unique(x, return_counts=True)
        unit, zero = (1, levels[counts.argmax()]) if is_coded else (np.ptp(x) / 255, 0)
        y, part = x.copy(), np.ones(x.shape, bool)
        if self.kind == "gain":
            y += (x - zero) * rng.choice([-1, 1]) * min(size * unit / (_rms(x - zero) or 1), 0.9)
        elif self.kind in ("offset", "noise"):
            y += size * unit * (rng.standard_normal(x.shape) if self.kind == "noise" else 1)
        else:
            part[:] = False
            if self.kind == "tail":
                part.reshape(-1)[-max(x.size // 20, 1) :] = True
            else:
                axis = 1 if x.ndim == 4 else x.ndim - 1
                np.moveaxis(part, axis, 0)[rng.integers(x.shape[axis])] = True
            y[part] = zero
        if is_coded:
            limits = np.iinfo(sound.values.dtype)
            y = np.rint(y).clip(limits.min, limits.max)
        self.steps = _rms((y - x)[part]) / float(unit)
        return y.astype(sound.values.dtype)


def _rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def prepared(network, quantiser, seed, folder):
    """The device, with both references and both models written."""
    if network == "demo":
        model, feeds = demo_network.network(), {"image": demo_network.picture()}
    else:
        model, feeds = OnnxModel.load(models.model_path(network)), models.inputs(network, 1, seed)
    if quantiser == "amct":
        device = Emulator(model, feeds, int8=True)
        device.write_run(folder)
        return device
    from benchmarks import ort_quantiser

    Emulator(model, feeds).write_run(folder, mode="output")
    path = ort_quantiser.quantise(folder / "model.onnx", folder / "quantised.onnx", [feeds])
    device = Emulator(OnnxModel.load(path), feeds)
    device.write_reference(folder / "quantised_reference")
    device.write_graph(folder / "graph.json")
    return device


def answers(device, faults, folder):
    """The device dumps outputs alone, so nothing is replayed without a model."""
    shutil.rmtree(folder / "npu")
    graph = device.graph
    target = recording.step_folder(folder / "npu", graph)
    deque(recording.dumping(device.device.run(faults), target, "output", graph.ops), 0)
    rules = folder / "quant.json" if device.quantised else None
    found = {}
    for way in WAYS:
        is_float = way.startswith("float")
        model = folder / ("model.onnx" if is_float else "quantised.onnx")
        result = opdiff.compare(
            folder / "npu",
            folder / ("reference" if is_float else "quantised_reference"),
            folder / "graph.json",
            quant_rules=rules if is_float else None,
            model=model if way.endswith("model") else None,
        )
        blamed = [each.op for each in result.culprits if each.cause not in LOSSES]
        found[way] = {"verdict": result.verdict, "blamed": blamed}
    return found


def trials(args, scratch):
    for network in args.networks or NETWORKS:
        for quantiser in ("amct", "onnxruntime"):
            rng, about = np.random.default_rng(args.seed), {"case": f"{network}, {quantiser}"}
            folder = scratch / "quantised"
            for seed in range(args.seed, args.seed + args.healthy):
                shutil.rmtree(folder, ignore_errors=True)
                device = prepared(network, quantiser, seed, folder)
                yield about | {"op": None} | answers(device, [], folder)
            steps = [x for x in device.device.steps if x.kernel and x.op.type.startswith(_LAYERS)]
            for number in range(args.faults):
                fault = Fault(steps[rng.integers(len(steps))].op.name, KINDS[number % 5], rng)
                found = answers(device, [fault], folder)
                yield about | {"op": fault.op, "kind": fault.kind, "steps": fault.steps} | found


_LAYERS = ("Conv", "MatMul", "BatchMatMul")


def report(records):
    titles("int8", *WAYS)
    for case in dict.fromkeys(each["case"] for each in records):
        own = [each for each in records if each["case"] == case]
        faulty = [each for each in own if each["op"] and each["steps"] > 2]
        healthy = [each for each in own if not each["op"]]
        for title, some, test in (
            (
                "faults above two steps located",
                faulty,
                lambda r, w: r[w]["blamed"][:1] == [r["op"]],
            ),
            ("faults that agree", faulty, lambda r, w: r[w]["verdict"] == "agree"),
            ("healthy, blamed for a kernel", healthy, lambda r, w: r[w]["blamed"]),
        ):
            line(f"{case}: {title}", *(share(some, lambda r, w=w, t=test: t(r, w)) for w in WAYS))
