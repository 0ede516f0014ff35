"""Device runs needed to locate a fault that exists only under fusion, beside Polygraphy's.

    python -m benchmarks.hidden_fusion

Nothing is planted in the device: both faults are onnxruntime 1.32's own. Each model has the nodes
of one of them, at some depth. Polygraphy is asked to `debug reduce` it, with a check that runs the
same device once against the same reference.
"""

import itertools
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


def transposed_vector(net, y, rng):
    """A Transpose is folded into a product with a vector, which then comes out wrong."""
    y = net.add("Transpose", "fault_turn", y, perm=[0, 1, 3, 2])
    y = net.add("MatMul", "fault_product", y, rng.normal(0, 0.4, 8).astype(np.float32))
    return net.add("Unsqueeze", "columns", y, np.array([3]))


def fourth_power(net, y, rng):
    """Nodes that only look like a LayerNorm are taken for one."""
    gain, bias = rng.normal(0, 0.5, (2, 8)).astype(np.float32)
    y = net.add("Sub", "fault_centre", y, net.add("ReduceMean", "fault_mean", y, axes=[-1]))
    power = net.add("Pow", "fault_power", y, np.float32([4]))
    moment = net.add("ReduceMean", "fault_moment", power, axes=[-1])
    size = net.add(
        "Sqrt", "fault_root", net.add("Add", "fault_epsilon", moment, np.float32([1e-5]))
    )
    y = net.add("Mul", "fault_gain", net.add("Div", "fault_ratio", y, size), gain)
    return net.add("Add", "fault_bias", y, bias)


def network(fault, block):
    rng, net, x = np.random.default_rng(block), Builder(), "x"
    for n in range(BLOCKS):
        weights = rng.normal(0, 1 / 6, (4, 4, 3, 3)).astype(np.float32)
        y = net.add("Tanh", f"tanh{n}", net.add("Conv", f"conv{n}", x, weights, pads=[1] * 4))
        y = fault(net, y, rng) if n == block else y
        y = net.add("AveragePool", f"mean{n}", y, kernel_shape=[3, 3], pads=[1] * 4)
        x = net.add("Add", f"sum{n}", x, net.add("Mul", f"scale{n}", y, np.float32([0.3])))
    return onnx.shape_inference.infer_shapes(net.model("m", {"x": SHAPE}, {x: SHAPE}, opset=17))


def polygraphy(folder):
    """Its runs of the device, and the nodes that it ends with."""
    (folder / "check.py").write_text(CHECK)
    tool = "import sys, polygraphy.tools as tools; sys.exit(tools.main())"
    reduce = ["debug", "reduce", "model.onnx", "-o", "reduced.onnx", "--mode", "bisect"]
    command = [sys.executable, "-c", tool, *reduce, "--check", sys.executable, "check.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-2000:])
    nodes = onnx.load(folder / "reduced.onnx").graph.node
    return len((folder / "runs").read_text()), [node.name for node in nodes]


def shown(nodes):
    return f"{len(nodes)} ({sum(name.startswith('fault') for name in nodes)} of the fusion)"


def main():
    heading("Fault", "Block", "Nodes", "opdiff's runs", "Left", "Polygraphy's runs", "Left")
    for fault, block in itertools.product((transposed_vector, fourth_power), (3, 14, 27, 40)):
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model := network(fault, block), path := Path(scratch, "model.onnx"))
            ran = opdiff.run(path, device="onnxruntime").device
            if not ran.smallest:
                sys.exit(f"No smallest model. Has this onnxruntime mended its fusion? {ran}")
            runs, nodes = polygraphy(Path(scratch))
        ours = ran.runs, shown(ran.smallest.nodes)
        row(fault.__name__, block, len(model.graph.node), *ours, runs, shown(nodes))


if __name__ == "__main__":
    main()
