"""A float16 device, in PyTorch, that executes graphs which ATC compiled. It uses no replay code.

The `.om` files bring their weights. A JSON graph has none, so it is given seeded ones.
"""

import re
import zlib
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from opdiff.core import layouts
from opdiff.core.graph import CONSTANT_TYPES, Port
from opdiff.core.tensor import Tensor
from opdiff.formats import names
from opdiff.formats.v2 import write_dump

TIME = 1_700_000_000_000_000
# In these graphs a node's name begins with its type, or else it was folded into a constant.
TYPES = {
    name.lower(): name
    for name in """Abs Add ArgMax BatchNormalization BiasAdd Conv Conv2D Div LeakyRelu MatMul Mul
    ReduceMean Relu Relu6 Sqrt Sub Transpose""".split()  # noqa: SIM905
} | {"conv2d_transpose": "Conv2DBackpropInput"}


def node_types(op):
    """Those of its originals, with the product first."""
    words = (re.sub(r"_\d+$", "", x.rpartition("/")[2]) for x in dict.fromkeys(op.original_names))
    found = [TYPES[word.lower()] for word in words if word.lower() in TYPES]
    return tuple(sorted(found, key=lambda name: not name.startswith(("Conv", "MatMul"))))


def with_types(graph):
    typed = {
        x: op._replace(original_types=node_types(op)) for x, op in graph.ops.items() if op.originals
    }
    return replace(graph, ops={**graph.ops, **typed})


def stored(array, info):
    """An array as the graph says that the device holds it."""
    array = np.asarray(array).astype(info.dtype.decoded)
    recipe = layouts.fit(info.layout, info.shape, info.origin_layout, array.shape)
    return Tensor.of(recipe.pack(array))._replace(
        layout=info.layout,
        origin_shape=array.shape,
        origin_layout=info.origin_layout,
        origin=info.origin,
    )


def shape_of(info):
    shape = info.shape if info.origin_shape is None else info.origin_shape
    return tuple(max(extent, 1) for extent in shape)


def with_weights(graph):
    """Seeded values for the constants that have none, fit for the operators that read them."""
    ops = dict(graph.ops)
    for op in graph.ops.values():
        for slot, port in enumerate(op.inputs):
            constant = ops[port.op]
            if constant.type in CONSTANT_TYPES and constant.value is None:
                info = constant.outputs[0]
                ops[port.op] = constant._replace(value=stored(_constant(op, slot, info), info))
    return replace(graph, ops=ops)


def _constant(op, slot, info):
    shape, rng = shape_of(info), np.random.default_rng(zlib.crc32(f"{op.name}{slot}".encode()))
    source, result = shape_of(op.input_infos[0]), shape_of(op.outputs[0])
    if op.type == "Transpose":
        return [source.index(extent) for extent in result] if source[3:] else (0, 2, 1)
    if op.type == "GatherV2" and slot == 2:
        return len(source) - 1
    if op.type == "PadV3" and slot == 1:
        return [(new - old) // 2 for old, new in zip(source, result, strict=True)] * 2
    if info.dtype.kind != "float":
        return np.zeros(shape)
    if len(shape) < 2:
        return rng.uniform(0.5, 1, shape)
    return rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) if shape[2:] else shape[0])


def _convolution(op, x, weights, *bias):
    if op.outputs[0].origin_layout == "NCHW":
        return functional.conv2d(x, weights, *bias, dilation=op.attrs["dilations"][2:])
    top, bottom, left, right = op.attrs.get("pads", [0] * 4)
    x = functional.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    return functional.conv2d(x, weights.permute(3, 2, 0, 1), *bias, 2).permute(0, 2, 3, 1)


def _transposed(op, weights, x):
    size = op.outputs[0].origin_shape[1]
    y = functional.conv_transpose2d(x.permute(0, 3, 1, 2), weights.permute(3, 2, 0, 1), stride=2)
    return y[..., 1 : 1 + size, 1 : 1 + size].permute(0, 2, 3, 1)


def _product(op, x, weights, bias, other=None):
    y = x.reshape(-1, len(weights)) @ weights + bias
    return y if other is None else y * other if node_types(op)[-1] == "Mul" else y + other


def _divided(op, x, divisor, *more):
    if not more:
        return (x / divisor).sqrt()
    first, second, third, mean = more
    return (x / divisor * first + second) * third + mean


def _reduction(function):
    return lambda op, x: function(x, op.attrs["axes"] or list(range(x.dim())))


KERNELS = {
    **dict.fromkeys(("MatMulV2", "BatchMatMulV2"), _product),
    "Abs": lambda op, x, slope, again, rest: slope * again + rest * x.abs(),
    "Add": lambda op, x, y: x + y,
    "ArgMaxD": lambda op, x: x.argmax(op.attrs["dimension"]),
    "BNInferenceD": lambda op, x, term, factor: (x + term[:, None]) * factor[:, None],
    "Cast": lambda op, x, factor=1: x * factor,
    "ConcatD": lambda op, *parts: torch.cat(parts, op.attrs["concat_dim"]),
    "Conv2D": _convolution,
    "Conv2DBackpropInputD": _transposed,
    "LeakyRelu": lambda op, x: functional.leaky_relu(x, op.attrs["negative_slope"]),
    "LogSoftmaxV2": lambda op, x: x.log_softmax(-1),
    "Mul": lambda op, x, y: x * y,
    "PadV3": lambda op, x, pads, fill: functional.pad(
        x, (int(pads[2]), int(pads[5])), value=float(fill)
    ),
    "RealDiv": _divided,
    "ReduceMaxD": _reduction(torch.amax),
    "ReduceMeanD": _reduction(torch.mean),
    "ReduceMinD": _reduction(torch.amin),
    "Relu": lambda op, x: x.relu(),
    "Sigmoid": lambda op, x: x.sigmoid(),
    "SoftmaxV2": lambda op, x: x.softmax(-1),
    "Sub": lambda op, x, y: (x - y).square().mean(1) if op.originals else x - y,
    "TransData": lambda op, x: x,
    "Transpose": lambda op, x, order: x.permute(order.int().tolist()),
}
ENDINGS = {"Relu": functional.relu, "Relu6": functional.relu6, "LeakyRelu": functional.leaky_relu}


def execute(graph, feeds, is_device, seed=0, faults=None):
    """Yields each operator with its result. `seed` is that of the model's own random numbers."""
    values = {}
    for op in (op for op in graph.order if op.outputs):
        info = op.outputs[0]
        if op.type in CONSTANT_TYPES:
            values[op.name] = op.value and op.value.read().astype("f4")  # some are unused
            continue
        if op.type == "Data":
            y = feeds[op.name]
        elif op.attrs.get("original_type", op.type) == "RandomStandardNormal":
            y = np.random.default_rng(seed).standard_normal(info.origin_shape)
        else:
            given = zip(op.inputs, op.input_infos, strict=True)
            y = KERNELS[op.type](
                op, *(torch.tensor(values[x.op].reshape(shape_of(i))) for x, i in given)
            )
            if op.originals and (ending := ENDINGS.get("".join(node_types(op)[-1:]))):
                y = ending(y)
        y = np.asarray(y, "f4").reshape(info.origin_shape)
        y = (faults or {}).get(op.name, np.copy)(y)
        values[op.name] = y.astype(info.dtype.decoded).astype("f4") if is_device else y
        yield op, values[op.name]


def write_dumps(folder, results):
    """Outputs only, as a device dumps by default."""
    folder.mkdir()
    for task, (op, *arrays) in enumerate(results):
        path = names.fitting_path(folder, names.dump_name(op.type, op.name, task, TIME + task))
        write_dump(path, op.name, [], [*map(stored, arrays, op.outputs)], TIME + task)
    return folder


def write_reference(folder, results):
    """As the framework would: each node's result, of which the last operator's is the last word."""
    folder.mkdir()
    for op, *arrays in results:
        for slot, (array, info) in enumerate(zip(arrays, op.outputs, strict=True)):
            if op.originals != () and (op.type not in ("Cast", "TransData") or not op.originals):
                name, slot = info.origin or Port(op.original_names[-1], slot)
                kind = "f4" if info.dtype.kind == "float" else info.dtype.decoded
                np.save(folder / names.reference_name(name, slot, TIME), np.asarray(array, kind))
    return folder
