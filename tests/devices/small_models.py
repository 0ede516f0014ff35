"""Small models, and devices with a known fault."""

import numpy as np
import onnx

from opdiff.emulation.builder import Builder
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_sessions import session_of

WIDTH = 16


def residual_blocks(path, blocks=2, odd=None, batch=4):
    """Five nodes in each block. Block `odd` alone has a Sigmoid that feeds a Mul."""
    rng, net, x = np.random.default_rng(0), Builder(), "x"
    for n in range(blocks):
        weights = rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
        y = net.add("MatMul", f"product{n}", x, weights)
        y = net.add("Add", f"bias{n}", y, rng.normal(0, 0.1, WIDTH).astype(np.float32))
        y = net.add("Sigmoid" if n == odd else "Tanh", f"squash{n}", y)
        y = net.add("Mul", f"scale{n}", y, np.float32([0.3]))
        x = net.add("Add", f"sum{n}", x, y)
    onnx.save(net.model("blocks", {"x": [batch, WIDTH]}, {x: [batch, WIDTH]}, opset=17), path)
    return path


def sound(model, inputs):
    proto = onnx.load(model) if isinstance(model, str) else model
    names = [each.name for each in proto.graph.output]
    return dict(zip(names, session_of(proto).run(None, inputs), strict=True))


def wrong_sigmoid(model, inputs):
    proto = onnx.load(model)
    for node in proto.graph.node:
        node.op_type = "Softsign" if node.op_type == "Sigmoid" else node.op_type
    return sound(proto, inputs)


def wrong_fusion(model, inputs):
    """Sigmoid and Mul are fused wrongly, unless anything else needs the tensor between them."""
    loaded = OnnxModel(onnx.load(model))
    for node in loaded.nodes:
        readers = [each.op_type for each in loaded.consumers.get(node.output[0], ())]
        if (
            node.op_type == "Sigmoid"
            and readers == ["Mul"]
            and node.output[0] not in loaded.outputs
        ):
            node.op_type = "Softsign"
    return sound(loaded.proto, inputs)
