"""Own error against its floor: what real kernels do is sound, and a fault is measured."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opdiff.core.optypes import Trait, traits
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal

A, B = normal(48, 2048, mean=0.5), normal(2048, 40, seed=1, mean=0.5)
PLAIN = {"transpose_x1": False, "transpose_x2": False}


def ten_bits(values, carry):
    return ((values.view(np.uint32) + carry) >> 13 << 13).view(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def replayed(folder, kind, inputs, pair, attrs=None):
    run, names = HandMade(folder), [f"in{slot}" for slot in range(len(inputs))]
    for name, sides in zip(names, inputs, strict=True):
        run.add(name, "Data", [], sides)
    result = run.add("op", kind, names, pair, attrs=attrs).compare()
    assert result.ops[-1].basis == "operator"
    return result


PRODUCTS = {
    "TF32": lambda: ten_bits(A, 1 << 12) @ ten_bits(B, 1 << 12),
    "truncated": lambda: ten_bits(A, 0) @ ten_bits(B, 0),
    "one term at a time": lambda: sum(np.outer(a, b) for a, b in zip(A.T, B, strict=True)),
}


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.01, [("op", "scale")])])
@pytest.mark.parametrize("kernel", PRODUCTS)
def test_a_matrix_unit_may_round_float32(tmp_path, kernel, gain, culprits):
    pair = gain * PRODUCTS[kernel](), A @ B
    assert blamed(replayed(tmp_path, "MatMul", [(A, A), (B, B)], pair, PLAIN)) == culprits


@pytest.mark.parametrize("carry", [0, 1 << 12], ids=["truncated", "rounded"])
def test_tf32_may_add_up_through_a_deep_network(tmp_path, carry):
    net, value, results = Builder(), "x", {}
    ours = x = normal(16, 48)
    for n in range(8):
        weights = normal(48, 48, seed=n + 1, scale=0.2)
        value = net.add("Tanh", f"tanh{n}", net.add("MatMul", f"fc{n}", value, weights))
        results[f"fc{n}"] = ten_bits(ours, carry) @ ten_bits(weights, carry)
        results[f"tanh{n}"] = ours = np.tanh(results[f"fc{n}"])
    device = NpyDevice(tmp_path, net, [value], x)
    for name, values in results.items():
        device.save(name, values)
    assert device.compare().verdict == "agree"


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


@pytest.mark.parametrize(("gain", "culprits"), [(1, []), (1.05, [("Tanh", "scale")])])
@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_float32_files_may_hide_a_narrower_type(tmp_path, dtype, gain, culprits):
    ours = theirs = normal(64, 64)
    run, last = HandMade(tmp_path).add("x", "Data", [], (ours, theirs)), "x"
    for kind, function in (("Sin", np.sin), ("Exp", np.exp), ("Tanh", np.tanh)):
        ours = (function(ours) * (gain if kind == "Tanh" else 1)).astype(dtype).astype("f4")
        theirs = function(theirs)
        run, last = run.add(kind, kind, [last], (ours, theirs)), kind
    result = run.compare()
    assert (result.verdict == "agree", blamed(result)) == (not culprits, culprits)
    assert any(f"computed in {np.dtype(dtype).name}" in note for note in result.notes)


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
