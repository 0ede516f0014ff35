"""The reference says which nodes a narrow type spoils, so that the device is asked less."""

import numpy as np
import pytest

import opdiff
from opdiff.core.dtypes import FLOAT16
from opdiff.devices.protocol import Built, Device, Ran
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.pipeline.fixing.rehearsal import Rehearsal
from opdiff.pipeline.fixing.trials import Exercise
from tests.remedies.models import chain, normal, result, rms_norm, saved

X = normal(0, 8, 16)


def rehearsal(model, x=X, kept=()):
    exercise = Exercise({"x": x}, {model.outputs[0]: result(model, x)})
    return Rehearsal(model, exercise, FLOAT16, kept)


def layers(*odd):
    """Forty harmless layers, with the odd ones among them."""
    steps = [(f"add{n}", "Add", [normal(n, 16) / 9], {}) for n in range(40)]
    return chain([*steps[:13], *odd[:2], *steps[13:], *odd[2:]], X.shape)


# The first is in range, but float16 rounds it by 0.2. The third is clipped.
SHIFTED = [("up", "Add", [1000.2], {}), ("down", "Sub", [1000.0], {})]
CLIPPED = [("large", "Mul", [1e6], {}), ("small", "Div", [1000.0], {})]


class RoundsConstants(Device):
    """As onnxruntime does on a CPU."""

    name, precisions, default_precision = "rounding", ("float16",), "float16"
    supports = frozenset({"keep_float32"})

    def build(self, source, options, folder):
        return RoundedBuild(OnnxModel.load(source.path), options.keep_float32)


class RoundedBuild(Built):
    def __init__(self, model, kept):
        read = (x for node in model.nodes if node.name not in kept for x in node.input)
        exact = {x: model.constant(x) for x in read if model.is_constant(x)}
        self.constants = {
            k: x.clip(-65504, 65504).astype("f2").astype("f4") for k, x in exact.items()
        }
        self.model, self.kept = model, kept

    def run(self, inputs):
        return Ran(self.model.run(self.model.nodes, {**inputs, **self.constants}), 0.0)


def test_constants_that_are_clipped_or_only_rounded_are_found_before_any_build(tmp_path):
    path = saved(tmp_path, layers(*SHIFTED, *CLIPPED))
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": X}, device=RoundsConstants())
    assert found.is_confirmed and found.keep_float32 == ("up", "large")
    assert [x.outcome for x in found.tried] == ["wrong", "right", "wrong", "wrong", "right"]


def test_a_value_that_overflows_needs_its_maker_and_its_readers():
    found = rehearsal(rms_norm())
    assert {*found.nodes_to_keep(found.like(1.0), 0.015)} == {"square", "mean", "eps", "root"}
    rest = rehearsal(rms_norm(), kept=["square", "mean"])
    assert {*rest.nodes_to_keep(rest.like(1.0), 0.015)} == {"eps", "root"}


def test_a_mask_harms_only_where_it_becomes_infinite():
    steps = [("mask", "Add", [np.float32([0] * 15 + [-1e9])], {}), ("zero", "Mul", [0.0], {})]
    found = rehearsal(chain([*steps, ("one", "Add", [1.0], {})], X.shape))
    narrowing = found.like(1.0)
    assert narrowing.overflow == "inf"
    assert {*found.nodes_to_keep(narrowing, 0.015)} == {"mask", "zero"}


def test_an_error_that_rounding_cannot_make_gets_no_list():
    assert rehearsal(layers()).like(0.1) is None


def test_a_divisor_that_rounding_makes_zero_does_not_end_the_process():
    steps = [
        ("tiny", "Mul", [1e-9], {}),
        ("back", "Mul", [3e4], {}),
        ("whole", "Cast", [], {"to": 6}),
    ]
    model = chain([*steps, ("same", "Div", ["whole.out"], {}), ("out", "Cast", [], {"to": 1})], [4])
    found = rehearsal(model, np.full(4, 6e4, "f4"))
    assert found.nodes_to_keep(found.like(1.0), 0.015) == ["tiny"]


@pytest.mark.parametrize("cure", [3, 12])
def test_a_list_grows_until_new_inputs_are_right_too(tmp_path, monkeypatch, cure):
    """One element is far off for new inputs, until enough nodes are kept."""
    run = RoundedBuild.run

    def spiky(self, inputs):
        outputs, seconds = run(self, inputs)
        if len(self.kept) < cure and not np.array_equal(inputs["x"], x):
            outputs["add39.out"][0, 0] += 0.6
        return Ran(outputs, seconds)

    monkeypatch.setattr(RoundedBuild, "run", spiky)
    path, x = saved(tmp_path, layers(*SHIFTED)), X
    found = opdiff.fix(path, tmp_path / "out", inputs={"x": x}, device=RoundsConstants())
    assert found.is_confirmed and "up" in found.keep_float32
    assert cure <= len(found.keep_float32) <= 2 * cure
