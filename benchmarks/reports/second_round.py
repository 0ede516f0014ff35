"""Twelve public reports, which were first read after the first general questions were written."""

import numpy as np

from benchmarks.reports.rebuilding import WHERE, Case, affine, normal


def unmasked_terms(site, x, weights):
    """A product loads past its last term without zeroing, and some of what lies there is NaN."""
    result = site.x.copy()
    result[::8, 16:] = np.nan
    return result


def only_the_start(site, x, weights, bias):
    """A dilated depthwise convolution leaves its result as it was set up, with the bias."""
    return np.zeros_like(site.x) + bias[:, None, None]


def one_lane_group(site, x, *axes):
    """256 threads share a sum, and only the first 32 of them are added up."""
    return x[:, np.arange(x.shape[1]) % 256 < 32].sum(1)


def half_tiles(site, x, weights):
    """Rows 4 to 7 of some 8 x 8 tiles of a product hold other values."""
    is_hit = np.kron(normal(4, 3, seed=3) > 0, np.arange(8)[:, None] * np.ones(8) >= 4)
    return np.where(is_hit, normal(32, 24, scale=2, seed=4), site.x)


def counted_twice(site, x, *axes):
    """A sum adds one of its terms a second time."""
    return x.sum(1) + x[:, -1]


def norm_for_squares(site, x):
    """A sum of squares runs the kernel of the norm."""
    return np.sqrt(site.x)


def carry_lost(site, x, *axis):
    """A running sum works in blocks, and one block starts before the total reaches it."""
    result = site.x.copy()
    result[:, 192:] -= x[:, 128:192].sum(1, keepdims=True)
    return result


def misplaced_bracket(site, x, gain, bias):
    """A norm adds its epsilon to the count of terms, and not to the variance."""
    centred = x - x.mean(-1, keepdims=True)
    variance = np.square(centred).sum(-1, keepdims=True) / (x.shape[-1] + 1e-5)
    return centred / np.sqrt(variance) * gain + bias


def padding_counted(site, x, gain, bias):
    """A norm's mean and variance take in the zeros that pad 200 places to 224."""
    padded = np.pad(x.reshape(*x.shape[:2], -1), [(0, 0), (0, 0), (0, 24)])[..., None]
    mean, variance = padded.mean(2, keepdims=True), padded.var(2, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain[:, None, None] + bias[:, None, None]


def slope_by_channel(site, x, slope):
    """PRelu spreads its slopes along the channels, where ONNX says the last axis."""
    return np.where(x < 0, x * slope.reshape(-1, 1, 1), x)


def parameters_by_group(site, x, gain, bias):
    """A norm has one gain and one bias for each group of four channels, and not for each one."""
    standard = (site.x - bias[:, None, None]) / gain[:, None, None]
    gain, bias = (np.repeat(y[::4], 4)[:, None, None] for y in (gain, bias))
    return standard * gain + bias


def tanh_by_exp(site, x):
    """Tanh is (t - 1) / (t + 1) for t = exp(2x), which is NaN once t overflows float32."""
    return np.where(x > 44.4, np.nan, site.x)


LAST = np.int64([1])
CASES = {
    "unmasked_terms": Case(
        "flagos-ai/FlagGems#969",
        ("dirty_padding", "leak", *WHERE),
        normal(32, 34),
        ("MatMul", [normal(34, 32, seed=1)], {}),
        unmasked_terms,
    ),
    "only_the_start": Case(
        "Tencent/ncnn#315",
        ("not_written", "variant"),
        normal(1, 4, 12, 12),
        (
            "Conv",
            [normal(4, 1, 3, 3, seed=1), normal(4, seed=2)],
            {"group": 4, "dilations": [2, 2], "pads": [2] * 4},
        ),
        only_the_start,
    ),
    "one_lane_group": Case(
        "LeBonhommePharma/FlexAIDdS#374",
        ("variant",),
        normal(16, 1024),
        ("ReduceSum", [LAST], {}),
        one_lane_group,
    ),
    "half_tiles": Case(
        "tracel-ai/cubecl#1636",
        WHERE,
        normal(32, 5),
        ("MatMul", [normal(5, 24, seed=1)], {}),
        half_tiles,
    ),
    "counted_twice": Case(
        "diku-dk/futhark#252",
        ("variant",),
        normal(64, 8),
        ("ReduceSum", [LAST], {}),
        counted_twice,
    ),
    "norm_for_squares": Case(
        "ooples/AiDotNet.Tensors#52",
        ("variant",),
        normal(32, 64),
        ("ReduceSumSquare", [], {"axes": [1]}),
        norm_for_squares,
    ),
    "carry_lost": Case(
        "JuliaGPU/AcceleratedKernels.jl#41",
        ("variant", *WHERE),
        np.float32(normal(1, 512) > 0),
        ("CumSum", [np.int64(1)], {}),
        carry_lost,
    ),
    "misplaced_bracket": Case(
        "xlite-dev/LeetCUDA#317",
        ("epsilon",),
        normal(32, 64, scale=0.005),
        ("LayerNormalization", affine(64), {}),
        misplaced_bracket,
    ),
    "padding_counted": Case(
        "tenstorrent/tt-metal#51159",
        ("variant",),
        1 + normal(2, 8, 10, 20),
        ("InstanceNormalization", affine(8), {}),
        padding_counted,
    ),
    "slope_by_channel": Case(
        "openvinotoolkit/openvino#35958",
        ("variant", "layout"),
        normal(1, 8, 6, 8),
        ("PRelu", [np.linspace(0.1, 2.5, 8, dtype="f4")], {}),
        slope_by_channel,
    ),
    "parameters_by_group": Case(
        "Oneflow-Inc/oneflow#4848",
        ("variant", "constant", "scale"),
        normal(2, 16, 8, 8),
        ("InstanceNormalization", affine(16), {}),
        parameters_by_group,
    ),
    "tanh_by_exp": Case(
        "apache/tvm#16438",
        ("hidden_overflow",),
        normal(32, 64, scale=30),
        ("Tanh", [], {}),
        tanh_by_exp,
    ),
}
