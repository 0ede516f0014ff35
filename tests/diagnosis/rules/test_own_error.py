"""The rule `own_error`: where it must answer, and where it must not."""

import numpy as np
import onnx
import pytest

from opdiff.core.optypes import Trait, traits
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, compared, emulator_of, half, normal
from tests.diagnosis.small_runs import ROWS, SQUARE, Device, replayed, setting, softmax


@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_reduction_to_one_number_is_replayed_past_axes_that_do_not_fit(tmp_path, gain):
    x = normal(1, 1, 64, mean=1)
    run = HandMade(tmp_path).add("x", "Data", [], (x, x))
    run.add("sum", "ReduceSum", ["x"], (np.float32(gain * x.sum()), x.sum()))
    assert [x.op for x in run.compare().culprits] == ["sum"] * (gain != 1)


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.1, ["soft"])])
def test_a_softmax_may_have_read_finer_scores_than_were_saved(tmp_path, gain, culprits):
    """At 12,000, float16's step is 8, so one rounding can change which score is the best."""
    x = normal(400, 48, mean=12000, scale=30)
    soft = np.exp(x - x.max(1, keepdims=True))
    soft /= soft.sum(1, keepdims=True)
    scores = x + normal(400, 48, seed=1, scale=8)  # the reference's
    theirs = np.exp(scores - scores.max(1, keepdims=True))
    theirs /= theirs.sum(1, keepdims=True)
    run = HandMade(tmp_path).add("x", "Custom", [], (half(x)[0], scores))
    run.add("soft", "SoftmaxV2", ["x"], (half(gain * soft)[0], theirs), attrs={"axes": [1]})
    assert [op.name for op in run.compare().ops if op.check == "wrong"] == culprits


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("least", "verdict"), [(2**-14, "agree"), (2**-9, "diverge")])
def test_a_device_may_flush_subnormal_values_and_no_others(tmp_path, least, verdict):
    x = half(normal(48, 48, scale=0.12))
    pair = np.where(x[0] ** 2 < least, 0, x[0] ** 2), x[1] ** 2
    assert replayed(tmp_path, "Square", [x], pair).verdict == verdict


def test_a_long_sum_may_be_taken_in_another_order(tmp_path):
    x = normal(16, 100_000, mean=1)
    pair = x[:, ::-1].cumsum(1)[:, -1].copy(), x.sum(1)
    assert replayed(tmp_path, "ReduceSumD", [(x, x)], pair, {"axes": [1]}).verdict == "agree"


def test_a_sigmoid_may_lose_its_tail_to_a_sum_near_one(tmp_path):
    x = normal(64, 64, scale=6) - np.arange(64, dtype="f4") / 4
    ours = (1 + np.tanh(half(x)[0] / 2)) / 2
    assert replayed(tmp_path, "Sigmoid", [half(x)], (ours, sigmoid(x))).verdict == "agree"


@pytest.mark.parametrize("value", [0.1, 1.0004, 0.333, 77.77])
@pytest.mark.parametrize(("kind", "function"), [("Add", np.add), ("Mul", np.multiply)])
@pytest.mark.parametrize("varying", [0, 1], ids=["constant", "broadcast"])
def test_one_rounding_repeated_is_no_bias(tmp_path, varying, kind, function, value):
    inputs = half(np.full((512, 3), value)), half(1.7 + varying * normal(3))
    pair = [function(*side) for side in zip(*inputs, strict=True)]
    assert replayed(tmp_path, kind, inputs, pair).verdict == "agree"


def test_own_error_is_the_whole_tensors(tmp_path):
    x = normal(3000, 1000)
    ours = half(-x)[0]
    ours[:1688] = 0  # the root of this share of the rows is 75%
    result = replayed(tmp_path, "Neg", [half(x)], (ours, -x))
    (culprit,), tensor = result.culprits, result.tensor("op:output:0")
    assert culprit.error == pytest.approx(0.75, abs=0.01)
    assert tensor.replayed_share < 1 or tensor.own_error == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(("rows", "is_part"), [(8, False), (3000, True)])
def test_a_figure_from_a_part_says_so(tmp_path, rows, is_part):
    x = normal(rows, 1000)
    (culprit,) = replayed(tmp_path, "Neg", [half(x)], (half(-1.75 * x)[0], -x)).culprits
    assert culprit.error == pytest.approx(0.75, abs=0.01)
    assert ("of the tensor that was tested" in culprit.evidence) == is_part


@pytest.mark.parametrize("gains", [(1.5, 1.02), (1.02, 1.5), (1.25, 0.8)])
def test_a_fault_after_a_fault_is_found_too(tmp_path, gains):
    ours, theirs = half(normal(64, 64))
    run, last = HandMade(tmp_path).add("x", "Data", [], (ours, theirs)), "x"
    chain = ("Abs", np.abs, gains[0]), ("Neg", np.negative, 1), ("Square", np.square, gains[1])
    for kind, function, gain in chain:
        ours, theirs = half(gain * function(ours.astype("f4")))[0], function(theirs)
        run, last = run.add(kind, kind, [last], (ours, theirs)), kind
    assert sorted(blamed(run.compare())) == [("Abs", "scale"), ("Square", "scale")]


@pytest.mark.parametrize("name", ["Resize", "ResizeBilinearV2", "ResizeBilinearV2D"])
def test_a_type_is_known_by_its_whole_name(name):
    assert traits("Linear") & Trait.MATRIX and not traits(name) & Trait.MATRIX


def npy_chain(folder, x, names, steps, spoil=np.copy):
    """NumPy runs each step in float16. `spoil` changes the second one's result."""
    net, value = Builder(), "x"
    for name, (kind, _, *constants) in zip(names, steps, strict=True):
        value = net.add(kind, name, value, *map(np.float32, constants))
    device, values = NpyDevice(folder, net, [value], x), half(x)[0]
    for name, (_, function, *constants) in zip(names, steps, strict=True):
        with np.errstate(over="ignore"):
            values = function(values, *map(np.float16, constants))
        values = spoil(values).astype("f2") if name == names[1] else values
        device.save(name, values.astype("f4") if name == names[-1] else values)
    return device.compare()


NAMES = pytest.mark.parametrize("names", [("p", "q", "r"), ("/net/z", "/net/y", "/net/Out")])


SQUARED = [("Abs", np.abs), ("Pow", np.power, 2), ("Sqrt", np.sqrt)]


@NAMES
def test_npy_files_follow_the_models_dataflow_whatever_their_names(tmp_path, names):
    steps = [("Sub", np.subtract, 12), ("Add", np.add, 12), ("Abs", np.abs)]
    result = npy_chain(tmp_path, normal(2, 48, 48), names, steps)
    assert result.verdict == "agree"


@NAMES
def test_npy_files_are_replayed_from_the_captured_model(tmp_path, names):
    noise = 1 + normal(2, 48, 48, seed=1, scale=0.005)
    noisy = npy_chain(tmp_path / "a", normal(2, 48, 48), names, SQUARED, lambda x: x * noise)
    assert [(x.op, x.replayed) for x in noisy.culprits] == [(names[1], True)]
    large = npy_chain(tmp_path / "b", normal(2, 48, 48, scale=100), names, SQUARED)
    assert blamed(large) == [(names[1], "overflow")]


@pytest.mark.parametrize(("spike", "culprits"), [(0.025, []), (1.0, ["last"])])
def test_one_element_may_be_further_off_the_more_products_are_replayed(tmp_path, spike, culprits):
    net, value = Builder(), "x"
    for name in (*"abcdefg", "last"):
        value = net.add("MatMul", name, value, np.eye(64, dtype=np.float32))
    values = SQUARE.astype(np.float16).astype(np.float32)
    values[5, 7] = 0
    device = NpyDevice(tmp_path, net, [value], values)
    actual = values.astype(np.float16)
    actual[5, 7] = spike
    result = device.save("last", actual).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert next(op.basis for op in result.ops if op.name == "last") == "span"


def test_no_depth_of_gap_excuses_an_element_that_is_past_the_tolerance(tmp_path):
    net, value, x = Builder(), "x", normal(4096, 16)
    for n in range(96):
        value = net.add("MatMul", f"m{n}", value, np.linalg.qr(normal(16, 16, seed=n + 1))[0])
    device = NpyDevice(tmp_path, net, [net.add("Abs", "size", value)], x)
    actual = np.load(next(device.reference.glob("m95.0.*"))).astype(np.float16)
    actual.flat[np.abs(actual).argmin()] = 2
    assert blamed(device.save("m95", actual).compare()) == [("m95", "spikes")]


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.02, ["loop"])])
def test_rounding_inside_a_loop_is_no_fault_of_the_loop(tmp_path, gain, culprits):
    body = onnx.parser.parse_graph("""
        body (int64 n, bool go, float[64, 32] h) => (bool again, float[64, 32] next) {
            again = Identity(go)
            slope = Tanh(h)
            pace = Constant<value_float = 0.015625>()
            change = Mul(slope, pace)
            next = Add(h, change)
        }""")
    net, ours = Builder(), np.float16(ROWS)
    loop = net.add("Loop", "loop", np.int64(200), np.bool_(True), "x", body=body)
    for _ in range(200):
        ours += np.tanh(ours) / np.float16(64)
    result = NpyDevice(tmp_path, net, [loop], ROWS).save("loop", ours * np.float16(gain)).compare()
    assert [op for op, _ in blamed(result)] == culprits


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, ["if"])])
def test_large_values_in_a_branch_hide_no_fault_in_its_small_ones(tmp_path, gain, culprits):
    net, fill = Builder(), np.float32(np.arange(32) >= 24) * 1000
    net.value("fill", fill)
    body = "{0} () => (float[64, 32] {0}_sum) {{ {0}_sum = Add(x, fill) }}"
    branches = {x: onnx.parser.parse_graph(body.format(x)) for x in ("then_branch", "else_branch")}
    device = NpyDevice(tmp_path, net, [net.add("If", "if", np.bool_(True), **branches)], ROWS)
    result = device.save("if", np.float16(gain * ROWS + fill)).compare()
    assert [op for op, _ in blamed(result)] == culprits


def test_a_short_gap_is_replayed_although_a_wide_split_used_up_the_budget(tmp_path):
    net, x, weights = Builder(), np.float32(np.float16(normal(160, 4, 32))), ROWS[:32] / 5
    net.add("Split", "split", "x", axis=0)
    net.nodes[-1].output.extend(f"part{n}" for n in range(1, 160))
    joined = net.add("Concat", "joined", *net.nodes[-1].output, axis=0)
    last = net.add("Tanh", "last", net.add("MatMul", "product", joined, weights))
    device = NpyDevice(tmp_path, net, [last], x).save("split", *np.split(np.float16(x), 160))
    device.save("joined", np.float16(x)).save("last", np.float16(1.005 * np.tanh(x @ weights)))
    assert blamed(device.compare()) == [("last", "scale")]


def test_a_nan_among_amplified_noise_is_the_first_nan(tmp_path):
    run = Device(tmp_path, x=normal(64, 64, scale=40))
    run.compute("out", "SoftmaxV2", ["x"], softmax, setting(77, np.nan))
    assert blamed(run.compare()) == [("out", "nan")]


def test_a_row_that_max_cuts_short_is_not_replayed_as_a_whole_one(tmp_path):
    net = Builder()
    emulator = emulator_of(net, [net.add("Softmax", "soft", "x")], x=normal(2, 16, 32))
    emulator.write_run(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "model.onnx")
    assert compared(tmp_path, model=True, max_elements=20).verdict == "agree"
