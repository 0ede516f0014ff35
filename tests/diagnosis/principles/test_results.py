"""`agree` needs the results, and every command judges them alike."""

import json

import numpy as np
import onnx
import pytest

import opdiff
from opdiff.core.dtypes import BY_NAME
from opdiff.core.view import View
from opdiff.diagnosis.outputs.judge import Output, judge_output
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import (
    HandMade,
    NpyDevice,
    blamed,
    compared,
    emulator_of,
    half,
    model_of,
    normal,
)


def folders(root, actual, reference):
    """Two plain folders, from their arrays by name."""
    for side, arrays in (("npu", actual), ("cpu", reference)):
        (root / side).mkdir(parents=True)
        for name, values in arrays.items():
            np.save(root / side / f"{name}.npy", values)
    return root / "npu", root / "cpu"


def verdicts(root, actual, reference, precision):
    """Of one pair: as two files, two folders, a dump with a graph, and samples in memory."""
    sides = folders(root, {"y": actual}, {"y": reference})
    run = HandMade(root / "run").add("y", "Custom", [], (actual, reference))
    run.add("end", "NetOutput", ["y"], dumped=False)
    halves = zip(np.array_split(actual, 2), np.array_split(reference, 2), strict=True)
    samples = [(View.of(ours), View.of(theirs)) for ours, theirs in halves]
    in_memory = judge_output(samples, Settings().tolerances()[precision]).spoiled
    return {
        opdiff.file_compare(*(x / "y.npy" for x in sides), precision=precision).verdict,
        opdiff.compare(*sides, precision=precision, jobs=1).verdict,
        run.compare(precision=precision, jobs=1).verdict,
        "diverge" if in_memory else "agree",
    }


def stored(values, precision):
    dtype = BY_NAME[precision]
    return dtype.decode(dtype.encode(np.float32(values)), values.size).reshape(values.shape)


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("seed", range(40))
def test_the_commands_give_one_verdict_on_one_pair(tmp_path, seed):
    rng = np.random.default_rng(seed)
    precision = ("float32", "float16", "bfloat16", "int8")[seed % 4]
    shape = rng.integers(16, 80), rng.choice([3, 6, 40])
    reference = rng.standard_normal(shape) * 10 ** rng.uniform(-rng.choice([0, 4]), 0, shape[1])
    size = Settings().tolerances()[precision].error * 10 ** rng.uniform(-1.5, 0.2)
    actual = reference * (1 + size * rng.standard_normal(shape))
    actual[:, 1] *= rng.choice([1, 1, 2])
    if rng.random() < 0.3:
        actual, reference = softmax(3 * actual), softmax(3 * reference)
    assert len(verdicts(tmp_path, np.float32(actual), np.float32(reference), precision)) == 1


@pytest.mark.parametrize(("error", "verdict"), [(0.1, "agree"), (0.2, "diverge")])
def test_an_int8_output_has_the_tighter_limit_everywhere(tmp_path, error, verdict):
    values = normal(50, 30)
    actual = values + normal(50, 30, seed=1, scale=error)
    assert verdicts(tmp_path, actual, values, "int8") == {verdict}


def test_the_judge_counts_changed_classes_over_all_samples():
    scores = np.float32([[0.5, 0.49, 0.01]])
    tolerance, pair = Settings().tolerances()["float16"], (View.of(scores), View.of(scores))
    flipped = View.of(scores[:, [1, 0, 2]]), pair[1]
    few, many = ([pair] * (30 - n) + [flipped] * n for n in (3, 4))
    assert not judge_output(few, tolerance, Output(kind="scores")).spoiled
    assert judge_output(many, tolerance, Output(kind="scores")).spoiled


# Each column at its own size.

WEAK = {"float32": 3e-6, "float16": 2e-4, "bfloat16": 5e-5}


@pytest.mark.parametrize("gain", [1, 3, 0.3, -1])
@pytest.mark.parametrize("columns", [5, 24])
@pytest.mark.parametrize("precision", WEAK)
def test_a_weak_column_shows_a_gain(tmp_path, precision, columns, gain):
    values = normal(48, columns, scale=2)
    values[:, 2] = normal(48, seed=1, scale=WEAK[precision])
    actual = stored(values * np.where(np.arange(columns) == 2, gain, 1), precision)
    assert verdicts(tmp_path, actual, values, precision) == {"agree" if gain == 1 else "diverge"}


@pytest.mark.parametrize("change", [np.flip, np.zeros_like], ids=["reversed", "zeroed"])
def test_a_weak_quantity_may_not_be_lost(tmp_path, change):
    values = normal(48, 5, scale=2)
    values[:, 2] = normal(48, seed=1, scale=2e-4)
    actual = np.float16(values)
    actual[:, 2] = change(actual[:, 2])
    assert verdicts(tmp_path, actual, values, "float16") == {"diverge"}


def test_a_weak_column_shows_in_a_large_output(tmp_path):
    values = normal(40_000, 6)
    values[:, 4] *= 2e-4
    actual = np.float16(values * [1, 1, 1, 1, 2, 1])
    assert verdicts(tmp_path, actual, values, "float16") == {"diverge"}


def healthy_outputs(rng, precision):
    """Pairs whose weak columns hold the errors that sound devices make."""
    step, classes = BY_NAME[precision].roundoff, rng.choice([2, 5, 100])
    logits = rng.standard_normal((32, classes)) * rng.choice([0.01, 1]) + rng.normal(0, 4, classes)
    noise = 2 * step * (rng.standard_normal(logits.shape) + rng.standard_normal(classes))
    noisy = stored(logits + noise * logits.std(), precision).astype(float)
    yield softmax(noisy), softmax(logits)
    by_tanh = (stored(np.tanh((noisy - 6) / 2), precision) + 1) / 2
    scores = 1 / (1 + np.exp(6 - logits))
    for others in (rng.uniform(0.9, 1, (32, 4 * classes)), rng.uniform(0, 600, (32, 4))):
        yield np.hstack([others, by_tanh]), np.hstack([others, scores])
    values = rng.standard_normal((32, classes))
    yield values + step * rng.standard_normal(values.shape), values
    yield (  # a column that is zero by construction
        np.column_stack([values, step / 4 * rng.standard_normal(32)]),
        np.column_stack([values, 1e-8 * rng.standard_normal(32)]),
    )


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_healthy_probabilities_and_logits_raise_no_alarm(precision):
    rng, tolerance = np.random.default_rng(0), Settings().tolerances()[precision]
    for _ in range(60):
        for actual, reference in healthy_outputs(rng, precision):
            pair = View.of(stored(actual, precision)), View.of(np.float32(reference))
            assert not judge_output([pair], tolerance).spoiled


# Each output was compared.

X = normal(8, 16)


def chain(folder, dumped, last="Tanh"):
    run = HandMade(folder).add("x", "Data", [], half(X))
    run.add("a", "Relu", ["x"], half(X.clip(0)), dumped="a" in dumped)
    run.add("b", "Neg", ["a"], half(-X.clip(0)), dumped="b" in dumped)
    values = np.tanh(-X.clip(0)) if last == "Tanh" else -X.clip(0).reshape(-1)
    run.add("c", last, ["b"], half(values), dumped="c" in dumped)
    for name in ("x", "a", "b", "c"):  # the reference's times give its order
        (path,) = (folder / "reference").glob(f"{name}.0.*")
        path.rename(path.with_name(f"{name}.0.{1_700_000_000_000_000 + 'xabc'.index(name)}.npy"))
    return run.add("end", "NetOutput", ["c"], dumped=False)


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize(
    ("dumped", "last", "verdict"),
    [
        ("ab", "Tanh", "inconclusive"),
        ("c", "Tanh", "agree"),
        ("ab", "Reshape", "agree"),
        ("a", "Reshape", "inconclusive"),
    ],
)
def test_a_dump_needs_the_outputs_or_their_values(tmp_path, graph, dumped, last, verdict):
    result = chain(tmp_path, dumped, last).compare(graph=graph)
    assert (result.verdict, "The dump lacks" in result.summary) == (verdict, verdict != "agree")


@pytest.mark.parametrize("choice", [{"select": [1]}, {"id_range": (1, 2, 1)}], ids=str)
def test_a_selected_part_gets_an_answer_about_that_part(tmp_path, choice):
    result = chain(tmp_path, "ab").compare(**choice)
    assert result.verdict == "agree" and result.summary.startswith("The selected part agrees.")


def test_the_start_of_each_tensor_is_a_part_and_still_needs_the_outputs(tmp_path):
    assert "selected part" in chain(tmp_path / "all", "abc").compare(max_elements=20).summary
    assert chain(tmp_path / "cut", "ab").compare(max_elements=20).verdict == "inconclusive"


@pytest.mark.parametrize("use_model", [True, False])
@pytest.mark.parametrize(
    ("saved", "lacking"),
    [(["left"], "right"), (["right"], "joined"), (["left", "right"], None)],
)
def test_a_captured_reference_knows_every_output(tmp_path, saved, lacking, use_model):
    net = Builder()
    joined = net.add("Concat", "joined", net.add("Neg", "left", "x"), "x", axis=1)
    device = NpyDevice(tmp_path, net, [joined, net.add("Abs", "right", "x")], X)
    for name in saved:
        device.save(name, {"left": -X, "right": abs(X)}[name])
    result = device.compare(use_model=use_model)
    assert result.verdict == ("inconclusive" if lacking else "agree")
    assert not lacking or f"outputs of the model: {lacking}:0." in result.summary


def test_the_model_knows_an_output_that_is_also_read(tmp_path):
    net = Builder()
    features = net.add("Neg", "features", "x")
    device = NpyDevice(tmp_path, net, [features, net.add("Abs", "size", features)], X)
    assert "features:0" in device.save("size", abs(X)).compare().summary


@pytest.mark.parametrize(
    ("names", "saved", "verdict"),
    [
        ("input stem logits", "input stem", "inconclusive"),
        ("input stem logits", "logits", "agree"),
        ("block1 block2 block10", "block1 block2", "inconclusive"),
        ("block1 block2 block10", "block10", "agree"),
        ("encoder decoder", "encoder", "inconclusive"),
    ],
)
def test_in_plain_folders_the_names_suggest_the_output(tmp_path, names, saved, verdict):
    arrays = {name: normal(8, 16, seed=n) for n, name in enumerate(names.split())}
    sides = folders(tmp_path, {name: arrays[name] for name in saved.split()}, arrays)
    assert opdiff.compare(*sides).verdict == verdict


def test_what_dump_config_chooses_can_agree(tmp_path):
    net = Builder()
    value = net.add("MatMul", "second", net.add("MatMul", "first", "x", X.T), X)
    emulator = emulator_of(net, [net.add("Flatten", "flat", net.add("Tanh", "last", value))], x=X)
    emulator.write_graph(tmp_path / "graph.json")
    opdiff.dump_config(tmp_path / "graph.json", tmp_path, layers=["first"])
    (listed,) = json.loads((tmp_path / "acl.json").read_text())["dump"]["dump_list"]
    for layers, verdict in ((["first"], "inconclusive"), (listed["layer"], "agree")):
        emulator.write_run(tmp_path / verdict, layers=layers)
        assert compared(tmp_path / verdict, model=True).verdict == verdict


# An excuse clears an operator, and not the results.


def saturating(kind, scale):
    """In float16, Tanh gives 1 from about 4.2, so that the best scores tie."""
    net = Builder()
    scores = net.add("Tanh", "squash", net.add("Mul", "spread", "x", np.float32(scale)))
    picks = net.add(kind, "pick", scores, *[np.int64([2])] * (kind == "TopK"), axis=1)
    if kind == "TopK":
        net.nodes[-1].output.append(picks := "indices")
    x = np.random.default_rng(0).permuted(
        np.tile(np.linspace(0, 1, 40, dtype="f4"), (60, 1)), axis=1
    )
    return net, [net.add("Gather", "lookup", normal(40, 8), picks)], x


@pytest.mark.parametrize("model", [True, False])
@pytest.mark.parametrize("kind", ["ArgMax", "TopK"])
def test_many_ties_spoil_the_results(tmp_path, kind, model):
    net, outputs, x = saturating(kind, 5.2)
    emulator_of(net, outputs, x=x).write_run(tmp_path)
    result = compared(tmp_path, model)
    assert blamed(result) == [("squash", "level_scores")]
    assert {"squash", "pick"} <= set(result.culprits[0].remedy.content.split())


@pytest.mark.parametrize(("scale", "keep"), [(5.2, {"squash", "pick"}), (40, set()), (1, set())])
def test_emulate_says_so_too_unless_the_reference_is_tied(tmp_path, scale, keep):
    net, outputs, x = saturating("ArgMax", scale)
    onnx.save(model_of(net, outputs, {"x": x}), tmp_path / "net.onnx")
    found = opdiff.emulate(tmp_path / "net.onnx", tmp_path / "run", inputs={"x": x}, dump="all")
    assert (bool(found.broken), set(found.keep)) == (bool(keep), keep)
    assert compared(tmp_path / "run", model=True).verdict == ("diverge" if keep else "agree")


def test_another_order_of_the_same_picks_changes_no_decision(tmp_path):
    scores = normal(30, 20)
    scores[:, 3], scores[:, 11] = 6, 6.001
    picks = (np.tile(np.int32(order), (30, 1)) for order in ([3, 11], [11, 3]))
    best = half(scores[:, [11, 3]])
    run = HandMade(tmp_path).add("x", "Data", [], half(scores))
    result = run.add("pick", "TopKD", ["x"], best, tuple(picks), attrs={"k": 2}).compare()
    assert (result.verdict, [x.cause for x in result.excused]) == ("agree", ["tie"])


@pytest.mark.parametrize(("elsewhere", "verdict"), [(0, "agree"), (0.02, "inconclusive")])
def test_a_tie_excuses_only_the_rows_that_it_touches(tmp_path, elsewhere, verdict):
    x, other = abs(normal(40, 32)) + 0.5, normal(40, 32, seed=1)
    x[7] = np.where(np.arange(32) % 2, 0.99999, 0.7)
    floors = np.floor(np.float16(x)), np.floor(x)
    other[:, 5] = 0.05 * np.sign(other[:, 5]) - floors[1][:, 5]  # so the sum is small
    ours = np.float16(other + np.eye(32)[5] * elsewhere)
    run = HandMade(tmp_path).add("x", "Data", [], half(x)).add("floor", "Floor", ["x"], floors)
    run.add("other", "Custom", [], (ours, other))
    run.add("sum", "Add", ["floor", "other"], (floors[0] + ours, floors[1] + other))
    result = run.add("end", "NetOutput", ["sum"], dumped=False).compare()
    assert (result.verdict, "floor" in [x.op for x in result.excused]) == (verdict, True)
