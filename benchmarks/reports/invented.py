"""Faults of our own, across operators. The questions were developed on them."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.reports.rebuilding import WHERE, Case, affine, normal

ROWS, IMAGE, CUBE = normal(24, 100), normal(2, 8, 12, 12), normal(6, 10, 12)
MATRIX, FILTERS = normal(100, 40, scale=0.1, seed=1), normal(6, 8, 3, 3, scale=0.2, seed=1)
COLUMN, ROW = np.arange(100), np.arange(24)[:, None]
OPERAND = ("variant", "layout", "constant")
CASES = {}


def faults(x, kind, *rest, opset=13, **attrs):
    """Gives a function that adds one faulty kernel of this operator."""

    def add(name, kernel, right=("variant",)):
        def of_site(site, *_):
            return kernel(site.x, np.float32(np.float16(x)), *rest)

        CASES[f"{kind}.{name}"] = Case("", right, x, (kind, list(rest), attrs), of_site, opset)

    return add


def garbage(y, where):
    return np.where(where, normal(*y.shape, scale=2, seed=9), y)


def softmax(x, axis=-1, more=0):
    return np.exp(x) / (np.exp(x).sum(axis, keepdims=True) + more)


def normed(x, terms=None, axis=-1, epsilon=1e-5):
    terms = x if terms is None else terms
    variance = terms.var(axis, keepdims=True)
    return (x - terms.mean(axis, keepdims=True)) / np.sqrt(variance + epsilon)


def windows(x, size=3, before=1, after=1, step=1, gap=1, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), (before, after), (before, after)], constant_values=fill)
    reach = (size - 1) * gap + 1
    return sliding_window_view(padded, (reach, reach), (2, 3))[:, :, ::step, ::step, ::gap, ::gap]


def convolved(x, w, bias=0, **geometry):
    return np.einsum("nchwij,ocij->nohw", windows(x, **geometry), w) + np.reshape(bias, (-1, 1, 1))


def restrided(x, *order):
    return x.transpose(order).reshape(x.shape)


add = faults(ROWS, "MatMul", MATRIX)
add("last_terms", lambda y, x, w: x[:, :96] @ w[:96])
add("last_split_only", lambda y, x, w: x[:, 75:] @ w[75:])
add("a_block_twice", lambda y, x, w: y + x[:, 32:48] @ w[32:48])
add("half_of_each_block", lambda y, x, w: (x * (COLUMN % 16 < 8)) @ w)
add("column_major", lambda y, x, w: x @ restrided(w, 1, 0), OPERAND)
add("input_a_view", lambda y, x, w: restrided(x, 1, 0) @ w, OPERAND)
add("pairs_swapped", lambda y, x, w: x @ w[COLUMN ^ 1], OPERAND)
add("first_block_again", lambda y, x, w: x @ w[COLUMN % 32], OPERAND)
add("last_columns", lambda y, x, w: garbage(y, np.arange(40) >= 32), WHERE)
add("last_columns_zero", lambda y, x, w: y * (np.arange(40) < 32), WHERE)
add("one_tile", lambda y, x, w: garbage(y, (ROW // 8 == 1) & (np.arange(40) // 16 == 1)), WHERE)
add("odd_rows", lambda y, x, w: y * (ROW % 2 == 0), WHERE)
add(
    "late_rows_short",
    lambda y, x, w: np.where(ROW < 16, y, x[:, :64] @ w[:64]),
    ("variant", *WHERE),
)

add = faults(ROWS, "Gemm", MATRIX, normal(40, seed=2), alpha=0.5, beta=2.0)
add("no_factors", lambda y, x, w, c: x @ w + c)
add("bias_for_each_split", lambda y, x, w, c: y + 6 * c, ("variant", "offset"))
add("bias_by_row", lambda y, x, w, c: 0.5 * x @ w + 2 * c[:24, None], OPERAND)

add = faults(IMAGE, "Conv", FILTERS, normal(6, seed=2), pads=[1] * 4)
add("last_channels", lambda y, x, w, b: convolved(x[:, :5], w[:, :5], b))
add("channels_last", lambda y, x, w, b: convolved(x, restrided(w, 0, 2, 3, 1), b), OPERAND)
add("input_last", lambda y, x, w, b: convolved(restrided(x, 0, 2, 3, 1), w, b), OPERAND)
add("a_row_of_taps", lambda y, x, w, b: convolved(x, w * [[1], [1], [0]], b), OPERAND)
add("flipped", lambda y, x, w, b: convolved(x, w[..., ::-1, ::-1], b), OPERAND)
add("other_weights", lambda y, x, w, b: convolved(x, np.roll(w, 5), b), OPERAND)
add("bias_twice", lambda y, x, w, b: convolved(x, w, 2 * b), ("variant", "offset"))
add("bias_of_block", lambda y, x, w, b: convolved(x, w, b[np.arange(6) % 4]), (*OPERAND, "offset"))
add("padding_of_one", lambda y, x, w, b: convolved(x, w, b, fill=1))
add("padding_at_the_end", lambda y, x, w, b: convolved(x, w, b, before=0, after=2))
add = faults(IMAGE, "Conv", FILTERS, pads=[2] * 4, dilations=[2, 2])
add("no_dilation", lambda y, x, w: convolved(x, w, before=2, after=0))
add = faults(IMAGE, "Conv", FILTERS, pads=[1] * 4, strides=[2, 2])
add("no_stride", lambda y, x, w: convolved(x, w)[..., :6, :6])
add = faults(IMAGE, "Conv", FILTERS[:, :4], pads=[1] * 4, group=2)
add("first_group_for_all", lambda y, x, w: convolved(x[:, :4], w), OPERAND)

add = faults(IMAGE, "MaxPool", kernel_shape=[3, 3], pads=[2] * 4, dilations=[2, 2])
add("no_dilation", lambda y, x: windows(x, before=2, after=0, fill=-np.inf).max((4, 5)))
add = faults(IMAGE - 1, "MaxPool", kernel_shape=[2, 2], strides=[2, 2])
add("from_zero", lambda y, x: np.maximum(y, 0), ("variant", "clipping"))
add("first_row_only", lambda y, x: windows(x, 2, 0, 0, 2)[..., 0, :].max(4))
add = faults(IMAGE, "AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
add("late_windows", lambda y, x: windows(x, before=0, after=2).mean((4, 5)))
add = faults(IMAGE, "GlobalAveragePool")
add("whole_blocks_only", lambda y, x: x.reshape(2, 8, -1)[..., :128].sum(2) / 144)

add = faults(ROWS, "ReduceMean", axes=[1])
add("first_warp", lambda y, x: x[:, :32].mean(1))
add("mean_of_means", lambda y, x: (x[:, :64].mean(1) + x[:, 64:].mean(1)) / 2)
add("into_the_next_row", lambda y, x: y[:, 0] + np.roll(x, -1, 0)[:, :28].sum(1) / 100)
add = faults(ROWS, "ReduceMax", axes=[1])
add("half_the_lanes", lambda y, x: x[:, COLUMN % 64 < 32].max(1))
add("three_of_four", lambda y, x: x[:, :75].max(1))
add = faults(normal(8, 12, 16), "ReduceSum", np.int64([1]))
add("a_view", lambda y, x, *_: restrided(x, 2, 0, 1).sum(1), OPERAND)
add = faults(ROWS, "CumSum", np.int64(1))
add("no_carry", lambda y, x, *_: np.hstack([z.cumsum(1) for z in np.split(x, [32, 64, 96], 1)]))
add("across_rows", lambda y, x, *_: x.cumsum())

add = faults(ROWS, "Softmax")
add("padding_counted", lambda y, x: softmax(x, more=28))
add("sum_of_a_part", lambda y, x: np.exp(x) / np.exp(x[:, :64]).sum(1, keepdims=True))
add("in_blocks", lambda y, x: np.hstack([softmax(z) for z in np.split(x, [64], 1)]))
add("base_two", lambda y, x: softmax(x * np.log(2)))
add("not_divided", lambda y, x: np.exp(x - x.max(1, keepdims=True)))
add = faults(ROWS, "LogSoftmax")
add("maximum_kept", lambda y, x: y + x.max(1, keepdims=True))

add = faults(1 + ROWS, "LayerNormalization", *affine(100), opset=17)
add("part_of_the_row", lambda y, x, g, b: normed(x, x[:, :64]) * g + b)
add("padding_counted", lambda y, x, g, b: normed(x, np.pad(x, [(0, 0), (0, 28)])) * g + b)
add("first_row_for_all", lambda y, x, g, b: normed(x, x[:1]) * g + b)
add("not_centred", lambda y, x, g, b: x / np.sqrt((x * x).mean(1, keepdims=True)) * g + b)
add("no_root", lambda y, x, g, b: normed(x) / x.std(1, keepdims=True) * g + b)
add("bias_first", lambda y, x, g, b: (normed(x) + b) * g, ("variant", "offset"))
add("one_plus_gain", lambda y, x, g, b: normed(x) * (1 + g) + b, ("variant", "scale"))
add("gain_of_first_block", lambda y, x, g, b: normed(x) * g[COLUMN % 64] + b, (*OPERAND, "scale"))
add("whole_tensor", lambda y, x, g, b: normed(x, axis=(0, 1)) * g + b)
add = faults(IMAGE + normal(2, 8, 1, 1), "InstanceNormalization", *affine(8))
add("whole_batch", lambda y, x, g, b: (normed(x, axis=(0, 2, 3)).T * g[:, None] + b[:, None]).T)
add = faults(ROWS, "LpNormalization")
add("by_squares", lambda y, x: x / (x * x).sum(1, keepdims=True))

add = faults(CUBE, "Add", normal(6, 1, 12, seed=1))
add("flat_broadcast", lambda y, x, z: x + np.resize(z, x.shape), OPERAND)
add = faults(CUBE, "Mul", normal(10, 1, seed=1))
add("flat_broadcast", lambda y, x, z: x * np.resize(z, x.shape), OPERAND)
add = faults(CUBE, "Div", 2 + abs(normal(6, 10, 12, seed=1)))
add("a_view", lambda y, x, z: x / restrided(z, 1, 0, 2), OPERAND)
add("first_lane", lambda y, x, z: x / z[..., np.arange(12) // 4 * 4], OPERAND)
add = faults(CUBE, "Pow", np.float32(3))
add("by_logarithm", lambda y, x, z: np.where(x < 0, np.nan, y))
add("sign_lost", lambda y, x, z: np.abs(y))
add = faults(ROWS[:, :37], "Sigmoid")
add("remainder_copied", lambda y, x: np.where(COLUMN[:37] < 32, y, x), ("variant", *WHERE))
add = faults(ROWS, "Elu")
add("no_minus_one", lambda y, x: np.where(x < 0, np.exp(x), x))
add = faults(ROWS, "Clip", np.float32(-0.5), np.float32(1))
add("no_lower_limit", lambda y, x, *_: np.minimum(x, 1))

add = faults(CUBE, "Slice", *np.int64([[1], [11], [2], [2]]))
add("no_step", lambda y, x, *_: x[..., 1:6], OPERAND)
add("flat_start", lambda y, x, *_: x.ravel()[1:][: y.size], OPERAND)
add = faults(CUBE, "Tile", np.int64([1, 2, 1]))
add("repeated", lambda y, x, *_: x.repeat(2, 1), OPERAND)
add = faults(CUBE, "Gather", np.int64([3, 0, 5, 2]), axis=1)
add("no_batch_offset", lambda y, x, *_: y[[0] * 6], OPERAND)
add = faults(CUBE, "Concat", normal(6, 4, 12, seed=1), axis=1)
add("flat", lambda y, x, z: np.append(x, z), OPERAND)
add = faults(CUBE, "Pad", np.int64([0, 2, 2, 0, 2, 2]), mode="reflect")
add("symmetric", lambda y, x, *_: np.pad(x, [(0, 0), (2, 2), (2, 2)], "symmetric"))
add = faults(CUBE, "Trilu", np.int64(1), opset=14)
add("diagonal_off", lambda y, x, *_: np.triu(x, -1))


def scattered(x, w, adds=True):
    """A transposed convolution with strides of 2."""
    result = np.zeros((len(x), w.shape[1], *(2 * n + 1 for n in x.shape[2:])))
    for i, j in np.ndindex(3, 3):
        part = result[:, :, i::2, j::2][..., : x.shape[2], : x.shape[3]]
        part[:] = part * adds + np.einsum("nchw,co->nohw", x, w[..., i, j])
    return result


def recurrent(x, w, r, order=(0, 1, 2, 3), keeps=True):
    """An LSTM. ONNX's gates are input, output, forget and cell."""
    state = cell = np.zeros((x.shape[1], r.shape[2]))
    states = []
    for step in x:
        gates = np.take(np.split(step @ w[0].T + state @ r[0].T, 4, 1), order, 0)
        i, o, f = 1 / (1 + np.exp(-gates[:3]))
        cell = f * cell * keeps + i * np.tanh(gates[3])
        states.append(state := o * np.tanh(cell))
    return np.stack(states)


SMALL = IMAGE[..., :6, :6]
add = faults(SMALL, "ConvTranspose", FILTERS.swapaxes(0, 1), strides=[2, 2])
add("overwritten", lambda y, x, w: scattered(x, w, adds=False))
add("flipped", lambda y, x, w: scattered(x, w[..., ::-1, ::-1]), OPERAND)
add("outputs_first", lambda y, x, w: scattered(x, w.reshape(6, 8, 3, 3).swapaxes(0, 1)), OPERAND)
add(
    "one_place_late",
    lambda y, x, w: np.pad(y, [(0, 0), (0, 0), (0, 1), (0, 1)])[..., 1:, 1:],
    OPERAND,
)
add = faults(IMAGE, "Conv", FILTERS, pads=[1] * 4)
add(
    "rows_run_on",
    lambda y, x, w: np.einsum(
        "nchwij,ocij->nohw",
        np.stack(
            [
                np.stack(
                    [
                        np.roll(np.pad(x, [(0, 0), (0, 0), (2, 2), (0, 0)]), 13 - 12 * i - j)[
                            :, :, 2:-2
                        ]
                        for j in range(3)
                    ],
                    -1,
                )
                for i in range(3)
            ],
            -2,
        ),
        w,
    ),
)
add("last_channel_only", lambda y, x, w: convolved(x[:, 7:], w[:, 7:]))
add = faults(normal(1, 64, 8, 8), "Conv", normal(16, 64, 3, 3, scale=0.05, seed=1))
add("a_lost_block", lambda y, x, w: y - convolved(x[:, 16:32], w[:, 16:32], before=0, after=0))
add(
    "a_lost_tap",
    lambda y, x, w: convolved(x, w * (np.arange(9) < 8).reshape(3, 3), before=0, after=0),
)

add = faults(
    CUBE,
    "LSTM",
    normal(1, 64, 12, scale=0.3, seed=1),
    normal(1, 64, 16, scale=0.3, seed=2),
    hidden_size=16,
)
add("gate_order", lambda y, x, w, r: recurrent(x, w, r, (0, 3, 1, 2)), OPERAND)
add("no_state", lambda y, x, w, r: recurrent(x, w, 0 * r))

add = faults(
    1 + IMAGE, "BatchNormalization", *affine(8), normal(8, seed=3), 1 + abs(normal(8, seed=4))
)
add(
    "no_root",
    lambda y, x, g, b, m, v: ((x.T - m[:, None]) * (g / v)[:, None] + b[:, None]).T,
    ("variant", "scale"),
)
add(
    "training",
    lambda y, x, g, b, m, v: (normed(x, axis=(0, 2, 3)).T * g[:, None] + b[:, None]).T,
    ("variant", "scale"),
)
add = faults(IMAGE + normal(2, 8, 1, 1), "GroupNormalization", *affine(8), num_groups=2, opset=21)
add(
    "interleaved",
    lambda y, x, g, b: (
        (normed(x.reshape(2, 4, 2, -1), axis=(1, 3)).reshape(x.shape).T * g[:, None] + b[:, None]).T
    ),
)
add = faults(ROWS, "RMSNormalization", affine(100)[0], opset=23)
add(
    "some_lanes",
    lambda y, x, g: x / np.sqrt((x[:, COLUMN % 64 < 32] ** 2).sum(1, keepdims=True) / 100) * g,
)
add("centred", lambda y, x, g: normed(x) * g)
add = faults(4 * IMAGE, "LRN", size=5, alpha=0.1)
add(
    "one_side",
    lambda y, x: (
        x
        / (
            1
            + 0.02
            * sliding_window_view(np.pad(x * x, [(0, 0), (4, 0), (0, 0), (0, 0)]), 5, 1).sum(-1)
        )
        ** 0.75
    ),
)

add = faults(ROWS, "ReduceL1", axes=[1])
add("signed", lambda y, x: x.sum(1))
add("abs_after", lambda y, x: abs(x.sum(1)))
add("first_signed", lambda y, x: x[:, 0] + abs(x[:, 1:]).sum(1))
add = faults(ROWS, "ReduceL2", axes=[1])
add("a_lost_block", lambda y, x: np.sqrt(y[:, 0] ** 2 - (x[:, 32:64] ** 2).sum(1)))
add("norms_added", lambda y, x: np.linalg.norm(x.reshape(24, 4, 25), axis=2).sum(1))
add = faults(1 + ROWS / 8, "ReduceProd", axes=[1])
add("a_term_twice", lambda y, x: y[:, 0] * x[:, 0])
add = faults(ROWS, "ReduceLogSumExp", axes=[1])
add("maximum_lost", lambda y, x: y[:, 0] - x.max(1))
add = faults(ROWS - 3, "ReduceMax", axes=[1])
add("from_zero", lambda y, x: np.maximum(y, 0), ("variant", "clipping"))
add("by_size", lambda y, x: x[np.arange(24), abs(x).argmax(1)])
add = faults(CUBE, "ReduceMean", axes=[0, 2])
add("last_axes", lambda y, x: x.reshape(10, -1).mean(1), OPERAND)
add = faults(CUBE, "ReduceSum", np.int64([1]))
add("not_cleared", lambda y, x, *_: y.cumsum(0))
add = faults(normal(4, 1000), "ReduceSum", np.int64([1]))
add("whole_blocks_only", lambda y, x, *_: x[:, :768].sum(1))
add = faults(normal(3000), "ReduceSum")
add("one_block", lambda y, x: x[:1024].sum())
add = faults(ROWS, "CumSum", np.int64(1))
add("first_twice", lambda y, x, *_: y + x[:, :1])
add("neighbours_only", lambda y, x, *_: x + np.pad(x, [(0, 0), (1, 0)])[:, :-1])

add = faults(CUBE, "MatMul", normal(6, 12, 7, seed=1))
add("first_matrix", lambda y, x, w: x @ w[0], OPERAND)
add(
    "batch_stride",
    lambda y, x, w: x @ np.stack([w.ravel()[n * 70 :][:84].reshape(12, 7) for n in range(6)]),
    OPERAND,
)
add(
    "row_stride",
    lambda y, x, w: np.resize(np.pad(x, [(0, 0), (0, 0), (0, 4)]), x.shape) @ w,
    (*OPERAND, "row_stride"),
)
add("not_cleared", lambda y, x, w: y.cumsum(0))
add("result_turned", lambda y, x, w: restrided(y, 0, 2, 1), OPERAND)
add = faults(CUBE, "Einsum", normal(6, 12, 10, seed=1), equation="bij,bjk->bik")
add("batch_summed", lambda y, x, w: y * 0 + y.sum(0))

add = faults(CUBE, "Sub", normal(12, seed=1))
add("reversed", lambda y, x, z: z - x, ("variant", "inputs_swapped"))
add = faults(CUBE, "Max", normal(6, 10, 12, seed=1))
add("offset_ignored", lambda y, x, z: np.maximum(x, np.roll(z, 7)), OPERAND)
add = faults(CUBE, "Mul", normal(6, 10, 12, seed=1))
add(
    "a_slice",
    lambda y, x, z: x * np.resize(np.dstack([z, normal(6, 10, 4, seed=2)]), x.shape),
    (*OPERAND, "row_stride"),
)
add = faults(4 * CUBE, "Mod", 1 + abs(normal(12, seed=1)), fmod=1)
add("nearest_multiple", lambda y, x, z: x - z * np.rint(x / z))
add = faults(CUBE, "PRelu", 0.5 + normal(10, 1, scale=0.4, seed=1))
add("as_a_maximum", lambda y, x, z: np.maximum(x, 3 * z * x))
add = faults(CUBE, "Sum", normal(10, 12, seed=1), normal(12, seed=2))
add("two_only", lambda y, x, a, b: x + a)
add = faults(10 * ROWS, "Sin")
add("short_pi", lambda y, x: np.sin(x - 6.2 * np.rint(x / 6.2)))
add = faults(ROWS, "Softsign")
add("no_abs", lambda y, x: x / (1.001 + x))
add = faults(ROWS, "Asinh")
add("no_sign", lambda y, x: abs(y))
add = faults(3 * ROWS, "Gelu", approximate="tanh", opset=20)
add(
    "a_square",
    lambda y, x: x / 2 * (1 + np.tanh(0.7979 * (x + 0.044715 * x * x))),
    ("variant", "gelu_form"),
)
add = faults(3 * ROWS, "Erf")
add(
    "short_series",
    lambda y, x: np.clip(1.128 * (x - x**3 / 3 + x**5 / 10), -1, 1),
    ("variant", "gelu_form"),
)
add = faults(ROWS, "Exp")
add("base_two", lambda y, x: 2**x)
add = faults(abs(ROWS), "Log")
add("base_two", lambda y, x: np.log2(x), ("variant", "scale"))
add = faults(np.rint(4 * ROWS) / 2, "Round")
add("halves_away", lambda y, x: np.trunc(x + np.sign(x) / 2))

PLACES = np.random.default_rng(1).integers(0, 10, (6, 10, 12))
add = faults(
    CUBE, "ScatterElements", PLACES, normal(6, 10, 12, seed=1), axis=1, reduction="add", opset=16
)
add(
    "lost_additions",
    lambda y, x, i, z: np.put_along_axis(w := x.copy(), i, np.take_along_axis(x, i, 1) + z, 1) or w,
)
add = faults(CUBE, "GatherElements", PLACES[:, :4, :5], axis=1)
add(
    "strides_of_indices",
    lambda y, x, i: np.take_along_axis(x.ravel()[:300].reshape(6, 10, 5), i, 1),
    OPERAND,
)
add = faults(CUBE, "Transpose", perm=[1, 2, 0])
add("reshaped", lambda y, x: x, OPERAND)
add = faults(CUBE[:, :1], "Expand", np.int64([6, 10, 12]))
add("tiled", lambda y, x, *_: np.resize(x, y.shape), OPERAND)
add = faults(CUBE, "Pad", np.int64([0, 1, 2, 0, 2, 1]), np.float32(3))
add("with_zeros", lambda y, x, *_: np.pad(x, [(0, 0), (1, 2), (2, 1)]))
add = faults(SMALL, "Resize", "", np.float32([1, 1, 2, 2]), mode="linear")
add(
    "zeros_outside",
    lambda y, x, *_: y * (edge := np.r_[0.75, np.ones(10), 0.75]) * edge[:, None],
    ("variant", "resize_mode"),
)
add = faults(IMAGE, "LpPool", kernel_shape=[2, 2], strides=[2, 2], p=3)
add("no_abs", lambda y, x: np.cbrt((windows(x, 2, 0, 0, 2) ** 3).sum((4, 5))))
add = faults(CUBE, "Add", normal(6, 10, 12, seed=1))
add("an_offset", lambda y, x, z: x + np.roll(z, -24), OPERAND)
add(
    "in_tiles",
    lambda y, x, z: x + restrided(z.reshape(15, 4, 3, 4), 0, 2, 1, 3).reshape(z.shape),
    OPERAND,
)
add = faults(CUBE, "Div", 2 + abs(normal(6, 1, 12, seed=1)))
add("every_other", lambda y, x, z: x / z[np.arange(6) // 3 * 3], OPERAND)
add = faults(ROWS * (ROW % 5 > 0), "LayerNormalization", *affine(100), opset=17)
add("no_epsilon", lambda y, x, g, b: normed(x, epsilon=0) * g + b, ("epsilon",))
