"""Devices that we did not write. Each runs an ONNX model, and gives every node's output."""

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import onnx

from opdiff.core.dtypes import BY_NAME, DType
from opdiff.emulation.trace import evaluate
from opdiff.frameworks.onnx_model import OnnxModel


def _expose(model, names):
    """Make the outputs of the nodes `names` the model's. Returns the node and slot of each."""
    ports = {
        value: (node.name, slot)
        for node in model.graph.node
        if node.name in names
        for slot, value in enumerate(node.output)
        if value
    }
    declared = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=v) for v in ports if v not in declared)
    return [ports.get(info.name) for info in model.graph.output]


def _in_float16(model):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import disable_telemetry_events
    from onnxruntime.transformers.float16 import convert_float_to_float16

    disable_telemetry_events()
    return convert_float_to_float16(model, keep_io_types=True)


def onnxruntime_stepwise(model, feeds, names):
    """One node at a time, so each reads the float16 that was saved, and an overflow spreads."""
    return {
        (node.name, slot): results[value]
        for node, results in evaluate(OnnxModel(_in_float16(model)), feeds)
        if node.name in names
        for slot, value in enumerate(node.output)
        if value
    }


def onnxruntime_float16(model, feeds, names):
    """The whole model at once.

    Between nodes that have no float16 kernel it passes float32, and saves a rounded copy. So a
    saved tensor may hold inf while its reader had the true value.
    """
    model = _in_float16(model)
    import onnxruntime as ort  # only now that its telemetry is off

    ports = _expose(model, names)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return {port: x for port, x in zip(ports, session.run(None, feeds), strict=True) if port}


def openvino_bfloat16(model, feeds, names):
    """It rounds the inputs of convolutions and products. Most saved results stay in float32."""
    # Importing OpenVINO imports its converter if it can, and that sends telemetry.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    if "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise SystemExit("This processor has no bfloat16. Use --devices onnxruntime stepwise.")
    ports = _expose(model, names)
    network = core.read_model(model.SerializeToString())
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    results = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})(feeds)
    return {port: results[index] for index, port in enumerate(ports) if port}


class Runtime(NamedTuple):
    run: Callable  # (a model to take over, inputs, node names) -> arrays by node and slot
    precision: DType


RUNTIMES = {
    "onnxruntime": Runtime(onnxruntime_float16, BY_NAME["float16"]),
    "stepwise": Runtime(onnxruntime_stepwise, BY_NAME["float16"]),
    "openvino": Runtime(openvino_bfloat16, BY_NAME["bfloat16"]),
}
