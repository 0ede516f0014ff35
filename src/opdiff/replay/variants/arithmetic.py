"""What goes wrong inside one node: a value that overflows, or a narrow sum.

Each function is given a node, with all its settings as attributes, and what it was seen to read.
It yields the words for a fault, and the function that gives the faulty result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opdiff.core.dtypes import FLOAT16, FLOAT32, Array, DType
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay import narrow
from opdiff.replay.checks import require
from opdiff.replay.program import Node, Values

Faults = Iterator[tuple[str, Callable[[Values, Array], Array]]]
Finder = Callable[[Node, Values], Faults]

# Products that a kernel may add exactly before it rounds. A cube unit takes 16 at a time.
_BLOCKS = (16, 1, 8, 32, 64, 128)
_MOST_ROUNDINGS = 1 << 24  # of one narrow sum, and the most terms under a node's windows
_PRODUCTS = """MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3 Gemm
    Linear""".split()  # noqa: SIM905
_TURNED = (
    ("transA", "transpose_a", "adj_x", "transpose_x1", "adj_x1"),
    ("transB", "transpose_b", "adj_y", "transpose_x2", "adj_x2"),
)
_MEANS = ("ReduceMean", "ReduceMeanD", "Mean", "GlobalAveragePool")
_SUMS = ("ReduceSum", "ReduceSumD", "Sum", *_MEANS)
# The textbook formulas, from the input, its exp, and a function that sums along the node's axes.
_WITH_EXP: dict[str, Callable[[Array, Array, Callable[[Array], Array]], Array]] = {
    **dict.fromkeys(("Softmax", "SoftmaxV2"), lambda x, e, total: e / total(e)),
    **dict.fromkeys(("LogSoftmax", "LogSoftmaxV2"), lambda x, e, total: x - np.log(total(e))),
    "Mish": lambda x, e, total: x * np.tanh(np.log1p(e)),
    "ReduceLogSumExp": lambda x, e, total: np.log(total(e)),
    "Sigmoid": lambda x, e, total: e / (1 + e),
    "Softplus": lambda x, e, total: np.log1p(e),
}


def overflows(node: Node, seen: Values) -> Faults:
    for chip in narrow.OVERFLOWS:
        if traits(node.type) & Trait.NORMALISES:
            yield Message("variant.range"), partial(_overflowing_norm, node, chip)
        if node.type in (*_MEANS, "AveragePool"):
            yield Message("variant.sum_range"), partial(_overflowing_mean, node, chip)
    for dtype, chip in itertools.product((FLOAT16, FLOAT32), narrow.OVERFLOWS[::-1]):
        if node.type in _WITH_EXP:
            said = Message("variant.exp_range", dtype=dtype.name)
            yield said, partial(_overflowing_exp, node, dtype, chip)


def narrow_sums(node: Node, seen: Values, step: float) -> Faults:
    given, result = seen[node.inputs[0]], seen[node.result]
    if not result.size or given.dtype.kind != "f":
        return
    if node.type in _PRODUCTS and min(seen[x].ndim for x in node.inputs[:2]) > 1:
        length, ways = _factors(node, seen)[0].shape[-1], [_narrow_product]
    elif node.type in _SUMS:
        length, ways = given.size // result.size, [_narrow_sum]
    elif node.type == "AveragePool":
        length, ways = math.prod(node.attrs["kernel_shape"]), [_narrow_pool]
    elif node.type == "Conv":
        length = math.prod(seen[node.inputs[1]].shape[1:])
        ways = [partial(_narrow_convolution, is_by_tap=x) for x in (False, True)]
    else:
        return
    for block, way in itertools.product(_BLOCKS, ways):
        if block < length and math.ceil(length / block) * result.size <= _MOST_ROUNDINGS:
            said = Message("variant.accumulator", length=length, block=block)
            yield said, partial(way, node, block, step)


def _overflowing_mean(node: Node, chip: str, read: Values, mean: Array) -> Array:
    require(mean.size)
    count = math.prod(node.attrs.get("kernel_shape", [read[node.inputs[0]].size // mean.size]))
    return narrow.narrowed(mean * count, chip) / count


def _overflowing_norm(node: Node, chip: str, read: Values, made: Array) -> Array:
    """A norm's result, less its bias, is in proportion to one over the deviation."""
    x, kind = read[node.inputs[0]], traits(node.type)
    first = node.attrs.get("axis", node.attrs.get("begin_norm_axis", -1))
    axes = tuple(range(x.ndim))[2 if kind & Trait.BY_PLANE else first :]
    squares = np.square(x if kind & Trait.UNCENTRED else x - x.mean(axes, keepdims=True))
    exact, held = (y.mean(axes, keepdims=True) for y in (squares, narrow.narrowed(squares, chip)))
    bias = read.get(node.inputs[-1], 0) if len(node.inputs) > 2 else 0
    bias = np.reshape(bias, (-1, *[1] * len(axes))) if kind & Trait.BY_PLANE else bias
    gain = np.where(exact == held, 1, np.sqrt(exact / held))
    return np.asarray((made - bias) * gain + bias, made.dtype)


def _overflowing_exp(node: Node, dtype: DType, chip: str, read: Values, made: Array) -> Array:
    held = partial(narrow.narrowed, overflow=chip, dtype=dtype)
    x = read[node.inputs[0]].astype(np.float64)

    def formula(hold: Callable[[Array], Array]) -> Array:
        def total(terms: Array) -> Array:
            return hold(terms.sum(_axes(node, read, made), keepdims=True))

        return _WITH_EXP[node.type](x, hold(np.exp(x)), total).reshape(made.shape)

    # Up to opset 12, a Softmax sums along more axes. Another sum must not pass for an overflow.
    error = np.nan_to_num(formula(np.asarray) - made, posinf=0, neginf=0)
    require(np.linalg.norm(error) <= FLOAT16.roundoff * np.linalg.norm(made))
    return formula(held).astype(made.dtype)


def _axes(node: Node, read: Values, made: Array) -> tuple[int, ...]:
    """Those that a node sums along."""
    terms, stated = read[node.inputs[0]], node.attrs.get("axes", node.attrs.get("axis"))
    axes = read[node.reads[1]] if node.reads[1:] else stated
    if axes is None or not np.size(axes):  # the result then keeps them, with one element each
        kept = made.shape if made.ndim == terms.ndim else (1,) * terms.ndim
        axes = np.flatnonzero(np.not_equal(kept, terms.shape))
    require(terms.ndim and np.asarray(axes).dtype.kind == "i")
    return tuple(np.ravel(axes) % terms.ndim)


def _factors(node: Node, read: Values) -> list[Array]:
    """A matrix product's two, in the usual orientation."""
    turned = [any(map(node.attrs.get, names)) for names in _TURNED]
    turned[1] |= node.type == "Linear"
    return [
        read[x].swapaxes(-1, -2) if y else read[x]
        for x, y in zip(node.inputs, turned, strict=False)
    ]


def windows(node: Node, read: Values, made: Array) -> Array:
    """What an ONNX window covers at each place, as [batch, channel, place, tap]."""
    x = read[node.inputs[0]]
    kernel = np.array(node.attrs.get("kernel_shape") or read[node.inputs[1]].shape[2:])
    require(made.size * kernel.prod() <= _MOST_ROUNDINGS)
    strides, dilations = (node.attrs.get(k, [1] * len(kernel)) for k in ("strides", "dilations"))
    reach = (kernel - 1) * dilations + 1
    lacking = np.maximum((np.array(made.shape[2:]) - 1) * strides + reach - x.shape[2:], 0)
    same = {"SAME_UPPER": lacking // 2, "SAME_LOWER": lacking - lacking // 2}
    stated = node.attrs.get("pads", 0 * kernel)[: len(kernel)]
    before = same.get(node.attrs.get("auto_pad", ""), stated)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, lacking, strict=True)])
    places = (slice(0, n * step, step) for n, step in zip(made.shape[2:], strides, strict=True))
    taps = (slice(None, None, step) for step in dilations)
    covered = sliding_window_view(padded, reach, range(2, x.ndim))[(..., *places, *taps)]  # type: ignore[call-overload]
    return np.reshape(covered, (*x.shape[:2], -1, kernel.prod()))


def _with_error(made: Array, left: Array, right: Array, block: int, step: float) -> Array:
    """The error alone is added, as `made` may hold a bias."""
    error = narrow.narrow_product(left, right, block, step) - left @ right
    return np.asarray(made + error.reshape(made.shape), made.dtype)


def _narrow_product(node: Node, block: int, step: float, read: Values, made: Array) -> Array:
    left, right = _factors(node, read)
    return _with_error(made, left, right, block, step)


def _narrow_convolution(
    node: Node, block: int, step: float, read: Values, made: Array, is_by_tap: bool
) -> Array:
    """It adds channel after channel, or else all the channels of one tap after another."""
    weights, groups = read[node.inputs[1]], node.attrs.get("group", 1)
    require(made.size // len(weights) * weights[0].size * groups <= _MOST_ROUNDINGS)
    terms = windows(node, read, made).swapaxes(-1, -2)
    terms = terms.reshape(len(terms), groups, -1, *terms.shape[2:])
    filters = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    if is_by_tap:
        terms, filters = terms.swapaxes(2, 3), filters.swapaxes(2, 3)
    left, right = (
        filters.reshape(*filters.shape[:2], -1),
        terms.reshape(*terms.shape[:2], -1, terms.shape[-1]),
    )
    return _with_error(made, left, right, block, step)


def _narrow_sum(node: Node, block: int, step: float, read: Values, made: Array) -> Array:
    terms = read[node.inputs[0]]
    total = narrow.narrow_sum(terms, _axes(node, read, made), block, step)
    count = terms.size // made.size if node.type in _MEANS else 1
    return np.asarray(total / count, made.dtype).reshape(made.shape)


def _narrow_pool(node: Node, block: int, step: float, read: Values, made: Array) -> Array:
    """The ratio to the exact sum is applied, as the divisor may differ from place to place."""
    terms = windows(node, read, made)
    total, exact = narrow.narrow_sum(terms, [3], block, step), terms.sum(-1)
    return np.asarray(made * np.where(exact, total / exact, 1).reshape(made.shape), made.dtype)
