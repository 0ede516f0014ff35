"""Small models for the emulator's tests."""

import numpy as np

from opdiff.emulation import demo_network
from opdiff.emulation.builder import Builder
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.faults import KINDS
from opdiff.formats.runs import read_run
from opdiff.frameworks.onnx_model import OnnxModel

# The others need a long sum, an inf or an index, which the demo lacks.
DEMO_KINDS = {k: v for k, v in KINDS.items() if k not in ("accumulator", "leak", "invalid_result")}


def f32(values):
    return np.array(values, np.float32)


def normal(*shape, seed=0):
    return f32(np.random.default_rng(seed).standard_normal(shape))


def model_of(build, x):
    """The model whose result is `build(net, "x")`."""
    net = Builder()
    result = build(net, "x")
    return net.model("test", {"x": x.shape}, {result: None})


def emulated(build, x, *args, **options):
    return Emulator(OnnxModel(model_of(build, x)), {"x": x}, *args, **options)


def demo(*args, **options):
    return Emulator(demo_network.network(), {"image": demo_network.picture()}, *args, **options)


def spelled_layer_norm(net, x, width=32):
    centred = net.add("Sub", "sub", x, net.add("ReduceMean", "mean", x, axes=[-1]))
    variance = net.add("ReduceMean", "var", net.add("Pow", "pow", centred, f32(2)), axes=[-1])
    deviation = net.add("Sqrt", "sqrt", net.add("Add", "eps", variance, f32(1e-5)))
    scaled = net.add("Mul", "gamma", net.add("Div", "div", centred, deviation), normal(width))
    return net.add("Add", "beta", scaled, normal(width, seed=1))


def spelled_gelu(net, x):
    erf = net.add("Erf", "erf", net.add("Div", "root", x, f32(2**0.5)))
    gated = net.add("Mul", "gate", x, net.add("Add", "one", erf, f32(1)))
    return net.add("Mul", "half", gated, f32(0.5))


def types(emulator):
    return [op.type for op in emulator.graph.ops.values() if op.type != "Const"]


def dumped(folder):
    return {op.name: op for op in read_run(folder).ops}


def answered(op, slot=0):
    """The node whose result an operator's output holds, by what the graph says."""
    origin = op.outputs[slot].origin
    return origin.op if origin else op.original_names[0]


def error(actual, reference):
    return np.linalg.norm(actual.astype("f8") - reference) / np.linalg.norm(reference.astype("f8"))


def only(arrays):
    (array,) = arrays.values()
    return array
