"""Ten public reports, which were read before the general questions were written."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.reports.rebuilding import WHERE, Case, normal


def index_wraps(site, x, weights):
    """Past a limit of its index, a batched product reads its input from the start again."""
    return x[np.arange(len(x)) % 8] @ weights


def strides_ignored(site, x, weights):
    """A filter that is a slice of a larger array is read as if it were dense."""
    stored = np.stack([normal(*weights.shape, scale=0.1, seed=5), weights], 2)
    misread = stored.ravel()[weights[0, 0].size :][: weights.size].reshape(weights.shape)
    windows = sliding_window_view(x, weights.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, misread)


def softplus_collapses(site, x):
    """exp(x) overflows in float16, and the logarithm of that comes out as 0."""
    return np.where(np.exp(x) > 65504, 0, site.x)


def no_maximum(site, x):
    """Softmax takes exp of its input without first subtracting the largest value."""
    powers = np.float32(np.float16(np.exp(x)))
    return powers / powers.sum(-1, keepdims=True)


def first_sample_only(site, x, weights):
    """A fully connected layer is right for the first sample of a batch alone."""
    return np.concatenate([site.x[:1], normal(*site.x[1:].shape, seed=6)])


def view_not_written(site, x):
    """An activation of a transposed view leaves its result as zeros."""
    return np.zeros_like(site.x)


def reset_first(site, x, w, r, bias):
    """A GRU applies its reset gate before the product, where the model says after."""
    (wz, wr, wh), (rz, rr, rh) = np.split(w[0], 3), np.split(r[0], 3)
    bz, br, bh = np.split(bias[0].reshape(2, -1).sum(0), 3)
    state, states = np.zeros((x.shape[1], len(rz)), "f4"), []
    for step in x:
        update = 1 / (1 + np.exp(-(step @ wz.T + state @ rz.T + bz)))
        reset = 1 / (1 + np.exp(-(step @ wr.T + state @ rr.T + br)))
        state = (1 - update) * np.tanh(step @ wh.T + (reset * state) @ rh.T + bh) + update * state
        states.append(state)
    return np.stack(states)[:, None]


def one_pass_variance(site, x, gain, bias):
    """A norm takes the mean's square from the squares' mean, both in the narrow type."""
    mean, power = (np.float16(y.mean(-1, keepdims=True)) for y in (x, x * x))
    variance = np.float32(power - mean * mean)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + bias


def padded_with_zeros(site, x):
    """MaxPool pads with 0, which beats every negative value."""
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return sliding_window_view(padded, (3, 3), (2, 3)).max((-2, -1))


def heads_tiled(site, queries, keys):
    """Query head h of grouped attention reads key head h % 2, where it should read h // 3."""
    tiled = keys[:, 0][np.arange(6) % 2].reshape(2, 3, *keys.shape[2:])
    return queries @ tiled


GRU = [normal(1, *shape, scale=0.4, seed=n) for n, shape in enumerate([(48, 8), (48, 16), (96,)])]
CASES = {
    "index_wraps": Case(
        "pytorch/pytorch#197636",
        ("variant", *WHERE),
        normal(10, 32, 16),
        ("MatMul", [normal(10, 16, 32, seed=1)], {}),
        index_wraps,
    ),
    "strides_ignored": Case(
        "pytorch/pytorch#192212",
        ("variant", "layout", "constant"),
        normal(2, 16, 12, 12),
        ("Conv", [normal(8, 16, 3, 3, scale=0.1, seed=1)], {}),
        strides_ignored,
    ),
    "softplus_collapses": Case(
        "sbryngelson/ANEForge#113",
        ("hidden_overflow",),
        normal(32, 64, scale=6),
        ("Softplus", [], {}),
        softplus_collapses,
    ),
    "no_maximum": Case(
        "uTensor/uTensor#175",
        ("hidden_overflow",),
        normal(32, 10, scale=8),
        ("Softmax", [], {}),
        no_maximum,
    ),
    "first_sample_only": Case(
        "ChengpengChen/RepGhost#4",
        WHERE,
        normal(5, 64),
        ("MatMul", [normal(64, 100, scale=0.125, seed=1)], {}),
        first_sample_only,
    ),
    "view_not_written": Case(
        "pytorch/pytorch#131736",
        ("not_written",),
        normal(24, 32),
        ("Softplus", [], {}),
        view_not_written,
    ),
    "reset_first": Case(
        "microsoft/onnxscript#2852",
        ("variant",),
        normal(10, 2, 8),
        ("GRU", GRU, {"hidden_size": 16, "linear_before_reset": 1}),
        reset_first,
    ),
    "one_pass_variance": Case(
        "tenstorrent/tt-metal#45968",
        ("variant", "cancellation", "accumulator"),
        5 + normal(32, 64, scale=0.2),
        ("LayerNormalization", [1 + normal(64, scale=0.1), normal(64, scale=0.1, seed=1)], {}),
        one_pass_variance,
    ),
    "padded_with_zeros": Case(
        "onnx/onnx-mlir#20",
        ("variant",),
        normal(1, 16, 16, 16) - 1,
        ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1] * 4}),
        padded_with_zeros,
    ),
    "heads_tiled": Case(
        "onnx/onnx#7274",
        ("variant",),
        normal(2, 3, 16, 8),
        ("MatMul", [normal(2, 1, 8, 16, seed=1)], {}),
        heads_tiled,
    ),
}
