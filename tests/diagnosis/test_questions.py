"""The general questions find faults that are on no list, and a description is no cause."""

import itertools

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opdiff
from benchmarks.reports import rebuilding, second_round
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, model_of, normal
from tests.diagnosis.small_runs import softmax

X, Y = (half(normal(2, 6, 10, 12, seed=seed))[0].astype("f4") for seed in (0, 1))
RIGHT = np.sin(3 * X)  # which no regression on X gives
ROWS, WEIGHT = normal(96, 16), normal(16, 24, seed=2)


def culprit(folder, wrong, right, *inputs, kind="Custom", dtype="f2"):
    """Of an operator that nothing can replay."""
    run, names = HandMade(folder), [f"in{slot}" for slot in range(len(inputs))]
    for name, x in zip(names, inputs, strict=True):
        run.add(name, "Data", [], (x.astype(dtype), x))
    with np.errstate(over="ignore"):
        run.add("op", kind, names, (wrong.astype(dtype), right.astype("f4")))
    (found,) = run.compare(jobs=1).culprits
    assert found.op == "op"
    return found


def changed(values, where, new):
    values = values.copy()
    values[where] = new
    return values


def padded_flat(values, width, pitch):
    rows = np.pad(values.reshape(-1, width), [(0, 0), (0, pitch - width)])
    return rows.ravel()[: values.size].reshape(values.shape)


def pooled(x, last):
    """Means of three columns. The last window hangs over the edge, and is divided by `last`."""
    sums = sliding_window_view(np.pad(x, [(0, 0)] * 3 + [(0, 1)]), 3, 3)[..., ::2, :].sum(-1)
    return sums / [3, 3, 3, 3, 3, last]


def blocked(weight):
    return weight.reshape(4, 4, 3, 8).transpose(0, 2, 1, 3).reshape(weight.shape)


SPARSE, LARGE = np.maximum(RIGHT, 0), 40 * X
FOUND = {
    "a pitch, amid zeros": (
        padded_flat(SPARSE, 120, 128),
        SPARSE,
        [X],
        "row_stride",
        "120 were written 128",
    ),
    "blocks": (
        blocked(RIGHT.reshape(-1)[:384]),
        RIGHT.reshape(-1)[:384],
        [X],
        "layout",
        "[4,3,4,8], with strides [96,8,24,1]",
    ),
    "one sample for all": (
        RIGHT[[0, 0]],
        RIGHT,
        [X],
        "variant",
        "Index 1 of axis 0 holds the values of index 0",
    ),
    "channels, at no input": (RIGHT[:, ::-1], RIGHT, [X], "layout", "[5,4,3,2,1,0]"),
    "any order": (
        np.random.default_rng(0).permuted(RIGHT),
        RIGHT,
        [X],
        "layout",
        "the right values in another order",
    ),
    "another branch": (
        np.where(Y > 0.5, X * Y, RIGHT) + (X > 1) * (Y < 0) * (X * Y - RIGHT),
        RIGHT,
        [X, Y],
        "variant",
        "the product of input 0 and input 1, times (0, 0, 1)",
    ),
    "a step more": (
        1 / (1 + np.exp(-4 * RIGHT)),
        4 * RIGHT,
        [X],
        "variant",
        "are sigmoid of the right",
    ),
    "a step less": (RIGHT, SPARSE, [X], "variant", "are relu of the device's"),
    "one range of inputs": (
        np.where(X < -1, 0.5, RIGHT),
        RIGHT,
        [X],
        "variant",
        "just where x0 lies between",
    ),
    "other factors": (
        7.68 * X + Y,
        0.22 * X + Y,
        [X, Y],
        "variant",
        "(7.68, 1), and the reference times (0.22, 1)",
    ),
    "a divisor": (
        pooled(X, 3),
        pooled(X, 2),
        [X],
        "variant",
        "index 5 as 0.333·x[10] + 0.333·x[11], and the reference as 0.5·x[10]",
    ),
    "terms left out": (
        ROWS[:, :12] @ WEIGHT[:12],
        ROWS @ WEIGHT,
        [ROWS],
        "variant",
        "leave out index 12, 13, 14, 15",
    ),
    "a grid of few values": (
        np.round(RIGHT[0, 0, 0] / 0.31) * 0.31,
        RIGHT[0, 0, 0],
        [X],
        "quantisation_step",
        "multiples of 0.31",
    ),
}


@pytest.mark.parametrize("case", FOUND)
def test_the_values_alone_say_what_differs(tmp_path, case):
    wrong, right, inputs, cause, words = FOUND[case]
    found = culprit(tmp_path, wrong, right, *inputs)
    assert found.cause == cause and words in found.evidence


def test_a_weight_that_no_file_holds_is_solved_for(tmp_path):
    found = culprit(tmp_path, ROWS @ blocked(WEIGHT), ROWS @ WEIGHT, ROWS, kind="InnerProduct")
    assert found.cause == "constant" and "with strides [96,8,24,1]" in found.evidence


def test_a_float32_result_with_few_bits_is_on_a_grid(tmp_path):
    fraction, exponent = np.frexp(RIGHT)
    found = culprit(tmp_path, np.ldexp(np.rint(fraction * 32) / 32, exponent), RIGHT, X, dtype="f4")
    assert found.cause == "quantisation_step" and "only 5 significant bits" in found.evidence


@pytest.mark.parametrize("held", [np.inf, 87])
def test_the_exponential_in_a_reduction_overflows(tmp_path, held):
    right = np.logaddexp.reduce(LARGE, 1)
    wrong = np.where(right > 87, held, right)
    found = culprit(tmp_path, wrong, right, LARGE, kind="ReduceLogSumExp", dtype="f4")
    assert found.cause == "hidden_overflow" and "exp(x) is above float32's" in found.evidence


def test_large_inputs_alone_do_not_make_a_wrong_axis_an_overflow(tmp_path):
    wrong = np.moveaxis(softmax(np.moveaxis(LARGE, 1, -1)), -1, 1)
    found = culprit(tmp_path, wrong, softmax(LARGE), LARGE, kind="ScaledMaskedSoftmax", dtype="f4")
    assert found.cause == "variant" and "over the axes [1]" in found.evidence


NOISE = normal(*X.shape, seed=5)
DESCRIBED = {
    "the last column": (
        changed(RIGHT, np.s_[..., -1], NOISE[..., -1]),
        "unknown",
        "Only index 11 of axis 3",
    ),
    "one row": (
        changed(RIGHT, np.s_[:, :, 4], NOISE[:, :, 4]),
        "unknown",
        "Only index 4 of axis 2",
    ),
    "one channel of one sample": (
        changed(RIGHT, np.s_[0, 2], 3 + NOISE[0, 2]),
        "channel",
        "Index 2 of axis 1",
    ),
    "the last, partial block": (
        changed(RIGHT, np.s_[..., 8:], NOISE[..., 8:]),
        "tail",
        "block of axis 3 (from 8 of 12)",
    ),
    "as many columns that are no block": (
        changed(RIGHT, np.s_[..., 7:11], NOISE[..., 7:11]),
        "unknown",
        "Only index 7 to 10 of axis 3",
    ),
    "noise with a slight gain": (0.985 * RIGHT + 0.03 * NOISE, "unknown", "The error is"),
    "garbage": (np.where(NOISE > 1, 1e4 * Y, RIGHT), "unknown", "elements are far off. At ["),
}


@pytest.mark.parametrize("case", DESCRIBED)
def test_a_description_does_not_pass_for_a_cause(tmp_path, case):
    wrong, cause, words = DESCRIBED[case]
    found = culprit(tmp_path, wrong, RIGHT, X)
    assert found.cause == cause and words in found.evidence


def test_a_gain_that_leaves_most_of_the_error_is_no_scale(tmp_path):
    """The inputs' error allows for what is left, but the gain is not what went wrong."""
    run = HandMade(tmp_path).add("x", "Custom", [], (half(X + 0.01 * Y)[0], X))
    run.add("op", "Custom", ["x"], (half(0.98 * Y + 0.028 * NOISE)[0], Y))
    assert blamed(run.compare(jobs=1)) == [("op", "unknown")]


def test_zeros_from_the_first_element_on_are_no_tail(tmp_path):
    right = normal(512)
    assert culprit(tmp_path, changed(right, np.s_[1:], 0), right, X).cause == "unknown"


PICTURE = np.uint8(128 + 30 * X[:1, :3].clip(-4, 4))
IDS = np.int64(PICTURE)
INPUTS = {
    "a stale end": (changed(X, np.s_[1, 4:], 0), X, "input"),
    "NaN": (changed(X, np.s_[0, 0, 0, 0], np.nan), X, "input"),
    "ids off by one": (IDS + 1, IDS, "input"),
    "ids in another order": (IDS[:, ::-1], IDS, "input"),
    "a picture": (PICTURE[:, ::-1], PICTURE, "channel_order"),
}


@pytest.mark.parametrize("case", INPUTS)
def test_a_model_input_gets_only_a_cause_that_the_host_can_have(tmp_path, case):
    *sides, cause = INPUTS[case]
    result = HandMade(tmp_path).add("x", "Data", [], sides).compare(jobs=1)
    assert blamed(result) == [("x", cause)]


@pytest.mark.parametrize("seed", range(6))
def test_no_question_explains_noise(tmp_path, seed):
    """Small tensors of a linear operator give the fits the most freedom."""
    rng, net = np.random.default_rng(seed), Builder()
    x = normal(1, *rng.integers(2, 9, 3), seed=seed)
    device = NpyDevice(tmp_path, net, [net.add("AveragePool", "op", "x", kernel_shape=[2, 2])], x)
    right = sliding_window_view(x, (2, 2), (2, 3)).mean((-2, -1))
    noisy = right + 0.002 * 3**seed * normal(*right.shape, seed=seed + 9)
    assert blamed(device.save("op", noisy).compare()) == [("op", "unknown")]


Q, K, V = (normal(2, 12, 8, seed=seed) for seed in range(3))
AHEAD = np.arange(12) - np.arange(12)[:, None]


def attention(net):
    scores = net.add("MatMul", "scores", "x", K.swapaxes(1, 2))
    return net.add("MatMul", "op", net.add("Softmax", "soft", scores), V)


def counted(net):
    ones = net.add("Cast", "ones", net.add("Greater", "sign", "x", np.float32(0)), to=6)
    return net.add("ReduceSum", "count", ones, np.int64([0, 1]))


def attended(mask):
    return softmax(np.where(mask, Q @ K.swapaxes(1, 2), -np.inf)) @ V


TERMS = {
    "causal": (attention, attended(AHEAD <= 0), "(a causal mask) in node soft"),
    "a window": (attention, attended(AHEAD > -5), "columns i-4 to i+11"),
    "the last keys": (
        attention,
        attended(np.arange(12) < 8),
        "terms 0 to 7 of 12 the weight 1, and the others 0",
    ),
    "some lanes": (
        lambda net: net.add("ReduceL2", "op", "x", axes=[1]),
        np.linalg.norm(Q[:, ::4], axis=1, keepdims=True),
        "terms 0 to 0 of every 4 the weight 1",
    ),
    "some rows of a count": (
        lambda net: net.add("Cast", "op", counted(net), to=1),
        (Q[:, ::4] > 0).sum((0, 1), keepdims=True),
        "terms 0 to 0 of every 4 the weight 1",
    ),
    "twice": (
        lambda net: net.add("Cos", "op", "x"),
        changed(np.cos(Q), 0, np.cos(np.cos(Q[0]))),
        "Elements 0 to 95 hold",
    ),
}


@pytest.mark.parametrize("case", TERMS)
def test_a_replay_shows_which_terms_were_seen(tmp_path, case):
    (build, wrong, words), net = TERMS[case], Builder()
    result = NpyDevice(tmp_path, net, [build(net)], Q).save("op", np.float32(wrong)).compare()
    assert result.culprits[0].cause == "variant" and words in result.culprits[0].evidence


def test_a_node_reads_an_earlier_tensor(tmp_path):
    net = Builder()
    u = net.add("Exp", "u", "x")
    device = NpyDevice(tmp_path, net, [net.add("Sin", "op", net.add("Cos", "a", u))], Q)
    device.save("u", np.exp(Q)).save("a", np.cos(np.exp(Q))).save("op", np.sin(np.exp(Q)))
    assert "with u read in place of a" in device.compare().culprits[0].evidence


def test_a_result_is_added_to_an_earlier_tensor(tmp_path):
    run = HandMade(tmp_path).add("u", "Data", [], half(Y)).add("x", "Custom", ["u"], half(X))
    (found,) = run.add("op", "Custom", ["x"], (np.float16(RIGHT + Y), RIGHT)).compare().culprits
    assert "just u and the right result, times (1, 1)" in found.evidence


HELD = {
    "blocks": (blocked(WEIGHT), "with strides [96,8,24,1]"),
    "a lost end": (changed(WEIGHT, np.s_[12:], 0), "From element 288 of 384"),
    "others": (normal(16, 24, seed=3), "off the right one. Replaying"),
}


@pytest.mark.parametrize("case", HELD)
def test_dumped_weights_are_compared_with_the_models(tmp_path, case):
    """The compiled operator is of a type that only the model can replay."""
    (weight, words), net = HELD[case], Builder()
    onnx.save(
        model_of(net, [net.add("MatMul", "op", "x", WEIGHT)], {"x": ROWS}), tmp_path / "model.onnx"
    )
    run = HandMade(tmp_path).add("x", "Data", [], half(ROWS))
    run.add("w", "Const", [], (np.float16(weight), None), dumped=False)
    run.add("op", "Custom", ["x", "w"], (np.float16(ROWS @ weight), ROWS @ WEIGHT))
    (found,) = run.compare(model=True, jobs=1).culprits
    assert (found.op, found.cause) == ("op", "constant") and words in found.evidence


def test_an_approximate_kernel_is_another_curve(tmp_path):
    x, net = normal(64, 64), Builder()
    device = NpyDevice(tmp_path, net, [net.add("Sin", "op", "x")], x)
    (found,) = device.save("op", np.sin(x) + np.sin(5 * x + 1) / 20).compare().culprits
    assert found.cause == "variant" and "a function of its input's value" in found.evidence
    assert "Run the device again" not in found.remedy.advice


@pytest.mark.parametrize(
    ("drift", "words"), [(0, "gave the same wrong result"), (1, "gave another result")]
)
def test_without_a_cause_the_advice_follows_from_a_second_run(tmp_path, drift, words):
    net, seeds = Builder(), itertools.count(7, drift)
    onnx.save(model_of(net, [net.add("Sin", "op", "x")], {"x": X}), model := tmp_path / "m.onnx")

    def device(path, inputs):
        return {"op.out": normal(*X.shape, seed=next(seeds))}

    (found,) = opdiff.run(model, tmp_path / "out", inputs={"x": X}, device=device).culprits
    assert found.cause == "unknown" and words in found.remedy.advice
    assert "Run the device again" not in found.remedy.advice


def test_without_a_cause_or_a_second_run_the_advice_is_to_make_one(tmp_path):
    assert culprit(tmp_path, NOISE, RIGHT, X).remedy.advice.startswith("Run the device again")


def test_weights_that_only_a_few_large_values_support_are_no_cause(tmp_path):
    """As in a bias's gradient, where each of a few classes is large in one row alone."""
    x = normal(24, 256, scale=1e-4) + np.eye(24, 256, dtype="f4")
    wrong = x.sum(0) + 0.3 * normal(256, seed=1) * (np.arange(256) < 24)
    assert culprit(tmp_path, wrong, x.sum(0), x).cause == "range"


def test_a_gain_is_no_range_though_a_few_values_hold_all_its_error(tmp_path):
    right = normal(256) * np.where(np.arange(256) < 24, 50, 0.02)
    assert culprit(tmp_path, 1.1 * right, right, X).cause == "scale"


def test_an_old_softmax_along_one_axis_is_no_overflow(tmp_path):
    """Up to opset 12, its sum runs over all the axes from `axis` on."""
    net = Builder()
    onnx.save(model_of(net, [net.add("Softmax", "op", "x")], {"x": X}, 11), tmp_path / "m.onnx")
    wrong = {"op.out": np.moveaxis(softmax(np.moveaxis(X, 1, -1)), -1, 1)}
    result = opdiff.run(
        tmp_path / "m.onnx", tmp_path / "out", inputs={"x": X}, device=lambda *_: wrong
    )
    assert blamed(result) == [("op", "variant")]


def test_a_running_sum_that_hands_on_its_first_zero_was_written(tmp_path):
    zeros, inclusive = np.zeros_like(X), X.cumsum(3)
    assert culprit(tmp_path / "a", zeros, inclusive - X, X, kind="Cumsum").cause == "unknown"
    assert culprit(tmp_path / "b", zeros, inclusive, X, kind="Cumsum").cause == "not_written"


def test_a_curve_over_a_narrow_range_is_no_scale(tmp_path):
    right = 64 + 3 * X
    assert "are sqrt of the right" in culprit(tmp_path, np.sqrt(right), right, RIGHT).evidence


def test_weights_that_are_the_models_are_not_blamed(tmp_path):
    rebuilding.write(second_round.CASES["slope_by_channel"], tmp_path)
    assert blamed(rebuilding.compared(tmp_path / "faulty", with_model=True)) == [("op", "variant")]
