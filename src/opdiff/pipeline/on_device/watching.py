"""Seeing the inner tensors of a device that has no dumps, through outputs added to the model."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnx import helper

from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.formats.recording import recording
from opdiff.frameworks.onnx_cuts import exposed
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.subject import CapturedValues


def inner_tensors(reference: CapturedValues) -> list[str]:
    nodes = (node for node in reference.model.nodes if node.op_type != "Constant")
    return [name for node in nodes for name in node.output if reference.tensor(name)]


def exposed_run(
    bench: Bench, options: BuildOptions, reference: CapturedValues, names: Iterable[str]
) -> Arrays:
    """The model's outputs, and these tensors."""
    outputs = []
    for name in names:
        tensor = reference.tensor(name)
        assert tensor
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype.name))
        # Only the rank is stated: a device that gets a shape wrong must be free to show it.
        outputs.append(helper.make_tensor_value_info(name, kind, [None] * len(tensor.shape)))
    return bench.run_copy(exposed(reference.model, outputs), options, reference.inputs)


def save_values(folder: Path, model: OnnxModel, inputs: Arrays, values: Arrays) -> Path:
    """Write what a device returned as a recording, under the names that the reference has."""
    with recording(folder, "onnx", Path(model.path).name) as written, written.writing_behind():
        for name, array in inputs.items():
            written.add_arrays(model.input_name(name), "Data", {0: array})
        for node in model.nodes:
            if known := {slot: values[x] for slot, x in enumerate(node.output) if x in values}:
                written.add_arrays(node.name, node.op_type, known)
    return folder
