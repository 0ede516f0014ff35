"""A dump of only some operators has long gaps, and ends inside the network."""

from functools import partial

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal

X = normal(64, 64)


def after_a_gap(folder, length, noise):
    run = HandMade(folder).add("op0", "Data", [], (X.astype(np.float16), X))
    for n in range(1, length + 1):
        run.add(f"op{n}", "MatMul", [f"op{n - 1}"], (X.astype(np.float16), None), dumped=False)
    result = normal(64, 64, seed=1)
    actual = (result + normal(64, 64, seed=2, scale=noise)).astype(np.float16)
    return run.add("last", "MatMul", [f"op{length}"], (actual, result), with_inputs=False)


@pytest.mark.parametrize(
    ("length", "noise", "culprits"),
    [
        (0, 0.012, ["last"]),
        (2, 0.012, []),
        (2, 0.025, ["last"]),
        (20, 0.025, []),
        (20, 0.05, ["last"]),
    ],
)
def test_each_product_of_a_gap_may_add_error_up_to_the_tolerance(tmp_path, length, noise, culprits):
    result = after_a_gap(tmp_path, length, noise).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert result.verdict == ("diverge" if culprits else "agree")


def along_a_trunk(folder, wrong, dumped=()):
    """Three branches leave a trunk, whose first operator is far behind the last."""
    run = HandMade(folder).add("trunk0", "Data", [], half(X))
    for n in range(1, 121):
        values = 1.3 * X if "trunk" in wrong else X
        sides = values.astype(np.float16), X
        run.add(f"trunk{n}", "Custom", [f"trunk{n - 1}"], sides, dumped=n in dumped)
        if n % 40 == 0:
            values = 1.5 * values if n in wrong else values
            sides = values.astype(np.float16), X
            run.add(f"branch{n}", "Custom", [f"trunk{n}"], sides, with_inputs=False)
    return run.compare()


def test_a_fault_in_an_undumped_trunk_is_one_culprit_however_many_branches_show_it(tmp_path):
    result = along_a_trunk(tmp_path, {"trunk"})
    assert [(each.op, each.span[0]) for each in result.culprits] == [("branch40", "trunk1")]
    later = {(op.state, op.check) for op in result.ops if op.name in ("branch80", "branch120")}
    assert later == {("inherits", "unchecked")}


def test_faults_in_gaps_that_do_not_overlap_are_two_culprits(tmp_path):
    result = along_a_trunk(tmp_path, {40, 120}, dumped={60})
    assert {each.op for each in result.culprits} == {"branch40", "branch120"}


@pytest.mark.parametrize(("reader", "verdict"), [("MatMul", "agree"), ("Softmax", "diverge")])
def test_a_faint_column_counts_only_where_no_product_mixes_it_later(tmp_path, reader, verdict):
    values, actual = X.copy(), X.copy()
    values[:, 3] *= 0.01
    actual[:, 3] = values[:, 3] + normal(64, seed=1, scale=0.002)
    run = HandMade(tmp_path).add("end", "Custom", [], (actual.astype(np.float16), values))
    run.add("reader", reader, ["end"], (X.astype(np.float16), None), dumped=False)
    run.add("Node_Output", "NetOutput", ["reader"], dumped=False)
    assert run.compare().verdict == verdict


@pytest.mark.parametrize(("spike", "culprits"), [(0.025, []), (1.0, ["last"])])
def test_one_element_may_be_further_off_the_more_products_are_replayed(tmp_path, spike, culprits):
    net, value = Builder(), "x"
    for name in (*"abcdefg", "last"):
        value = net.add("MatMul", name, value, np.eye(64, dtype=np.float32))
    values = X.astype(np.float16).astype(np.float32)
    values[5, 7] = 0
    device = NpyDevice(tmp_path, net, [value], values)
    actual = values.astype(np.float16)
    actual[5, 7] = spike
    result = device.save("last", actual).compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert next(op.basis for op in result.ops if op.name == "last") == "span"


def without_a_graph(folder, net, outputs, x, dumped):
    """The verdicts on a device's dump of only these operators: alone, and with the model."""
    run, device = HandMade(folder / "run"), NpyDevice(folder, net, outputs, x)
    for name, (kind, values) in dumped.items():
        run.add(name, kind, [], (values.astype(np.float16), None))
    (device.reference / "opdiff_manifest.json").unlink()
    compare = partial(opdiff.compare, run.folder / "npu", device.reference)
    return compare().verdict, compare(model=device.model).verdict


def test_no_depth_of_gap_excuses_an_element_that_is_past_the_tolerance(tmp_path):
    net, value, x = Builder(), "x", normal(4096, 16)
    for n in range(96):
        value = net.add("MatMul", f"m{n}", value, np.linalg.qr(normal(16, 16, seed=n + 1))[0])
    device = NpyDevice(tmp_path, net, [net.add("Abs", "size", value)], x)
    actual = np.load(next(device.reference.glob("m95.0.*"))).astype(np.float16)
    actual.flat[np.abs(actual).argmin()] = 2
    assert blamed(device.save("m95", actual).compare()) == [("m95", "spikes")]


@pytest.mark.parametrize("kind", ["MatMul", "DynamicRNN"])
def test_a_long_gap_has_the_tolerance_however_few_products_it_holds(tmp_path, kind):
    run = HandMade(tmp_path).add("op0", "Data", [], half(X))
    for n in range(1, 21):
        run.add(f"op{n}", "Add" if n > 1 else kind, [f"op{n - 1}"], half(X), dumped=False)
    actual = np.float16(X + normal(64, 64, seed=3, scale=0.02))
    assert (
        run.add("last", "Custom", ["op20"], (actual, X), with_inputs=False).compare().verdict
        == "agree"
    )


@pytest.mark.parametrize(("is_output", "verdict"), [(False, "inconclusive"), (True, "diverge")])
def test_without_a_graph_the_model_shows_that_the_dump_ends_before_a_product(
    tmp_path, is_output, verdict
):
    values, net = X.copy(), Builder()
    values[:, 3] *= 0.01
    actual = values.copy()
    actual[:, 3] += normal(64, seed=1, scale=0.002)
    last = net.add("MatMul", "reader", net.add("Neg", "end", "x"), X)
    outputs = [last, *([net.add("Identity", "embedding", "end.out")] if is_output else [])]
    dumped = {"end": ("Custom", actual)}
    assert without_a_graph(tmp_path, net, outputs, -values, dumped) == (verdict, verdict)


def test_without_a_graph_the_model_shows_that_a_mask_goes_only_into_softmax(tmp_path):
    net, mask = Builder(), np.where(X > 1, -1e30, 0).astype(np.float32)
    last = net.add("Softmax", "weights", net.add("Add", "masked", "x", mask))
    dumped = {"x": ("Data", X), "masked": ("Add", np.maximum(X + mask, -65504))}
    assert without_a_graph(tmp_path, net, [last], X, dumped) == ("diverge", "inconclusive")


def test_without_a_graph_the_model_shows_the_products_in_a_gap(tmp_path):
    net, value = Builder(), "x"
    for name in "abc":
        value = net.add("MatMul", name, value, np.eye(64, dtype=np.float32))
    last = net.add("Transpose", "turned", value)
    dumped = {"first": ("Custom", X), "turned": ("Transpose", X.T + normal(64, 64, scale=0.005))}
    net.add("Identity", "first", "x")
    assert without_a_graph(tmp_path, net, [last], X, dumped) == ("diverge", "agree")


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, ["fc2"])])
def test_shapes_after_a_gap_have_no_say_on_the_precision_of_products(tmp_path, gain, culprits):
    net, value, ours, dumped = Builder(), "x", X, {}
    for n in range(3):
        weights = normal(64, 64, seed=n + 1, scale=0.125)
        for shape in (f"shape{n}{letter}" for letter in "abcd"):
            net.add("Shape", shape, net.add("MatMul", f"before_{shape}", value, weights))
            dumped[shape] = np.array(X.shape)
        value = net.add("MatMul", f"fc{n}", value, weights)
        ours = nearest(ours, 2**-8) @ nearest(weights, 2**-8) * np.float32(gain if n == 2 else 1)
        dumped[f"fc{n}"] = ours
    device = NpyDevice(tmp_path, net, [value], X)
    for name, values in dumped.items():
        device.save(name, values)
    result = device.compare()
    assert [op for op, _ in blamed(result)] == culprits
    assert any("bfloat16" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("count", "is_noise"), [(6, False), (6, True), (1, True)])
def test_one_wrong_product_does_not_make_the_run_bfloat16(tmp_path, count, is_noise, seed):
    net, value, x = Builder(), "x", normal(1, 64, seed=seed)
    for n in range(count):
        weights = normal(64, 64 if n < count - 1 else 10, seed=n + 20, scale=0.125)
        value = net.add("MatMul", last := f"fc{n}", value, weights)
    device = NpyDevice(tmp_path, net, [value], x)
    for n in range(count):
        read, x = x, np.load(next(device.reference.glob(f"fc{n}.0.*")))
        device.save(f"fc{n}", x)
    noisy = x + normal(1, 10, seed=seed + 50, scale=0.02 * x.std())
    result = device.save(
        last, noisy if is_noise else nearest(read, 2**-8) @ nearest(weights, 2**-8)
    ).compare()
    assert not any("bfloat16" in note for note in result.notes)
    assert not is_noise or [op for op, _ in blamed(result)] == [last]
