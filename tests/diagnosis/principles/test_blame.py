"""Blame no more than the evidence shows."""

from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, half, normal

X, W = normal(24, 32), normal(32, 32, seed=1, scale=0.2)


def excused(result):
    return [(each.op, each.cause) for each in result.excused]


def with_a_gap(folder, wrong):
    net = Builder()
    leaky = net.add("LeakyRelu", "leaky", net.add("MatMul", "fc", "x", W), alpha=0.2)
    device = NpyDevice(folder, net, [net.add("Sigmoid", "last", leaky)], X)
    return device.save("last", np.float32(1 / (1 + np.exp(-wrong(X @ W)))))


def test_in_a_gap_the_culprit_is_the_node_that_a_test_singles_out(tmp_path):
    device = with_a_gap(tmp_path, lambda y: np.maximum(y, 0.01 * y))
    result = device.compare()
    assert [(x.op, x.op_type, x.span) for x in result.culprits] == [("leaky", "LeakyRelu", ())]
    assert [(x.name, x.check) for x in result.ops if x.state == "culprit"] == [("leaky", "wrong")]
    saved = opdiff.extract(device.folder, device.reference, tmp_path / "out")
    assert Path(saved.folder, "subgraph.onnx").is_file()


def test_with_no_such_test_it_is_the_gap(tmp_path):
    result = with_a_gap(tmp_path, lambda y: y + normal(24, 32, seed=2)).compare()
    assert [(x.op, x.span) for x in result.culprits] == [("last", ("fc", "leaky"))]
    assert "at or before last" in result.summary


def biased(folder, **saved):
    net, bias = Builder(), normal(32, seed=2)
    added = net.add("Add", "add", net.add("MatMul", "fc", "x", W), bias)
    last = net.add("MatMul", "head", net.add("Tanh", "act", added), W)
    values = {"fc": X @ W, "add": X @ W + bias, "act": np.tanh(X @ W + bias)}
    values["head"] = values["act"] @ W
    device = NpyDevice(folder, net, [last], X)
    for name in values:
        device.save(name, values[saved.get(name, name)])
    return device


@pytest.mark.parametrize("use_model", [False, True])
@pytest.mark.parametrize("saved", [{"add": "act"}, {"fc": "add"}, {"fc": "act", "add": "act"}])
def test_a_tensor_that_holds_a_later_result_was_saved_there(tmp_path, saved, use_model):
    result = biased(tmp_path, **saved).compare(use_model=use_model)
    assert (result.verdict, excused(result)) == ("agree", [(x, "saved_elsewhere") for x in saved])


def test_so_was_one_that_its_readers_cannot_have_read(tmp_path):
    result = biased(tmp_path, add="fc").compare()
    assert (result.verdict, excused(result)) == ("agree", [("add", "saved_elsewhere")])


def test_a_reader_that_only_hides_an_error_excuses_nothing(tmp_path):
    wrong = np.where(X < 0, 3 * X, X)
    run = HandMade(tmp_path).add("x", "Data", [], half(-X))
    run.add("op", "Neg", ["x"], (half(wrong)[0], X)).add("relu", "Relu", ["op"], half(X.clip(0)))
    assert [x.op for x in run.compare().culprits] == ["op"]


def sliced(folder, rows, given=X):
    net = Builder()
    part = net.add("Slice", "op", "x", np.int64([1]), np.int64([-2]))
    device = NpyDevice(folder, net, [net.add("Abs", "last", part)], X).save("x", given)
    return device.save("op", given[rows]).save("last", abs(given[rows]))


@pytest.mark.parametrize("use_model", [False, True])
def test_an_operator_whose_inputs_agree_and_whose_shape_does_not_is_wrong(tmp_path, use_model):
    result = sliced(tmp_path, slice(1, -1)).compare(use_model=use_model)
    assert blamed(result) == [("op", "shape")]
    assert "[22,32]" in result.culprits[0].evidence and "[21,32]" in result.culprits[0].evidence


def test_an_input_of_another_shape_blames_no_operator(tmp_path):
    result = sliced(tmp_path, slice(1, -2), X[:12]).compare()
    assert (result.verdict, result.culprits) == ("inconclusive", ())


def test_code_that_may_select_by_value_is_not_blamed_for_its_shape(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    result = run.add("op", "Custom", ["x"], (half(X[:7])[0], X[:8])).compare()
    assert (result.verdict, result.culprits) == ("inconclusive", ())


def test_a_module_of_another_shape_is_wrong(tmp_path):
    from tests.pytorch.models import nn, recorded, torch

    x = torch.from_numpy(normal(2, 3, 9, 9))
    sides = [
        recorded(nn.Sequential(nn.MaxPool2d(2, ceil_mode=up)), tmp_path / str(up), lambda m: m(x))
        for up in (True, False)
    ]
    assert blamed(opdiff.compare(*sides)) == [("model.0.forward.0", "shape")]


@pytest.mark.parametrize(
    ("takes_last", "is_last", "culprits"),
    [(1, True, []), (1, False, [("op", "invalid_result")]), (0, True, [])],
)
def test_a_tie_rule_that_the_node_sets_is_part_of_its_contract(
    tmp_path, takes_last, is_last, culprits
):
    x, net = X.copy(), Builder()
    x[5, [3, 20]] = -9
    output = net.add("ArgMin", "op", "x", axis=1, keepdims=0, select_last_index=takes_last)
    picked = x.argmin(1)
    picked[5] = 20 if is_last else 3
    assert blamed(NpyDevice(tmp_path, net, [output], x).save("op", picked).compare()) == culprits


def test_a_wrong_layer_that_ran_in_place_takes_no_blame_to_the_layers_before_it(tmp_path):
    scaled = 2 * X - 1
    last = np.tanh(scaled)
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("fc", "InnerProduct", ["x"], (half(X)[0], last))
    run.add("scale", "Scale", ["fc"], (half(scaled)[0], last))
    run.add("act", "TanH", ["scale"], (half(last + 0.3)[0], last))
    assert blamed(run.compare()) == [("act", "offset")]
