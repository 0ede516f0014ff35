"""Bugs that real runtimes have, each written out as a function."""

import numpy as np
import onnx

import opdiff
from opdiff.emulation.builder import Builder
from tests.emulation.networks import f32, normal

X = normal(8, 40)


def run(tmp_path, net, values):
    """`values` are the device's results, one for each node."""
    model = net.model("m", {"x": X.shape}, {net.nodes[-1].output[0]: None})
    onnx.save(model, tmp_path / "m.onnx")
    named = {node.output[0]: x for node, x in zip(model.graph.node, values, strict=True)}
    return opdiff.run(
        tmp_path / "m.onnx",
        inputs={"x": X},
        device=lambda path, _: {x.name: named[x.name] for x in onnx.load(path).graph.output},
    )


def test_an_axis_of_size_1_that_an_output_lacks_is_traced_to_its_operator(tmp_path):
    net, top = Builder(), np.abs(X).max(1)
    net.add("Neg", "neg", net.add("ReduceMax", "max", net.add("Abs", "abs", "x"), axes=[1]))
    culprits = run(tmp_path, net, [np.abs(X), top, -top]).culprits
    assert [(each.op, each.cause) for each in culprits] == [("max", "shape")]
    assert run(tmp_path, net, [np.abs(X)[None], top, -top[:, None]]).verdict == "agree"


def test_integers_held_as_floats_blame_only_the_division_and_are_no_int8(tmp_path):
    net, whole = Builder(), np.trunc(5 * X)
    codes = net.add("Cast", "to_int", net.add("Mul", "mul", "x", f32(5)), to=6)
    back = net.add("Cast", "to_float", net.add("Div", "div", codes, np.int32(3)), to=1)
    net.add("Neg", "neg", back)
    result = run(tmp_path, net, [5 * X, whole, whole / 3, whole / 3, -whole / 3])
    assert [each.op for each in result.culprits] == ["div"]
    assert "int8" not in str(result.notes)


def test_a_formula_that_stays_fused_while_watched_is_checked_as_a_whole(tmp_path):
    net, x = Builder(), 8 * X
    wide = net.add("Mul", "wide", "x", f32(8))
    gate = net.add("Add", "gate", net.add("Tanh", "tanh", wide), f32(1))
    net.add("Neg", "neg", net.add("Mul", "gated", wide, gate))
    steps = [x, np.tanh(x), np.tanh(x) + 1]

    def with_own_gate(gate):
        return run(tmp_path, net, [*steps, x * gate, -x * gate])

    tail = np.where(x < -15, f32(1e-4), f32(0))
    result = with_own_gate(steps[2] + tail)
    assert result.verdict == "agree" and "checked together: gated" in str(result.notes)
    assert [each.op for each in with_own_gate(steps[2] * f32(1.001)).culprits] == ["gated"]
