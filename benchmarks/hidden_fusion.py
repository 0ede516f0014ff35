"""Device runs needed to locate a fault that exists only under fusion, beside Polygraphy's.

    python -m benchmarks.hidden_fusion

Nothing is planted in the device. onnxruntime folds a Pad of zeros into the MaxPool after it, which
then ignores the zeros. Each model has one such pair, at another depth. Polygraphy is asked to
`debug reduce` it, with a check that runs the same device once against the same reference.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import opdiff
from benchmarks.timing import heading, row
from opdiff.emulation.builder import Builder

BLOCKS, SHAPE = 44, [1, 4, 8, 8]
CHECK = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnxruntime as ort
open("runs", "a").write(".")
plain = ort.SessionOptions()
plain.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
device, reference = (ort.InferenceSession("polygraphy_debug.onnx", x) for x in (None, plain))
rng = np.random.default_rng(0)
feeds = {x.name: rng.normal(size=x.shape).astype("f4") for x in device.get_inputs()}
pairs = zip(device.run(None, feeds), reference.run(None, feeds))
sys.exit(any(np.linalg.norm(a - b) > 2e-3 * np.linalg.norm(b) for a, b in pairs))
"""


def network(faulty_block):
    rng, net, x = np.random.default_rng(faulty_block), Builder(), "x"
    for n in range(BLOCKS):
        weights = rng.normal(0, 1 / 6, (4, 4, 3, 3)).astype(np.float32)
        y = net.add("Tanh", f"tanh{n}", net.add("Conv", f"conv{n}", x, weights, pads=[1] * 4))
        if n == faulty_block:
            y = net.add("Pad", "pad", y, np.array([0, 0, 1, 1] * 2))
            y = net.add("MaxPool", "pool", y, kernel_shape=[3, 3])
        else:
            y = net.add("AveragePool", f"mean{n}", y, kernel_shape=[3, 3], pads=[1] * 4)
        x = net.add("Add", f"sum{n}", x, net.add("Mul", f"scale{n}", y, np.float32([0.3])))
    return onnx.shape_inference.infer_shapes(net.model("m", {"x": SHAPE}, {x: SHAPE}, opset=17))


def polygraphy(folder):
    """Its runs of the device, and the nodes that it ends with."""
    tool = "import sys, polygraphy.tools as tools; sys.exit(tools.main())"
    reduce = ["debug", "reduce", "model.onnx", "-o", "reduced.onnx", "--mode", "bisect"]
    command = [sys.executable, "-c", tool, *reduce, "--check", sys.executable, "-c", CHECK]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    nodes = onnx.load(folder / "reduced.onnx").graph.node
    return len((folder / "runs").read_text()), [node.name for node in nodes]


def shown(nodes):
    return f"{len(nodes)}, {'with' if {'pad', 'pool'} <= set(nodes) else 'without'} the pair"


def main():
    heading("Nodes", "Faulty block", "opdiff's runs", "Its nodes", "Polygraphy's runs", "Its nodes")
    for block in (3, 12, 22, 31, 41):
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model := network(block), path := Path(scratch, "model.onnx"))
            ran = opdiff.run(path, device="onnxruntime").device
            if not ran.smallest:
                sys.exit(f"No smallest model. Has this onnxruntime mended its fusion? {ran}")
            runs, nodes = polygraphy(Path(scratch))
        row(len(model.graph.node), block, ran.runs, shown(ran.smallest.nodes), runs, shown(nodes))


if __name__ == "__main__":
    main()
