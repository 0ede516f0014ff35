"""Faults in which a kernel computes something else than the model says."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from opdiff.core.dtypes import Array, widened
from opdiff.emulation.corruptions import FaultSite
from opdiff.emulation.storage import Buffer, rounded
from opdiff.frameworks.onnx_nodes import attributes

SIBLINGS = {"Tanh": "Sigmoid", "Sigmoid": "Tanh", "Softmax": "LogSoftmax", "Add": "Sub"}


def _with_node(site: FaultSite, place: int, kind: str | None = None, **changed: Any) -> Array:
    assert site.step.kernel
    body = list(site.step.kernel.body)
    node: NodeProto = body[place]
    attrs = attributes(node) | changed
    body[place] = helper.make_node(
        kind or node.op_type, node.input, node.output, node.name, **attrs
    )
    return site.device.compute(site.step, site.inputs, body)[0]


def other_function(site: FaultSite) -> Array:
    assert site.step.kernel
    return _with_node(site, -1, SIBLINGS[site.step.kernel.body[-1].op_type])


def padded_at_the_end(site: FaultSite) -> Array:
    assert site.step.kernel
    before, after = np.reshape(attributes(site.step.kernel.body[0])["pads"], (2, -1))
    return _with_node(site, 0, pads=[0] * len(before) + (before + after).tolist())


def without_bias(site: FaultSite) -> Array:
    *rest, bias = site.inputs
    zeros = Buffer(np.zeros_like(bias.values), bias.info)
    return site.device.compute(site.step, [*rest, zeros])[0]


def last_inputs_exchanged(site: FaultSite) -> Array:
    return site.device.compute(site.step, [*site.inputs[:-2], *site.inputs[:-3:-1]])[0]


def narrow_accumulator(site: FaultSite) -> Array:
    """Each product is added to a total that is held in the result's dtype."""
    assert site.step.kernel
    device, kernel, dtype = site.device, site.step.kernel, site.sound.dtype
    left, right = map(device.as_in_model, kernel.inputs[:2], site.inputs)

    def held(values: Array) -> Array:
        return widened(rounded(values, dtype, device.overflow))

    total = np.zeros((), np.float32)
    for k in range(left.shape[-1]):
        total = held(total + held(left[..., k, None] * right[..., k, None, :]))
    return np.asarray(site.x + (total - left @ right).reshape(site.x.shape))


def rounded_down(site: FaultSite) -> Array:
    """Every rounding inside the kernel goes down. The strength is their sum, in roundoffs."""
    return np.asarray(site.x - np.abs(site.x) * site.strength * site.sound.dtype.roundoff)


def selected_by_product(site: FaultSite) -> Array:
    """A Select that multiplies each branch by 0 or 1, and so keeps an inf as NaN."""
    return np.asarray(site.x + sum(0 * branch.widened for branch in site.inputs[1:]))


def never_written(site: FaultSite) -> Array:
    return np.zeros_like(site.x)


def next_index(site: FaultSite) -> Array:
    return np.where(site.x > 0, site.x - 1, 1)
