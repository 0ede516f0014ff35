"""Small models of one awkward node, and the reference's results for them."""

import numpy as np
import onnx
from onnx import shape_inference

from opdiff.emulation.builder import Builder
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_sessions import session_of

RESIZE = ("grow", "Resize", ["", [1.0, 1.0, 2.0, 2.0]], {"mode": "linear"})


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def constant(value):
    array = np.asarray(value)
    return value if isinstance(value, str) else array.astype("f4") if array.dtype == "f8" else array


def chain(steps, shape, opset=13):
    """Each step is a name, a type, its other operands and its attributes."""
    net, x = Builder(), "x"
    for name, kind, operands, attributes in steps:
        x = net.add(kind, name, x, *map(constant, operands), **attributes)
    return finished(net, shape, opset)


def finished(net, shape, opset=13):
    proto = net.model("model", {"x": shape}, {net.nodes[-1].output[0]: None}, opset)
    return OnnxModel(shape_inference.infer_shapes(proto))


def saved(folder, model):
    onnx.save(model.proto, path := folder / "model.onnx")
    return path


def result(model, x):
    return session_of(model.proto).run(None, {"x": x})[0]


def rms_norm(gain=900.0):
    """Spelled out, as T5 has it. Its squares are too large for float16."""
    net = Builder()
    x = net.add("Mul", "grow", net.add("MatMul", "fc", "x", normal(1, 16, 16) / 4), constant(gain))
    squares = net.add("Pow", "square", x, constant(2.0))
    mean = net.add("Add", "eps", net.add("ReduceMean", "mean", squares, axes=[-1]), constant(1e-6))
    y = net.add("Div", "divide", x, net.add("Sqrt", "root", mean))
    net.add("Tanh", "tanh", net.add("MatMul", "head", y, normal(2, 16, 16) / 4))
    return finished(net, ["batch", 16])
