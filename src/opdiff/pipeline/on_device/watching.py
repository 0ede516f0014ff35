"""Seeing the inner tensors of a device that has no dumps, through outputs added to the model."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
from onnx import helper

from opdiff.core.device_run import Attempt
from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.frameworks.onnx_cuts import save_exposed
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.subject import CapturedValues


def inner_tensors(reference: CapturedValues) -> list[str]:
    nodes = (node for node in reference.model.nodes if node.op_type != "Constant")
    return [name for node in nodes for name in node.output if reference.tensor(name)]


def exposed_run(
    bench: Bench,
    options: BuildOptions,
    reference: CapturedValues,
    names: Iterable[str],
    attempt: Attempt,
) -> Arrays | None:
    """The model's outputs, and these tensors. None if the device fails."""
    model, outputs = reference.model, []
    added = [name for name in names if name not in model.outputs]
    for name in added:
        tensor = reference.tensor(name)
        assert tensor
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype.name))
        # Only the rank is stated: a device that gets a shape wrong must be free to show it.
        outputs.append(helper.make_tensor_value_info(name, kind, [None] * len(tensor.shape)))
    save = partial(save_exposed, model, outputs)
    return bench.try_copy(save, [*model.outputs, *added], options, reference.inputs, attempt)
