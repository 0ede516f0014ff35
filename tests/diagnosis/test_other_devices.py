"""Runs from a device that is not our emulator: NumPy functions, each result rounded to float16."""

import numpy as np
import onnx
import pytest

from opdiff.core.tensor import Tensor
from opdiff.emulation.builder import Builder
from opdiff.formats.names import dump_name
from opdiff.formats.v2 import write_dump
from tests.diagnosis.runs import TIME, HandMade, blamed, compared, emulator_of, half, normal


class Device(HandMade):
    def __init__(self, folder, **inputs):
        super().__init__(folder)
        self.sides = {}
        for name, values in inputs.items():
            self.compute(name, "Data", [], values.copy)

    def compute(self, name, kind, inputs, function, fault=None, attrs=None):
        with np.errstate(all="ignore"):
            ours, theirs = (function(*(self.sides[x][side] for x in inputs)) for side in (0, 1))
            ours = fault(ours.copy()) if fault else ours
            stored = ours.astype(np.float16) if ours.dtype.kind == "f" else ours
        self.sides[name] = (stored.astype(ours.dtype), theirs)
        return self.add(name, kind, inputs, (stored, theirs), attrs=attrs)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def setting(where, value):
    def fault(values):
        values.reshape(-1)[where] = value
        return values

    return fault


def gain(factor):
    return lambda values: values * factor


@pytest.mark.parametrize(
    ("kind", "function"),
    [("SoftmaxV2", softmax), ("Gelu", lambda x: x / (1 + np.exp(-1.702 * x)))],
)
def test_noisy_inputs_do_not_excuse_a_gain_in_an_exponential(tmp_path, kind, function):
    run = Device(tmp_path, x=normal(64, 64, scale=10))
    run.compute("noisy", "Custom", ["x"], np.copy, lambda x: x + normal(64, 64, seed=1) / 30)
    result = run.compute("out", kind, ["noisy"], function, gain(1.08)).compare()
    assert "out" in [culprit.op for culprit in result.culprits]


def test_a_nan_among_amplified_noise_is_the_first_nan(tmp_path):
    run = Device(tmp_path, x=normal(64, 64, scale=40))
    run.compute("out", "SoftmaxV2", ["x"], softmax, setting(77, np.nan))
    assert blamed(run.compare()) == [("out", "nan")]


def after_a_tie(tmp_path):
    scores = normal(60, 50)
    scores[0, 7], scores[0, 30] = 5.0, 5.0005  # equal in float16
    run = Device(tmp_path, table=normal(50, 8, seed=1), scores=scores)
    run.compute("pick", "ArgMaxD", ["scores"], lambda x: x.argmax(1))
    return run.compute("rows", "GatherV2", ["table", "pick"], lambda x, i: x[i])


@pytest.mark.parametrize(
    ("kind", "fault", "verdict"),
    [
        ("Tanh", None, "agree"),
        ("Tanh", gain(1.02), "diverge"),
        ("Custom", None, "inconclusive"),
        ("Custom", gain(255), "diverge"),
        ("Custom", setting(77, np.nan), "diverge"),
    ],
)
def test_a_tie_does_not_vouch_for_what_is_computed_after_it(tmp_path, kind, fault, verdict):
    result = after_a_tie(tmp_path).compute("out", kind, ["rows"], np.tanh, fault).compare()
    assert result.verdict == verdict
    assert [culprit.op for culprit in result.culprits] == ["out"] * (verdict == "diverge")


def test_a_tie_is_recognised_without_a_graph(tmp_path):
    assert after_a_tie(tmp_path).compare(graph=False).verdict == "agree"


@pytest.mark.parametrize("kind", ["Dropout", "PixelShuffle"])
@pytest.mark.parametrize(
    ("fault", "cause"), [(gain(1.08), "scale"), (setting(slice(-200, None), 0), "tail")]
)
def test_a_name_does_not_make_a_fault_random(tmp_path, kind, fault, cause):
    run = Device(tmp_path, x=normal(64, 64)).compute("out", kind, ["x"], np.copy, fault)
    assert blamed(run.compare()) == [("out", cause)]


def test_dropout_that_drops_other_elements_is_random(tmp_path):
    x = normal(64, 64)
    ours, theirs = (x * (normal(64, 64, seed=seed) > -1.28) / 0.9 for seed in (1, 2))
    run = Device(tmp_path, x=x).add("out", "Dropout", ["x"], (half(ours)[0], theirs))
    assert [finding.cause for finding in run.compare().excused] == ["random"]


@pytest.mark.parametrize("kind", ["Relu", "Dropout", "Custom"])
def test_a_consumer_with_nothing_to_change_is_no_in_place_layer(tmp_path, kind):
    x = np.abs(normal(30, 30))
    run = Device(tmp_path, x=x).add("bad", "Custom", ["x"], (half(x * 2)[0], x))
    result = run.add("next", kind, ["bad"], half(x)).compare()
    # Only a reader that can be replayed shows that it did not read those values.
    first = (*result.culprits, *result.excused)[0]
    assert (first.op, first.cause) == ("bad", "saved_elsewhere" if kind == "Relu" else "scale")


def test_a_relu_that_flips_near_zero_does_not_condemn_the_gradients(tmp_path):
    features = normal(64, 64)
    features[3, 5] = 1e-9
    run = Device(tmp_path, x=features, gradients=normal(64, 64, seed=1, mean=1))
    run.compute("back", "ReluGrad", ["gradients", "x"], lambda g, x: g * (x > 0))
    assert run.compute("step", "MatMul", ["x", "back"], np.matmul).compare().verdict == "agree"


def test_a_mean_of_centred_values_is_not_called_a_wrong_reference(tmp_path):
    x = normal(64, 64)
    run = Device(tmp_path, x=x - x.mean(1, keepdims=True))
    run.compute("mean", "ReduceMeanD", ["x"], lambda x: x.mean(1)[:, None], attrs={"axes": [1]})
    result = run.compute("centre", "Sub", ["x", "mean"], np.subtract).compare()
    assert (result.verdict, [x.cause for x in result.excused]) == ("agree", ["amplified"])


def test_overflow_that_an_earlier_fault_causes_is_no_second_culprit(tmp_path):
    run = Device(tmp_path, x=normal(30, 30)).compute("bad", "Custom", ["x"], np.copy, gain(255))
    assert blamed(run.compute("out", "Square", ["bad"], np.square).compare()) == [("bad", "scale")]


@pytest.mark.parametrize(
    ("changed", "culprits"), [(slice(100, 200), [("reader", "overwritten")]), (slice(None), [])]
)
def test_addresses_show_overwritten_memory_unless_they_were_only_reused(
    tmp_path, changed, culprits
):
    x = normal(30, 30)
    run = HandMade(tmp_path).add("x", "Data", [], half(x), dumped=False)
    run.add("reader", "Custom", ["x"], half(x), dumped=False)
    written, read = (
        Tensor.of(half(values)[0])._replace(address=4096)
        for values in (x, setting(changed, 7)(x.copy()))
    )
    npu = tmp_path / "npu"
    write_dump(npu / dump_name("Data", "x", 0, TIME), "x", [], [written])
    write_dump(npu / dump_name("Custom", "reader", 1, TIME + 1), "reader", [read], [written])
    assert blamed(run.compare(graph=False)) == culprits


@pytest.mark.parametrize(
    ("function", "fault", "cause"),
    [
        (np.copy, setting(slice(512, None), 0), "tail"),
        (np.copy, lambda x: np.floor(x * 8) / 8, "quantisation_step"),
        (np.copy, lambda x: np.trunc(x * 8) / 8, "quantisation_step"),
        (np.copy, np.zeros_like, "not_written"),
        (gain(1e-7), None, "underflow"),
    ],
)
def test_causes_that_the_emulator_does_not_plant(tmp_path, function, fault, cause):
    run = Device(tmp_path, x=normal(64, 64)).compute("out", "Custom", ["x"], function, fault)
    assert blamed(run.compare()) == [("out", cause)]


def test_a_logarithm_of_what_float16_lost_is_underflow(tmp_path):
    run = Device(tmp_path, x=normal(32, 64, scale=4)).compute("soft", "SoftmaxV2", ["x"], softmax)
    result = run.compute("log", "Log", ["soft"], np.log).compare()
    assert blamed(result) == [("log", "underflow")]
    assert {"soft", "log"} <= set(result.culprits[0].remedy.content.split())


def test_overflow_inside_a_layer_norm_is_found_without_its_attributes(tmp_path):
    def normalise(x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    x = normal(32, 64)
    x[3] *= 400
    run = Device(tmp_path, x=x)
    run.compute("norm", "LayerNorm", ["x"], normalise, setting(slice(3 * 64, 4 * 64), 0))
    assert blamed(run.compare()) == [("norm", "hidden_overflow")]


def test_a_gain_after_an_undumped_input_is_not_put_down_to_preprocessing(tmp_path):
    x = normal(30, 30)
    run = HandMade(tmp_path).add("x", "Data", [], half(x), dumped=False)
    run.add("hidden", "Custom", ["x"], (half(x)[0], None), dumped=False)
    run.add("out", "Custom", ["hidden"], (half(x * 1.08)[0], x))
    next((tmp_path / "reference").glob("x.*")).unlink()
    assert blamed(run.compare()) == [("out", "scale")]


def test_a_row_that_max_cuts_short_is_not_replayed_as_a_whole_one(tmp_path):
    net = Builder()
    emulator = emulator_of(net, [net.add("Softmax", "soft", "x")], x=normal(2, 16, 32))
    emulator.write_run(tmp_path)
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(model, tmp_path / "model.onnx")
    assert compared(tmp_path, model=True, max_elements=20).verdict == "agree"


def test_culprits_too_many_to_trace_do_not_outrank_their_equals(tmp_path):
    x = normal(8, 8)
    run = HandMade(tmp_path).add("n0", "Data", [], half(x))
    for n in range(1, 61):
        run.add(f"n{n}", "Custom", [f"n{n - 1}"], (half(x * (1 + n % 2))[0], x))
    assert run.compare().culprits[0].op == "n1"
