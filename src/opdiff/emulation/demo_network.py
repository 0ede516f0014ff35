"""A small seeded network with a little of everything: convolutions, a resize and a token mixer."""

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.emulation.builder import Builder
from opdiff.emulation.corruptions import IMAGENET_MEAN, IMAGENET_STD
from opdiff.frameworks.onnx_model import OnnxModel

INPUT = "image"
_SIDE, _WIDTH, _CLASSES = 32, 24, 10


def network() -> OnnxModel:
    rng, net = np.random.default_rng(0), Builder()

    def normal(mean: float, deviation: float, *shape: int) -> Array:
        return rng.normal(mean, deviation, shape).astype(np.float32)

    def conv_bn(x: str, name: str, channels: int = _WIDTH) -> str:
        weights = normal(0, (2 / (9 * channels)) ** 0.5, _WIDTH, channels, 3, 3)
        x = net.add("Conv", f"conv{name}", x, weights, pads=[1] * 4)
        statistics = (normal(mean, 0.1, _WIDTH) for mean in (1, 0, 0, 1))
        return net.add("BatchNormalization", f"bn{name}", x, *statistics)

    def dense(x: str, name: str, before: int, after: int) -> str:
        x = net.add("MatMul", name, x, normal(0, before**-0.5, before, after))
        return net.add("Add", f"{name}_bias", x, normal(0, 0.1, after))

    x = net.add("Relu", "relu1", conv_bn(INPUT, "1", channels=3))
    skip = net.add("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.add("Relu", "relu2", conv_bn(skip, "2"))
    x = net.add("Relu", "relu3", net.add("Add", "add3", conv_bn(x, "3"), skip))
    x = net.add("Resize", "upsample", x, "", np.array([1, 1, 2, 2], np.float32), mode="linear")
    x = net.add("Relu", "relu4", conv_bn(x, "4"))
    x = net.add("Reshape", "flatten", x, np.array([0, _WIDTH, -1], np.int64))
    x = net.add("Transpose", "tokens", x, perm=[0, 2, 1])
    x = net.add("LayerNormalization", "norm", x, normal(1, 0.1, _WIDTH), normal(0, 0.1, _WIDTH))
    x = net.add("Tanh", "tanh", dense(x, "mix", _WIDTH, 2 * _WIDTH))
    x = net.add("ReduceMean", "mean", x, axes=[1], keepdims=0)
    x = net.add("Softmax", "scores", dense(x, "fc", 2 * _WIDTH, _CLASSES))
    return OnnxModel(net.model("demo", {INPUT: [1, 3, _SIDE, _SIDE]}, {x: [1, _CLASSES]}, opset=17))


def tiny_epsilon() -> OnnxModel:
    """Right in float32 only: it normalises small features, and float16 cannot hold its epsilon."""
    rng, net = np.random.default_rng(0), Builder()
    weights = rng.normal(0, 0.02, (3 * _SIDE**2, _WIDTH)).astype(np.float32)
    x = net.add("MatMul", "embed", net.add("Flatten", "flatten", INPUT), weights)
    x = net.add("Mul", "shrink", x, np.array(2e-4, np.float32))
    mean = net.add("ReduceMean", "mean", net.add("Mul", "square", x, x), axes=[-1])
    root = net.add("Sqrt", "root", net.add("Add", "epsilon", mean, np.array(1e-12, np.float32)))
    weights = rng.normal(0, 0.2, (_WIDTH, _CLASSES)).astype(np.float32)
    x = net.add("MatMul", "fc", net.add("Div", "divide", x, root), weights)
    shapes = {INPUT: [1, 3, _SIDE, _SIDE]}, {x: [1, _CLASSES]}
    return OnnxModel(net.model("tiny_epsilon", *shapes, opset=17))


def picture() -> Array:
    """An orange disc on a fading sky, normalised."""
    y, x = np.mgrid[0 : 1 : _SIDE * 1j, 0 : 1 : _SIDE * 1j][..., None]
    sky = (1 - 0.6 * y) * (0.3, 0.55, 0.95)
    pixels = np.where(np.hypot(y - 0.4, x - 0.6) < 0.25, (0.95, 0.6, 0.15), sky)
    pixels += np.random.default_rng(0).normal(0, 0.03, pixels.shape)
    normalised = (pixels - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(normalised.transpose(2, 0, 1)[None], np.float32)
