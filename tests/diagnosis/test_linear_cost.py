"""Along no dimension of a graph does the work, or what is written, grow faster than the graph."""

import sys
from collections import Counter
from functools import partialmethod

import numpy as np
import onnx
import pytest
from onnx import helper

from opdiff.diagnosis.evidence import replaying
from opdiff.replay.variants import search
from tests.diagnosis.runs import HandMade, half, normal

STEP = 48  # operators; past every limit on how many culprits or inputs get special care
X = normal(64)
MASKED = np.where(np.arange(64) < 16, -10000, X)
WRONG = ((X + 0.3 * normal(64, seed=1)).astype(np.float16), X)
ALONE = (X.astype(np.float16), None)
RANKS = np.arange(64, dtype=np.int32)


def chain(run, names, kind, pair, **options):
    for before, name in zip(["in", *names], names, strict=False):
        run.add(name, kind, [before], pair, **options)


def fan(run, names, kind, pair, source="in"):
    for name in names:
        run.add(f"{source}_{name}", kind, [source], pair)
    return [f"{source}_{name}" for name in names]


def inserted(run, names):
    run.ops |= {name: run.ops[name]._replace(originals=()) for name in names}


def culprits_along_an_undumped_trunk(run, names):
    chain(run, names, "Custom", ALONE, dumped=False)
    for name in names:
        run.add(f"head_{name}", "Custom", [name], WRONG, with_inputs=False)
    return "diverge"


def a_chain_that_carries_a_mask(run, names):
    chain(run, names, "Add", half(MASKED))
    run.add("softmax", "SoftmaxV2", names[-1:], half(X))
    return "agree"


def a_chain_of_casts(run, names):
    chain(run, names, "Cast", ALONE)
    inserted(run, names)
    return "agree"


def one_long_gap(run, names):
    chain(run, names, "Custom", ALONE, dumped=False)
    run.add("end", "Custom", names[-1:], WRONG, with_inputs=False)
    return "diverge"


def many_outputs(run, names):
    run.add("out", "NetOutput", fan(run, names, "Custom", half(X)), dumped=False)
    return "agree"


def many_culprits_behind_a_conversion(run, names):
    run.add("cast", "Cast", ["in"], ALONE)
    inserted(run, ["cast"])
    fan(run, names, "Custom", WRONG, "cast")
    return "diverge"


def culprits_after_a_sound_trunk(run, names):
    chain(run, names, "Custom", half(X))
    for name in fan(run, names, "Custom", WRONG, names[-1]):
        run.add(f"{name}_reader", "Custom", [name], half(normal(64, seed=2)))
    return "diverge"


def many_ties(run, names):
    fan(run, names, "ArgMaxV2", (RANKS + (RANKS == 3), RANKS))
    return "inconclusive"


def as_many_outputs_as_inputs(run, names):
    run.add("all", "HcomAllReduce", fan(run, names, "Custom", half(X)), *[half(X)] * len(names))
    return "agree"


def many_wrong_outputs_with_a_reader_each(run, names):
    run.add("split", "Custom", ["in"], *[WRONG] * len(names))
    for slot, name in enumerate(names):
        run.add(name, "Custom", [("split", slot)], WRONG)
    return "diverge"


def many_readers_of_an_undumped_fan_in(run, names):
    run.add("joined", "Custom", fan(run, names, "Custom", half(X)), ALONE, dumped=False)
    for name in names:
        run.add(name, "Custom", ["joined"], half(X), with_inputs=False)
    return "agree"


def many_spoiled_results_of_one_trunk(run, names):
    def off(error):
        return (X + error * normal(64, seed=1)).astype(np.float16), X

    chain(run, names, "Custom", off(0.002))
    trunk = names[-1]
    for error in (0.005, 0.012, 0.03):
        run.add(f"by_{error}", "Custom", [trunk], off(error))
        trunk = f"by_{error}"
    fan(run, names, "Custom", off(0.08), trunk)
    return "diverge"


def a_long_gap_before_many_outputs(run, names):
    chain(run, names, "Custom", ALONE, dumped=False)
    run.add("split", "Custom", names[-1:], *[WRONG] * len(names), with_inputs=False)
    return "diverge"


def a_wide_split_in_float32(run, names):
    whole, attrs = np.tile(X, len(names)), {"split_dim": 0, "num_split": len(names)}
    run.add("whole", "Data", [], (whole, whole))
    run.add("split", "SplitD", ["whole"], *[(X, X)] * len(names), attrs=attrs)
    return "agree"


def save_model(run):
    """Of operators that have ONNX's types. The last is the output."""
    ops = list(run.ops.values())[1:]
    nodes = [helper.make_node(x.type, [y.op for y in x.inputs], [x.name], x.name) for x in ops]
    ends = ([helper.make_tensor_value_info(x, 1, X.shape)] for x in ("in", ops[-1].name))
    opsets = [helper.make_opsetid("", 17)]
    model = helper.make_model(
        helper.make_graph(nodes, "net", *ends), opset_imports=opsets, ir_version=8
    )
    onnx.save(model, run.folder / "model.onnx")


def a_model_and_no_graph(run, names):
    chain(run, names, "Abs", half(abs(X)))
    save_model(run)
    return "agree"


def a_model_and_heads_along_an_undumped_trunk(run, names):
    chain(run, names, "Abs", half(abs(X)), dumped=False)
    for name in names:
        run.add(f"head_{name}", "Abs", [name], half(abs(X)), with_inputs=False)
    save_model(run)
    return "agree"


def a_wrong_sum_of_many_inputs(run, names, kind="AddN"):
    terms = fan(run, names, "Abs", half(abs(X)))
    right = len(names) * abs(X)
    run.add("sum", kind, terms, (np.float16(right * (1 + 0.3 * normal(64, seed=1))), right))
    return "diverge"


def a_model_and_a_wrong_sum_of_many_inputs(run, names):
    verdict = a_wrong_sum_of_many_inputs(run, names, "Sum")
    save_model(run)
    return verdict


def as_many_outputs_as_inputs_after_exchanged_references(run, names):
    one, other = normal(64, seed=7), normal(64, seed=8)
    run.add("one", "Custom", ["in"], (np.float16(one), other))
    run.add("other", "Custom", ["in"], (np.float16(other), one))
    run.add("both", "Custom", ["one", "other"], half(X))
    return as_many_outputs_as_inputs(run, names)


def cost(folder, build, count):
    """Lines of Python that ran, and bytes written."""
    run = HandMade(folder).add("in", "Data", [], half(X))
    verdict = build(run, [f"op{number:03}" for number in range(count)])
    has_model = (folder / "model.onnx").exists()
    lines, tracer = 0, sys.gettrace()

    def counting(frame, event, arg):
        nonlocal lines
        lines += 1
        return counting

    sys.settrace(counting)
    try:
        result = run.compare(model=has_model, graph=not has_model, out=folder / "out", jobs=1)
    finally:
        sys.settrace(tracer)
    assert result.verdict == verdict
    return lines, sum(file.stat().st_size for file in (folder / "out").iterdir())


@pytest.mark.parametrize(
    "build",
    [
        culprits_along_an_undumped_trunk,
        a_chain_that_carries_a_mask,
        a_chain_of_casts,
        one_long_gap,
        many_outputs,
        many_culprits_behind_a_conversion,
        culprits_after_a_sound_trunk,
        many_ties,
        as_many_outputs_as_inputs,
        many_wrong_outputs_with_a_reader_each,
        many_readers_of_an_undumped_fan_in,
        many_spoiled_results_of_one_trunk,
        a_long_gap_before_many_outputs,
        a_wide_split_in_float32,
        a_model_and_no_graph,
        a_model_and_heads_along_an_undumped_trunk,
        as_many_outputs_as_inputs_after_exchanged_references,
    ],
)
def test_each_further_operator_costs_the_same(monkeypatch, tmp_path, build):
    monkeypatch.setattr(replaying, "_MODEL_RUNS", 2)  # which runs of this size then use up
    cost(tmp_path / "0", build, STEP)  # imports and caches
    small, middle, large = (np.array(cost(tmp_path / str(n), build, n * STEP)) for n in (1, 2, 3))
    # One line or byte for each pair of operators would add 2 * STEP**2.
    assert ((large - middle) - (middle - small) < STEP**2).all()


@pytest.mark.parametrize(
    "build", [a_wrong_sum_of_many_inputs, a_model_and_a_wrong_sum_of_many_inputs]
)
def test_the_search_for_a_cause_counts_each_input_as_work(monkeypatch, tmp_path, build):
    monkeypatch.setattr(search, "_MOST_WORK", 1 << 25)
    tries, result = Counter(), search._Search._result
    for count in (STEP, 3 * STEP):
        counting = partialmethod(lambda self, n, x: tries.update([n]) or result(self, x), count)
        monkeypatch.setattr(search._Search, "_result", counting)
        cost(tmp_path / str(count), build, count)
    assert 0 < tries[3 * STEP] < tries[STEP] / 2
