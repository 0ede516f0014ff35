"""Twelve public reports, which were first read after today's questions were written.

They are the first search results, for queries that name no operator and no mechanism, that give
the reason why one float operator is wrong on finite inputs. No query gave more than two, and no
repository more than one. The causes that count as right were fixed before the first run.
"""

import numpy as np

from benchmarks.reports.rebuilding import WHERE, Case, affine, normal


def no_rescaling(site, q, *_):
    """An online Softmax keeps the weights of earlier keys when its running maximum grows."""
    scores = q @ KEYS.swapaxes(-1, -2) / 4
    weights = np.exp(scores - np.maximum.accumulate(scores, -1))
    return weights / weights.sum(-1, keepdims=True) @ VALUES


def celu_by_both_branches(site, x):
    """Celu computes its exponential for positive inputs too, and is NaN where that overflows."""
    return np.where(x > 88.7, np.nan, site.x)


def normalised_twice(site, x, *_):
    """A converter folds a BatchNorm into the layer before it, and keeps the BatchNorm as well."""
    gain, bias, mean, variance = (y[:, None, None] for y in BATCH_NORM)
    return (site.x - mean) / np.sqrt(variance + 1e-5) * gain + bias


def last_tile_too_long(site, x, weights):
    """A product takes 32 terms at a time, and the last 20 of them are whatever lies beyond."""
    return site.x + np.roll(x, -1, 0)[:, :20] @ normal(20, 32, scale=0.05, seed=5)


def not_cleared(site, *_):
    """A kernel adds into a result that was not set to zero, and some of what lay there is NaN."""
    stale = normal(*site.x.shape, seed=6)
    return site.x + np.where(stale > 2, np.nan, stale)


def one_pass_norm(site, x, gain, bias):
    """A norm takes its variance as the squares' mean less the mean's square."""
    mean, power = (np.float16(y.mean(-1, keepdims=True)) for y in (x, x * x))
    return (x - mean) / np.sqrt(np.float32(power - mean * mean) + 1e-5) * gain + bias


def column_major(site, x, weights):
    """A product's kernel reads one operand by columns, and is given it by rows."""
    return x.reshape(x.shape[::-1]).T @ weights


def no_abs(site, x, *_):
    """ReduceL1 adds up its terms with their signs."""
    return x.sum(1)


def adds(site, x, other):
    """A division runs the kernel of an addition."""
    return x + other


def no_bounds(site, x):
    """A transpose stores whole tiles of 64, so each row's last one spills into the next row."""
    result = site.x.copy()
    beyond = normal(len(result) - 1, 40, seed=7)
    result[1:, :40] = np.where(beyond > 2, np.nan, beyond)
    return result


def left_as_it_was(site, *_):
    """A pool's gradient is never written, and holds what an earlier tensor was filled with."""
    return np.full_like(site.x, 1234.5)


KEYS, VALUES = normal(1, 2, 24, 16, seed=1), normal(1, 2, 24, 16, seed=2)
BATCH_NORM = [*affine(16), normal(16, scale=0.3, seed=3), 1 + abs(normal(16, seed=4))]
UNWRITTEN = ("not_written", "dirty_padding", "leak")
CASES = {
    "no_rescaling": Case(
        "paiml/aprender#2706",
        ("variant",),
        normal(1, 2, 8, 16),
        ("Attention", [KEYS, VALUES], {}),
        no_rescaling,
        23,
    ),
    "celu_overflows": Case(
        "PINTO0309/onnx2tf#603",
        ("hidden_overflow",),
        normal(1, 8, 8, 32, scale=35),
        ("Celu", [], {}),
        celu_by_both_branches,
    ),
    "normalised_twice": Case(
        "onnx/tensorflow-onnx#1494",
        ("variant", "scale", "constant"),
        normal(2, 16, 8, 8),
        ("BatchNormalization", BATCH_NORM, {}),
        normalised_twice,
    ),
    "last_tile_too_long": Case(
        "ggml-org/llama.cpp#27450",
        ("variant", "dirty_padding", "leak"),
        normal(32, 588),
        ("MatMul", [normal(588, 32, scale=0.05, seed=1)], {}),
        last_tile_too_long,
    ),
    "gradient_not_cleared": Case(
        "ROCm/MIOpen#362",
        UNWRITTEN,
        normal(2, 16, 7, 7),
        ("ConvTranspose", [normal(16, 8, 3, 3, scale=0.2, seed=1)], {"strides": [2, 2]}),
        not_cleared,
    ),
    "product_not_cleared": Case(
        "ARM-software/ComputeLibrary#395",
        UNWRITTEN,
        normal(1, 32, 12, 12),
        ("Conv", [normal(16, 32, 1, 1, scale=0.2, seed=1)], {}),
        not_cleared,
    ),
    "one_pass_norm": Case(
        "ohdearquant/lattice#80",
        ("variant", "cancellation", "accumulator"),
        8 + normal(16, 896, scale=0.3),
        ("LayerNormalization", affine(896), {}),
        one_pass_norm,
        17,
    ),
    "column_major": Case(
        "ooples/AiDotNet.Tensors#447",
        ("variant", "layout"),
        normal(48, 64),
        ("MatMul", [normal(64, 56, scale=0.125, seed=1)], {}),
        column_major,
    ),
    "no_abs": Case(
        "microsoft/onnxruntime#10542",
        ("variant",),
        normal(32, 64),
        ("ReduceL1", [], {"axes": [1]}),
        no_abs,
    ),
    "adds": Case(
        "SkuldNorniern/cetana#12",
        ("variant",),
        normal(32, 64),
        ("Div", [1 + abs(normal(32, 64, seed=1))], {}),
        adds,
    ),
    "no_bounds": Case(
        "NVlabs/COAT#19",
        ("dirty_padding", "overwritten", *WHERE),
        normal(152, 64),
        ("Transpose", [], {}),
        no_bounds,
    ),
    "left_as_it_was": Case(
        "tracel-ai/burn#5296",
        ("not_written",),
        normal(2, 4, 6, 1),
        ("ConvTranspose", [np.full((4, 1, 3, 1), 1 / 3, "f4")], {"group": 4}),
        left_as_it_was,
    ),
}
