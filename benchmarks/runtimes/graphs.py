"""Seeded graphs: one operator that runtimes often get wrong, among a few plain ones.

Every graph is valid ONNX. The plain operators lose no information, so a wrong result shows.
"""

import numpy as np
from onnx import helper, numpy_helper, shape_inference


class Chain:
    """A graph in which each node reads the one before it."""

    def __init__(self, rng):
        self.rng, self.opset = rng, 13
        self.shape = (1, int(rng.integers(3, 9)), *map(int, rng.integers(7, 18, 2)))
        self.nodes, self.weights, self.last = [], [], "x"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def add(self, op, *operands, **attributes):
        """An operand is a tensor's name, or the value of a constant."""
        name = f"{op.lower()}{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self.nodes.append(
            helper.make_node(op, [self.last, *inputs], [f"{name}_out"], name, **attributes)
        )
        self.last = f"{name}_out"

    def _constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "chain",
            [helper.make_tensor_value_info("x", 1, self.shape)],
            [helper.make_tensor_value_info(self.last, 1, None)],
            self.weights,
        )
        opsets = [helper.make_opsetid("", self.opset)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        model = shape_inference.infer_shapes(model)
        del model.graph.value_info[:]
        return model


def _plain(g, channels=None):
    match g.pick("scale", "shift", "leaky", "negate", *["conv", "conv"] * bool(channels)):
        case "scale":
            g.add("Mul", g.rng.uniform(0.6, 1.6))
        case "shift":
            g.add("Add", g.rng.uniform(-0.5, 0.5))
        case "leaky":
            g.add("LeakyRelu", alpha=0.3)
        case "negate":
            g.add("Neg")
        case "conv":
            weight = g.normal(channels, channels, 3, 3) / np.sqrt(9 * channels)
            g.add("Conv", weight, g.normal(channels) / 4, kernel_shape=[3, 3], pads=[1] * 4)


def _whole_numbers(g, spread):
    """Far from where Floor jumps, for all but a millionth of the values."""
    g.add("Mul", float(spread))
    g.add("Floor")


def _window(g):
    size, stride = g.pick(2, 3, 3, 4), g.pick(1, 2, 2, 3)
    padding = g.pick(
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"pads": [1, 1, 1, 1]},
        {"pads": [0, 1, 1, 0]},
        {},
    )
    return {"kernel_shape": [size, size], "strides": [min(stride, size)] * 2, **padding}


def resize(g):
    mode = g.pick("nearest", "linear", "cubic")
    places = g.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    attributes = {"mode": mode, "coordinate_transformation_mode": places}
    if mode == "nearest":
        roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        attributes["nearest_mode"] = g.pick(*roundings)
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": g.pick(-0.75, -0.5), "exclude_outside": g.pick(0, 1)}
    if g.pick(True, False):
        g.add("Resize", "", [1.0, 1.0, *[g.pick(0.5, 0.75, 1.5, 2.0, 3.0)] * 2], **attributes)
    else:
        g.add("Resize", "", "", [*g.shape[:2], *g.rng.integers(4, 25, 2)], **attributes)


def average_pool(g):
    window = _window(g)
    ceil = 0 if "auto_pad" in window else g.pick(0, 1, 1)
    g.add("AveragePool", **window, ceil_mode=ceil, count_include_pad=g.pick(0, 1))


def max_pool(g):
    window = _window(g)
    if "auto_pad" not in window:
        window |= {"ceil_mode": g.pick(0, 1, 1), "dilations": [g.pick(1, 1, 2)] * 2}
    g.add("MaxPool", **window)


def padded_pool(g):
    g.add("Pad", [0, 0, 1, 1, 0, 0, 1, 1], g.pick(0.0, 0.0, 1.5))
    g.add(g.pick("MaxPool", "AveragePool"), kernel_shape=[3, 3], strides=[g.pick(1, 2)] * 2)


def pad(g):
    top, left, bottom, right = g.rng.integers(g.pick(0, 0, -2), 4, 4)
    mode = g.pick("constant", "reflect", "edge")
    value = [g.pick(0.0, -2.5)] if mode == "constant" else []
    g.add("Pad", [0, 0, top, left, 0, 0, bottom, right], *value, mode=mode)


def convolution(g):
    window, channels = _window(g), g.shape[1]
    group = g.pick(1, channels)
    weight = g.normal(channels, channels // group, *window["kernel_shape"]) / 3
    g.add("Conv", weight, **window, group=group)


def transposed_convolution(g):
    window, channels = _window(g), g.shape[1]
    if "auto_pad" not in window:
        window["output_padding"] = [g.pick(0, window["strides"][0] - 1)] * 2
    group = g.pick(1, channels)
    weight = g.normal(channels, channels // group, *window["kernel_shape"]) / 3
    g.add("ConvTranspose", weight, **window, group=group)


def large_activation(g):
    g.add("Mul", g.pick(4.0, 40.0, 90.0))
    g.add(g.pick("Softplus", "Softplus", "Softplus", "Elu", "Selu", "Softsign"))


def activation(g):
    op, attributes = g.pick(
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.2, "gamma": 1.5}),
        ("Celu", {"alpha": 2.0}),
        ("Elu", {"alpha": 0.5}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("Shrink", {"bias": 0.3, "lambd": 0.6}),
    )
    g.add(op, **attributes)


def log_sum_exp(g):
    g.add("Mul", g.pick(3.0, 40.0, 60.0))
    g.add("ReduceLogSumExp", axes=g.pick([1], [3], [2, 3]))


def reduction(g):
    op = g.pick("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceMin", "ReduceMean")
    g.add(op, axes=g.pick([1], [-1], [1, 3], [-2, -1]), keepdims=g.pick(0, 1))


def modulo(g):
    if g.pick(True, False):
        g.add("Mul", 4.0)
        g.add("Mod", g.pick(1.5, -2.5), fmod=1)
    else:
        _whole_numbers(g, 9)
        g.add("Cast", to=6)
        g.add(g.pick("Mod", "Mod", "Div"), np.int32(g.pick(3, -4)))
        g.add("Cast", to=1)


def softmax(g):
    g.opset = g.pick(11, 11, 12, 13)
    g.add("Mul", g.pick(2.0, 30.0))
    g.add(g.pick("Softmax", "LogSoftmax"), **g.pick({}, {"axis": 1}, {"axis": 2}, {"axis": -1}))


def tied_choice(g):
    _whole_numbers(g, 1.5)
    g.add(g.pick("ArgMax", "ArgMin"), axis=g.pick(1, 2, -1), select_last_index=g.pick(0, 1))
    g.add("Cast", to=1)


def halves(g):
    _whole_numbers(g, 6)
    g.add("Mul", 0.5)
    g.add("Round")


def normalisation(g):
    channels = g.shape[1]
    match g.pick("LRN", "instance", "layer", "Lp"):
        case "LRN":
            g.add("LRN", size=g.pick(3, 5), alpha=0.5, beta=0.6, bias=g.pick(1.0, 2.0))
        case "instance":
            epsilon = g.pick(1e-5, 0.1)
            g.add("InstanceNormalization", g.normal(channels), g.normal(channels), epsilon=epsilon)
        case "layer":
            g.opset, axis = 17, g.pick(1, 2, -1)
            weights = g.normal(*g.shape[axis:]), g.normal(*g.shape[axis:])
            g.add("LayerNormalization", *weights, axis=axis, epsilon=g.pick(1e-5, 0.1))
        case "Lp":
            g.add("LpNormalization", axis=g.pick(1, -1), p=g.pick(1, 2))


def indexing(g):
    match g.pick("sum", "slice", "gather", "depth", "triangle"):
        case "sum":
            g.add("CumSum", g.pick(1, 2, -1), exclusive=g.pick(0, 1), reverse=g.pick(0, 1))
        case "slice":
            g.add("Slice", [g.pick(-1, -2, 100)], [g.pick(-100, 0)], [3], [g.pick(-1, -2)])
        case "gather":
            g.add("Gather", [-1, 0, 2, -3], axis=g.pick(1, 2, 3))
        case "depth":
            g.add("Conv", g.normal(12, g.shape[1], 1, 1), kernel_shape=[1, 1])
            g.add("DepthToSpace", blocksize=2, mode=g.pick("DCR", "CRD"))
        case "triangle":
            g.opset = 14
            g.add("Trilu", g.pick(-2, 0, 1), upper=g.pick(0, 1))


def grid_sample(g):
    g.opset = 16
    g.add(
        "GridSample",
        g.rng.uniform(-1.3, 1.3, (1, 9, 8, 2)),
        mode=g.pick("bilinear", "nearest", "bicubic"),
        padding_mode=g.pick("zeros", "border", "reflection"),
        align_corners=g.pick(0, 1),
    )


FAMILIES = (
    resize, average_pool, max_pool, padded_pool, pad, convolution, transposed_convolution,
    large_activation, activation, log_sum_exp, resize, reduction, modulo, softmax, tied_choice,
    halves, normalisation, indexing, grid_sample, resize,
)  # fmt: skip


def graph(seed, number):
    """Its name, the model and its inputs."""
    g, family = Chain(np.random.default_rng([seed, number])), FAMILIES[number % len(FAMILIES)]
    for _ in range(g.pick(1, 2, 3)):
        _plain(g, g.shape[1])
    family(g)
    for _ in range(g.pick(1, 2)):
        _plain(g)
    return f"{number}-{family.__name__}", g.model(), {"x": g.normal(*g.shape)}
