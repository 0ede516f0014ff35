"""What a device computed instead. Each wrong result is computed here, in NumPy."""

import numpy as np
import pytest

import opdiff
from benchmarks.reports import first_round, rebuilding
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import (
    HandMade,
    NpyDevice,
    blamed,
    compared,
    emulator_of,
    half,
    normal,
)
from tests.support import extra

X, W = normal(4, 8, 8), normal(8, 8, seed=1)
IDS = np.int64([1, -2, 3, -1])
f32 = np.float32


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def one(kind, *rest, **attrs):
    return lambda net: net.add(kind, "op", "x", *rest, **attrs)


def attention(net):
    scores = net.add("Mul", "scale", net.add("MatMul", "scores", "x", W), f32(0.35))
    masked = net.add("Add", "mask", scores, np.triu(np.full((8, 8), -1e4, "f4"), 1))
    return net.add("MatMul", "op", net.add("Softmax", "softmax", masked), "x")


def attended(scale=0.35, offset=1, transposed=False):
    mask = np.triu(np.full((8, 8), -1e4), offset)
    return softmax(X @ W * scale + (mask.T if transposed else mask)) @ X


def spelled_gelu(net):
    erf = net.add("Erf", "erf", net.add("Div", "root", "x", f32(2**0.5)))
    return net.add(
        "Mul", "op", net.add("Mul", "half", "x", f32(0.5)), net.add("Add", "1", erf, f32(1))
    )


def layer_norm(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


NORM = one("LayerNormalization", W[0], W[1], epsilon=1e-12)
NODES = {
    "an axis": (one("Softmax"), softmax(X, 1), "variant", "axis 1, not -1"),
    "a default": (one("CumSum", np.int64(1)), X.cumsum(1) - X, "variant", "exclusive 1, not 0"),
    "an axis as input": (one("CumSum", np.int64(1)), X.cumsum(2), "variant", " 2, not 1"),
    "a number": (one("LeakyRelu"), np.where(X < 0, 0.2 * X, X), "variant", "alpha 0.2, not 0.01"),
    "a word": (
        one("Pad", np.int64([0, 0, 2, 0, 0, 2]), mode="reflect"),
        np.pad(X, [(0, 0), (0, 0), (2, 2)], "edge"),
        "variant",
        "mode edge, not reflect",
    ),
    "a sibling": (one("Max", W), np.minimum(X, W), "variant", "Min in place of Max"),
    "a rounding": (one("Round"), np.trunc(X), "variant", "trunc(x) in place of Round"),
    "an index wrap": (one("Gather", IDS), X[IDS.clip(0)], "variant", "negative values"),
    "a transposed weight": (one("MatMul", W), X @ W.T, "variant", "transposed"),
    "exchanged inputs": (NORM, layer_norm(X, 0) * W[1] + W[0], "inputs_swapped", "exchanged"),
    "a tiny epsilon": (NORM, layer_norm(X, 0.01) * W[0] + W[1], "epsilon", "0.01, not 1e-12"),
    "a mask in a fusion": (attention, attended(offset=9), "variant", "in node mask"),
    "its orientation": (attention, attended(transposed=True), "variant", "transposed"),
    "a scale in a fusion": (attention, attended(scale=0.125), "variant", "0.125, not 0.35"),
    "a spelled-out GELU": (spelled_gelu, X / (1 + np.exp(-1.702 * X)), "gelu_form", "FastGelu"),
}
# Only the last node is saved, and the others are a gap.
SINGLED_OUT = {
    "a mask in a fusion": "mask",
    "its orientation": "mask",
    "a scale in a fusion": "scale",
    "a spelled-out GELU": "erf",
}


@pytest.mark.parametrize("case", NODES)
def test_the_change_that_gives_the_devices_result_is_named(tmp_path, case):
    build, wrong, cause, words = NODES[case]
    net = Builder()
    result = NpyDevice(tmp_path, net, [build(net)], X).save("op", f32(wrong)).compare()
    assert blamed(result) == [(SINGLED_OUT.get(case, "op"), cause)]
    assert words in result.culprits[0].evidence


@pytest.mark.parametrize("seed", range(4))
def test_noise_is_no_variant(tmp_path, seed):
    net = Builder()
    noisy = attended() + normal(4, 8, 8, seed=seed + 9, scale=0.02 * 3**seed)
    result = NpyDevice(tmp_path, net, [attention(net)], X).save("op", f32(noisy)).compare()
    assert blamed(result) == [("op", "unknown")]


def compiled(folder, kind, inputs, wrong, right, **attrs):
    run = HandMade(folder)
    for number, values in enumerate(inputs):
        run.add(f"in{number}", "Data", [], half(values))
    names = [f"in{number}" for number in range(len(inputs))]
    return run.add("op", kind, names, (np.float16(wrong), f32(right)), attrs=attrs).compare()


LONG = np.abs(normal(4096, 16)).astype("f2")
COMPILED = {
    "an axis": ("SoftmaxV2", [X], softmax(X, 1), softmax(X), {"axes": [2]}, "variant"),
    "a sibling": ("Maximum", [X, W], np.minimum(X, W), np.maximum(X, W), {}, "variant"),
    "exchanged inputs": (
        "Pow",
        [abs(X), abs(W)],
        abs(W) ** abs(X),
        abs(X) ** abs(W),
        {},
        "inputs_swapped",
    ),
    "a narrow sum": (
        "ReduceSumD",
        [LONG],
        LONG.cumsum(0)[-1],
        LONG.sum(0, "f4"),
        {"axes": [0]},
        "accumulator",
    ),
}


@pytest.mark.parametrize("case", COMPILED)
def test_a_compiled_operator_is_varied_without_the_model(tmp_path, case):
    *given, attrs, cause = COMPILED[case]
    assert blamed(compiled(tmp_path, *given, **attrs)) == [("op", cause)]


def custom(folder, wrong, right):
    return compiled(folder, "Custom", [X], wrong, right).culprits[0]


IMAGE = normal(2, 3, 20, 20)


@pytest.mark.parametrize(
    ("is_wrong", "words"),
    [
        (np.pad(np.zeros((18, 18), bool), 1, constant_values=True), "Only a border of width 1"),
        (np.arange(20) >= 16, "axis 3"),
        (np.arange(20) >= 3, "Only index 3 to 19 of axis 3"),
    ],
)
def test_without_a_cause_the_place_is_still_told(tmp_path, is_wrong, words):
    assert (
        words in custom(tmp_path, IMAGE + is_wrong * normal(*IMAGE.shape, seed=1), IMAGE).evidence
    )


def test_an_offset_is_no_gain_near_one(tmp_path):
    assert custom(tmp_path, 0.9999 * IMAGE + 0.3, IMAGE).cause == "offset"


def test_a_zeroed_tail_of_like_rows_is_no_stride(tmp_path):
    right = np.ones((64, 64), "f4")
    assert custom(tmp_path, right * (np.arange(64) < 56)[:, None], right).cause == "tail"


def test_one_wrong_index_is_no_scale(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], (np.int32([282, 564]), np.int32([281, 562])))
    assert blamed(run.compare()) == [("x", "input")]


def test_the_same_overflow_twice_is_no_earlier_tensor(tmp_path):
    x = (X * 400).astype(np.float16).astype(np.float32)
    with np.errstate(over="ignore"):
        square = half(x * x)
    run = HandMade(tmp_path).add("x", "Data", [], half(x)).add("y", "Identity", ["x"], half(x))
    run.add("first", "Square", ["x"], square).add("second", "Square", ["y"], square)
    assert sorted(blamed(run.compare())) == [("first", "overflow"), ("second", "overflow")]


def test_an_earlier_tensors_values_were_never_written_over(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X)).add("y", "Neg", ["x"], half(-X))
    result = run.add("op", "Custom", ["y"], (np.float16(X), np.sin(X * 3))).compare()
    assert blamed(result) == [("op", "not_written")]
    assert "values of x," in result.culprits[0].evidence


def test_swapped_model_inputs_name_each_other(tmp_path):
    run = HandMade(tmp_path).add("a", "Data", [], (X, -X)).add("b", "Data", [], (-X, X))
    assert blamed(run.compare()) == [("a", "inputs_swapped"), ("b", "inputs_swapped")]


@pytest.mark.parametrize(
    ("place", "cause"),
    [(np.s_[:, 32:], "dirty_padding"), (np.s_[3, 20:], "tail"), (np.s_[1, 5], "nan")],
)
def test_nan_from_small_values_gets_no_wider_type(tmp_path, place, cause):
    wrong = (right := normal(4, 37, 8)).copy()
    wrong[place] = np.nan
    culprit = custom(tmp_path, wrong, right)
    assert (culprit.cause, culprit.remedy.file) == (cause, None)


def guarded_logarithm(net):
    logarithm = net.add("Log", "log", net.add("Relu", "relu", "x"))
    return net.add("Where", "op", net.add("Greater", "positive", "x", f32(0)), logarithm, "x")


PLANTED = {
    "accumulator": (one("MatMul", abs(normal(1024, 16)) / 32), abs(normal(16, 1024, seed=1))),
    "leak": (guarded_logarithm, normal(16, 16)),
    "invalid_result": (one("ArgMax", axis=1), normal(16, 16)),
    "resize_mode": (one("Resize", "", f32([1, 1, 1.7, 1.7]), mode="nearest"), normal(1, 16, 9, 9)),
}


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("kind", PLANTED)
def test_faults_that_the_demo_cannot_take_are_planted_and_named(tmp_path, kind, model):
    (build, x), net = PLANTED[kind], Builder()
    (planted,) = emulator_of(net, [build(net)], x=x).write_run(tmp_path, [Fault(kind)]).planted
    result = compared(tmp_path, model)
    assert blamed(result) == [(planted.op, kind)]
    assert kind != "leak" or "log made such values" in result.culprits[0].evidence


@pytest.mark.parametrize("name", first_round.CASES)
def test_no_rebuilt_report_misleads(tmp_path, name):
    case, unnamed = first_round.CASES[name], ("strides_ignored", "first_sample_only")
    op = rebuilding.write(case, tmp_path)
    ((blamed_op, cause),) = blamed(compared(tmp_path / "faulty", model=True))
    assert blamed_op == op and cause in (("unknown",) if name in unnamed else case.right)


def test_a_tensorflow_node_is_varied_too(tmp_path):
    tf, x = extra("tensorflow").compat.v1, normal(1, 6, 6, 4)
    for name, flags in (("cpu", {"align_corners": True}), ("npu", {"half_pixel_centers": True})):
        with tf.Graph().as_default() as graph:
            image = tf.placeholder(tf.float32, x.shape, "x")
            tf.raw_ops.ResizeBilinear(images=image, size=[11, 13], name="op", **flags)
        (model := tmp_path / f"{name}.pb").write_bytes(graph.as_graph_def().SerializeToString())
        opdiff.capture(model, tmp_path / name, inputs={"x": x})
    result = opdiff.compare(tmp_path / "npu", tmp_path / "cpu")
    assert blamed(result) == [("op", "resize_mode")]
    assert "half_pixel_centers True, not False" in result.culprits[0].evidence
