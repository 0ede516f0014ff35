"""A case for every compiled operator that is replayed. PyTorch or plain indexing gives results."""

from typing import NamedTuple

import numpy as np

from tests.support import extra

torch = extra("torch")
F = torch.nn.functional


class Case(NamedTuple):
    type: str
    inputs: list
    result: object
    stated: dict  # attributes that no guess supplies
    guessable: dict  # those that a graph may drop
    slot: int


def cases(types, inputs, result, stated=None, guessable=None, slot=0):
    inputs = [np.asarray(x) for x in inputs]
    rest = np.asarray(result), stated or {}, guessable or {}, slot
    return [Case(name, inputs, *rest) for name in types.split()]


def drawn(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(0, 2, shape).astype("f4"))


def gradient(function, x, upstream):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, upstream)[0]


def last(x):
    return x.permute(0, 2, 3, 1)


X, Y, ROW = drawn(3, 4, 6, 8), drawn(3, 4, 6, 8, seed=1), drawn(8, seed=2)
POSITIVE, WHOLE = X.abs() + 0.5, (X.round(), ROW.round())
UNARY = {
    "Abs": torch.abs, "Ceil": torch.ceil, "Cos": torch.cos, "Erf": torch.erf, "Exp": torch.exp,
    "Floor": torch.floor, "Neg": torch.neg, "Relu": F.relu, "Relu6": F.relu6, "Round": torch.round,
    "Sigmoid": torch.sigmoid, "Sign": torch.sign, "Sin": torch.sin, "Softplus": F.softplus,
    "Square": torch.square, "Tanh": torch.tanh, "HardSwish": F.hardswish, "Mish": F.mish,
    "Swish": F.silu, "Cast Identity MemcpyAsync TransData": torch.clone,
    "Reshape Flatten FlattenV2": lambda x: x.flatten(1), "Unsqueeze ExpandDims": lambda x: x[None],
}  # fmt: skip
OF_POSITIVE = {
    "Log": torch.log, "Reciprocal": torch.reciprocal, "Rsqrt": torch.rsqrt, "Sqrt": torch.sqrt,
}  # fmt: skip
BINARY = {
    "Add AddV2": torch.add, "Div RealDiv": torch.div, "Maximum": torch.maximum, "Mul": torch.mul,
    "Minimum": torch.minimum, "Pow": torch.pow, "Sub": torch.sub,
}  # fmt: skip
COMPARISONS = {
    "Equal": torch.eq, "NotEqual": torch.ne, "Greater": torch.gt, "Less": torch.lt,
    "GreaterEqual GreaterOrEqual": torch.ge, "LessEqual LessOrEqual": torch.le,
}  # fmt: skip
REDUCTIONS = {"Mean": torch.mean, "Sum": torch.sum, "Max": torch.amax, "Min": torch.amin}
TOP = "TopK TopKD TopKV2 TopKV2D"


def elementwise():
    for names, function in UNARY.items():
        yield cases(names, [2 * X], function(2 * X))
    for names, function in OF_POSITIVE.items():
        yield cases(names, [POSITIVE], function(POSITIVE))
    for names, function in BINARY.items():
        yield cases(names, [POSITIVE, ROW], function(POSITIVE, ROW))
    for names, function in COMPARISONS.items():
        yield cases(names, WHOLE, function(*WHOLE))
    yield cases("AddN", [X, Y, X], 2 * X + Y)
    yield cases("ClipByValue", [X, np.float32(-1), np.float32(2)], X.clamp(-1, 2))
    yield cases("LogicalAnd", [X > 0, Y > 0], (X > 0) & (Y > 0))
    yield cases("LogicalOr", [X > 0, Y > 0], (X > 0) | (Y > 0))
    yield cases("LogicalNot", [X > 0], X <= 0)
    yield cases("Select SelectV2 Where", [X > 0, Y, ROW], torch.where(X > 0, Y, ROW))
    yield cases("LeakyRelu", [X], F.leaky_relu(X, 0.2), {"negative_slope": 0.2})
    yield cases("ReluGrad", [Y, X], gradient(F.relu, X, Y))
    yield cases("ReLUBackward", [X, Y], gradient(F.relu, X, Y))
    yield cases("Muls", [X], X * 3, {"value": 3.0})
    yield cases("Adds", [X], X + 3, {"value": 3.0})
    yield cases("Elu", [X], F.elu(X, 0.5), {"alpha": 0.5})
    scaled = {"alpha": 0.5, "scale": 2.0, "input_scale": 0.25}
    yield cases("Elu", [X], torch.ops.aten.elu(X, *scaled.values()), scaled)
    yield cases("Where", [X > 0], torch.nonzero(X > 0))
    yield cases("HardSigmoid", [X], F.hardsigmoid(X), {}, {"alpha": 1 / 6})
    yield cases("Round", [X], X.round(decimals=1), {"decimals": 1})
    affine = {"scale": 0.5, "shift": 1.0}
    yield cases("Exp", [X], 2 ** (X / 2 + 1), affine | {"base": 2.0})
    yield cases("Exp", [X], (X / 2 + 1).exp(), affine | {"base": -1.0})
    yield cases("Log", [POSITIVE], (POSITIVE / 2 + 1).log10(), affine | {"base": 10.0})
    yield cases("Power", [X], (X / 2 + 1) ** 2, affine | {"power": 2.0})
    yield cases("SquaredDifference", [X, ROW], (X - ROW) ** 2)
    yield cases("PRelu", [X, ROW[:4]], F.prelu(X, ROW[:4]))
    yield cases("Eltwise", [X, Y], X - 2 * Y, {"mode": 1, "coeff": [1.0, -2.0]})
    yield cases("Eltwise", [X, Y], X * Y, {"mode": 0, "coeff": []})
    yield cases("Eltwise", [X, Y], X.maximum(Y), {"mode": 2})
    for form in ("none", "tanh"):
        yield cases("Gelu GeluV2", [X], F.gelu(X, approximate=form), {}, {"approximate": form})


def moving():
    order, picks, pairs = [2, 0, 3, 1], np.int32([[5, 0], [-1, 2]]), np.int32([[1, 2], [0, 3]])
    scattered = X.clone()
    scattered[1, 2], scattered[0, 3] = Y[0, 0], Y[0, 1]
    yield cases("Squeeze", [X[:1]], X[0])
    yield cases("BroadcastTo BroadcastToD Expand", [X[:, :1]], X[:, :1].expand(X.shape))
    yield cases("TransposeD", [X], X.permute(order), {}, {"perm": order})
    yield cases("Transpose", [X, order], X.permute(order))
    yield cases("Concat ConcatD ConcatV2D", [X, Y], torch.cat([X, Y], 2), {}, {"concat_dim": -2})
    yield cases("Split SplitD", [X], X[:, :, 3:], {}, {"split_dim": 2}, slot=1)
    yield cases("SplitVD", [X], X[:, 1:], {"split_dim": 1, "size_splits": [1, 3]}, slot=1)
    yield cases("SliceD", [X], X[:, 1:, 2:, :5], {"offsets": [0, 1, 2, 0]})
    yield cases("Slice", [X, [1, 0, 0, 3]], X[1:, ..., 3:])
    cuts = {"begin": [0, 1], "end": [2, 4], "strides": [1, 2]}
    yield cases("StridedSliceD", [X], X[:2, 1::2], cuts)
    yield cases("StridedSlice", [X, *cuts.values()], X[:2, 1::2])
    masks = {"begin_mask": 8, "ellipsis_mask": 4, "new_axis_mask": 2, "shrink_axis_mask": 1}
    cuts = {"begin": [1, 0, 0, 5], "end": [2, 0, 0, 3], "strides": [1] * 4}
    yield cases("StridedSliceD", [X], X[1, None, ..., :3], cuts | masks)
    yield cases("StridedSliceV2", [X, [1], [7], [-1], [2]], X[..., 1:7:2])
    yield cases("StridedSliceV2", [X, [1], [3]], X[1:3])
    yield cases("Permute", [X], X.permute(order), {"order": order})
    yield cases("ConcatV2", [X, Y, np.int32(1)], torch.cat([X, Y], 1))
    yield cases("Concat", [np.int32(1), X, Y], torch.cat([X, Y], 1))
    yield cases("Split", [np.int32(2), X], X[:, :, 3:], slot=1)
    yield cases("SplitV", [X, [-1, 3], np.int32(1)], X[:, 1:], slot=1)
    yield cases("Pack", [X, Y], torch.stack([X, Y], 2), {}, {"axis": 2})
    yield cases("Tile TileD", [X], X.repeat(1, 2, 1, 3))
    widths = [[0, 0], [0, 0], [1, 2], [3, 0]]
    yield cases("Pad", [X, widths], F.pad(X, (3, 0, 1, 2)))
    yield cases("PadD PadV3D", [X], F.pad(X, (3, 0, 1, 2)), {"paddings": widths})
    yield cases("MirrorPad", [X, widths], F.pad(X, (3, 0, 1, 2), "reflect"), {"mode": "REFLECT"})
    given = [X, np.transpose(widths).ravel(), np.float32(7)]
    yield cases("PadV3", given, F.pad(X, (3, 0, 1, 2), value=7), {"paddings_contiguous": False})
    yield cases("Gather GatherV2D", [X, picks], X.numpy()[:, :, picks], {}, {"axis": 2})
    yield cases("GatherV2", [X, picks, [2]], X.numpy()[:, :, picks])
    yield cases("GatherNd", [X, pairs], torch.stack([X[1, 2], X[0, 3]]))
    yield cases("ScatterNdUpdate", [X, pairs, Y[0, :2]], scattered)


def along_axes():
    for name, function in REDUCTIONS.items():
        yield cases(f"Reduce{name}", [X, [1, -1]], function(X, (1, 3), keepdim=True))
        yield cases(f"Reduce{name}D", [X], function(X, (0, 2)), {}, {"axes": [0, 2]})
    yield cases("BiasAddGrad Gradient", [X], X.sum((0, 2, 3)))
    yield cases("Softmax SoftmaxV2", [X], X.softmax(1), {}, {"axes": [1]})
    yield cases("LogSoftmax LogSoftmaxV2", [X], X.log_softmax(2), {}, {"axes": [-2]})
    normal = F.layer_norm(X / 1000, [8], ROW, -ROW, 1e-6)
    small, epsilon = X / 1000, {"epsilon": 1e-6}
    stated = epsilon | {"begin_norm_axis": 3}
    yield cases("LayerNorm LayerNormV3 LayerNormalization", [small, ROW, -ROW], normal, {}, stated)
    yield cases("LayerNormV4", [small, [8], ROW, -ROW], normal, {}, epsilon)
    yield cases("RmsNorm", [small, ROW], F.rms_norm(small, [8], ROW, 1e-6), {}, epsilon)
    yield cases("ReduceSumD", [X], X, {"axes": [], "noop_with_empty_axes": True})
    yield cases("ReduceMinD", [X], X.min()[None], {"axes": []})
    a, b, mean, variance = ROW[:4], ROW[4:], drawn(4, seed=3), drawn(4, seed=4).abs()
    normal, given = F.batch_norm(X, mean, variance, a, b, eps=1e-3), [a, b, mean, variance]
    yield cases("BatchNorm BNInfer", [X, *given], normal, {}, {"epsilon": 1e-3})
    yield cases(
        "BatchNorm", [last(X), *given], last(normal), {"data_format": "NHWC", "epsilon": 1e-3}
    )
    factor = (variance + 1e-3).rsqrt()
    yield cases("BNInferenceD", [X, -mean, factor, a, b], normal)
    yield cases("BNInferenceD", [X, b - mean * factor * a, factor * a], normal)
    yield cases("Scale", [X, a, b], X * a[:, None, None] + b[:, None, None])
    yield cases("Bias", [X, Y[0, 0]], X + Y[0, 0], {"axis": 2})
    yield cases("BiasAdd", [last(X), b], last(X) + b, {"data_format": "NHWC"})
    response = {"depth_radius": 1, "alpha": 0.1, "beta": 0.75, "bias": 2.0}
    yield cases("LRN", [X], F.local_response_norm(X, 3, 0.3, 0.75, 2), response)
    for largest in (True, False):
        yield cases(TOP, [X], X.topk(3, 2, largest).values, {}, {"dim": 2, "largest": largest})


def products():
    a, b = drawn(5, 7), drawn(8, 7, seed=1)
    flags = {"transpose_x1": False, "transpose_x2": True}
    yield cases("MatMul MatMulV2 MatMulV3", [a, b, ROW], F.linear(a, b, ROW), {}, flags)
    flags = {"adj_x1": True, "adj_x2": False}
    yield cases("BatchMatMul BatchMatMulV2 BatchMatMulV3", [X, Y[0]], X.mT @ Y[0], {}, flags)
    for groups in (1, 2):
        weights = drawn(8, 4 // groups, 3, 2)
        result = F.conv2d(F.pad(X, (2, 0, 1, 2)), weights, ROW, (2, 1), 0, (1, 2), groups)
        same = {"pads": [1, 2, 2, 0], "groups": groups}
        first = {"data_format": "NCHW", "strides": [1, 1, 2, 1], "dilations": [1, 1, 1, 2]}
        yield cases("Conv2D", [X, weights, ROW], result, same | first)
        other = {"data_format": "NHWC", "strides": [1, 2, 1, 1], "dilations": [1, 1, 2, 1]}
        yield cases("Conv2D", [last(X), weights, ROW], last(result), same | other)
    flat = drawn(8, 4, 6, 8)
    result = F.linear(X.flatten(1), flat.flatten(1), ROW)
    yield cases("FullyConnection", [X, flat, ROW], result[..., None, None])
    yield cases("FullyConnection", [X, flat.flatten(1), ROW], result)
    yield cases("FullyConnection", [X, flat.flatten(1).T, ROW], result, {"transpose": True})


def convolutions():
    def geometry(stride, pad, dilation):
        steps = {"strides": [1, 1, stride, stride], "dilations": [1, 1, dilation, dilation]}
        return steps | {"pads": [pad] * 4, "data_format": "NCHW"}

    for way in ((1, 1, 1), (2, 1, 1), (2, 0, 1), (1, 2, 2), (3, 2, 1)):
        weights, stated = drawn(8, 4, 3, 3) / 4, geometry(*way)
        result = F.conv2d(X, weights, None, *way)
        yield cases("Conv2D", [X, weights], result, {}, stated)
        upstream = drawn(*result.shape, seed=5) / 4
        back = torch.nn.grad.conv2d_input(X.shape, weights, upstream, *way)
        yield cases("Conv2DBackpropInputD", [weights, upstream], back, {}, stated)
        yield cases("Conv2DBackpropInput", [X.shape, weights, upstream], back, stated)
        back = torch.nn.grad.conv2d_weight(X, weights.shape, upstream, *way)
        yield cases("Conv2DBackpropFilterD", [X, upstream], back, {}, stated)
        yield cases("Conv2DBackpropFilter", [X, weights.shape, upstream], back, stated)
    weights = drawn(8, 1, 3, 3)
    result = F.conv2d(X, weights, ROW, 2, 1, 1, 4)
    for held in (weights, weights.reshape(4, 2, 3, 3).swapaxes(0, 1)):
        yield cases("DepthwiseConv2D", [X, held, ROW], result, {}, geometry(2, 1, 1))
    for size, stride, pad, groups in ((4, 2, 1, 1), (2, 2, 0, 2), (1, 2, 0, 4)):
        weights, stated = drawn(4, 8 // groups, size, size), geometry(stride, pad, 1)
        result = F.conv_transpose2d(X, weights, ROW, stride, pad, groups=groups)
        yield cases("Conv2DTransposeD Deconvolution", [X, weights, ROW], result, {}, stated)
        yield cases("Conv2DTranspose", [result.shape, X, weights, ROW], result, stated)


def images():
    pool = {"ksize": [1, 1, 3, 3], "strides": [1, 1, 2, 2], "data_format": "NCHW"}
    same = F.max_pool2d(X, 3, 2, ceil_mode=True)
    yield cases("MaxPool", [X], same, pool | {"padding": "SAME"})
    yield cases("MaxPool", [X], F.max_pool2d(X, 3, 2), pool | {"padding": "VALID"})
    padded = pool | {"padding_mode": "CALCULATED", "pads": [1] * 4}
    yield cases("MaxPoolV3", [X], F.max_pool2d(X, 3, 2, 1), padded)
    for exclusive in (True, False):
        mean = F.avg_pool2d(X, 3, 2, 1, count_include_pad=not exclusive)
        yield cases("AvgPoolV2", [X], mean, {}, padded | {"exclusive": exclusive})
    yield cases("AvgPool", [X], F.avg_pool2d(X, 3, 2, 0, True, False), pool | {"padding": "SAME"})
    caffe, order = {"window": [3, 3], "stride": [2, 2], "pad": [1] * 4}, {"data_format": "NCHW"}
    yield cases("Pooling", [X], F.avg_pool2d(X, 3, 2, 1, True), caffe | order | {"mode": 1})
    yield cases("Pooling", [X], same, order, caffe | {"mode": 0, "pad": [0] * 4})
    whole = {"mode": 1, "global_pooling": True}
    yield cases("Pooling", [X], X.mean((2, 3), keepdim=True), order, whole)
    for window in ((2, 2, 0), (3, 2, 0), (3, 2, 1)):
        pooled = F.max_pool2d(X, *window)
        upstream = drawn(*pooled.shape, seed=3)
        result = gradient(lambda x, window=window: F.max_pool2d(x, *window), X, upstream)
        yield cases("MaxPool2dBackward", [X, upstream], result)
        yield cases("MaxPoolGrad", [last(x) for x in (X, pooled, upstream)], last(result))
    bilinear, size = "ResizeBilinearV2 ResizeBilinearV2D", (9, 13)
    for corners in (True, False):
        result = F.interpolate(X, size, mode="bilinear", align_corners=corners)
        flags = {"align_corners": corners, "half_pixel_centers": not corners}
        yield cases(bilinear, [X], result, flags)
    ramp, flags = np.float32([[[[0, 4]]]]), {"align_corners": False, "half_pixel_centers": False}
    yield cases(bilinear, [ramp], np.float32([[[[0, 2, 4, 4]]]]), flags)
    for mode in ("nearest", "nearest-exact"):
        flags = {"align_corners": False, "half_pixel_centers": mode != "nearest"}
        result = F.interpolate(X, (11, 13), mode=mode)
        yield cases("ResizeNearestNeighborV2 ResizeNearestNeighborV2D", [X], result, flags)


# The second box overlaps the first, and the last scores too little.
BOXES = np.float32([[[0, 0, 4, 4], [0, 1, 4, 5], [8, 8, 9, 9], [5, 5, 7, 7], [20, 20, 22, 22]]])
SCORES = np.float32([[[0.9, 0.8, 0.5, 0.7, 0.1]]])
DETECTIONS = [BOXES, SCORES, np.int64([5]), np.float32([0.5]), np.float32([0.3])]


def kept(*boxes):
    return np.int64([[0, 0, box] for box in boxes])


def choices():
    yield cases("ArgMax ArgMaxD", [X], X.argmax(1), {}, {"dimension": 1})
    yield cases("ArgMinD", [X], X.argmin(2), {}, {"dimension": -2})
    yield cases("ArgMaxV2", [X, [2]], X.argmax(2))
    yield cases("ArgMin", [X, [0]], X.argmin(0))
    for largest in (True, False):
        indices = X.topk(3, 2, largest).indices
        yield cases(TOP, [X], indices, {}, {"dim": 2, "largest": largest}, slot=1)
    yield cases("NonMaxSuppression NonMaxSuppressionV6", DETECTIONS, kept(0, 3, 2))


FAMILIES = elementwise, moving, along_axes, products, convolutions, images
VALUES = [case for family in FAMILIES for group in family() for case in group]
INDICES = [case for group in choices() for case in group]
