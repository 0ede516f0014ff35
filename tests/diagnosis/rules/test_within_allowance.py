"""The rule `within_allowance`: where it must answer, and where it must not."""

import numpy as np
import pytest

import opdiff
from opdiff.emulation.builder import Builder
from opdiff.replay.sources.compiled.backend import TYPES
from tests.diagnosis.runs import HandMade, NpyDevice, blamed, demo_emulator, normal
from tests.diagnosis.small_runs import SAMPLES, in_half


@pytest.mark.parametrize("reference", ["reference", "quantised_reference"])
def test_a_healthy_int8_network_agrees(tmp_path, reference):

    demo_emulator(int8=True).write_run(tmp_path)
    paths = (tmp_path / "npu", tmp_path / reference, tmp_path / "graph.json")
    for model in (None, tmp_path / "model.onnx"):
        result = opdiff.compare(*paths, quant_rules=tmp_path / "quant.json", model=model)
        assert result.verdict == "agree"


@pytest.mark.parametrize("shapes", [[(4, 0)], [(4, 0), (0, 4)], [(0, 4), (4, 4)]], ids=str)
@pytest.mark.parametrize("result", [(4, 0), (4, 4)], ids=str)
def test_no_type_of_operator_fails_on_empty_tensors(tmp_path, shapes, result):
    run, zeros = HandMade(tmp_path), np.zeros(result, np.float32)
    names = [f"x{number}" for number in range(len(shapes))]
    for name, shape in zip(names, shapes, strict=True):
        run.add(name, "Data", [], (normal(*shape), normal(*shape)))
    for kind in sorted(TYPES):
        run.add(f"op_{kind}", kind, names, (zeros, zeros))
    assert blamed(run.add("y", "Data", [], (normal(8), normal(8))).compare()) == []


def test_an_agreement_says_that_its_smallest_fault_is_at_the_end_of_a_gap(tmp_path):
    net, weights = Builder(), normal(32, 32, seed=1)
    last = net.add("Relu", "last", net.add("MatMul", "product", "x", weights))
    device = NpyDevice(tmp_path, net, [last], SAMPLES).save(
        "last", in_half(SAMPLES, weights).clip(0)
    )
    assert "2 were replayed only within gaps" in device.compare().summary
    assert "gaps" not in device.save("product", in_half(SAMPLES, weights)).compare().summary
