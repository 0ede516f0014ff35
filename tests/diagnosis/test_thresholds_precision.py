"""Either side of each limit that infers a precision, or that judges one tensor or its codes."""

import numpy as np
import pytest

from opdiff.core.view import View
from opdiff.diagnosis.tolerance import one_tensor
from opdiff.diagnosis.tolerance.bits import is_on_own_lattice, precision_in_bits
from opdiff.diagnosis.tolerance.levels import own_allowance
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.emulation.builder import Builder
from opdiff.metrics.measure import measure
from opdiff.pairing import scales
from opdiff.replay.rounding import nearest
from tests.diagnosis.runs import HandMade, NpyDevice, normal
from tests.diagnosis.test_thresholds import NOISE, ONE, X

HALF = Settings().tolerances()["float16"]


def views(*arrays):
    return [View.of(np.float32(x)) for x in arrays]


def chain(folder, kind, results, *operands):
    net, value = Builder(), "x"
    for n in range(len(results)):
        value = net.add(kind, f"op{n}", value, *operands)
    device = NpyDevice(folder, net, [value], X)
    for n, values in enumerate(results):
        device.save(f"op{n}", np.float32(values))
    return device


def witnesses(folder, count):
    results = [X]
    for n in range(3):
        results.append(nearest(np.sin(results[-1]), 2**-8 if n >= 3 - count else 2**-24))
    return chain(folder, "Sin", results[1:]).compare().verdict == "agree"


def first_product_as_in_bfloat16(folder, size):
    device = chain(folder, "MatMul", [X + size * NOISE] * 2, np.eye(64, dtype="f4"))
    device.save("op0", np.float32((X + size * NOISE) * (1 + normal(64, 64) / 1e6)))
    device.save("op1", np.load(next(device.folder.glob("op0*"))))
    return any("bfloat16" in note for note in device.compare(use_model=False).notes)


def bias_beyond_noise(_, share):
    allowed = own_allowance(1e-3)
    return share * allowed.error > allowed.bias


def last_bits(_, share):
    values = 1 + (2 * np.arange(100) + (np.arange(100) < 100 * share)) / 1024
    actual, reference = views(values, values + 1e-4)
    return precision_in_bits(actual, reference, measure(actual, reference)) == "float16"


def lattice_levels(_, count):
    return is_on_own_lattice(*views(np.arange(count) / 7, normal(count)))


def off_lattice(_, share):
    values = np.arange(64.0)
    values[30] += share
    return not is_on_own_lattice(*views(values, normal(64)))


def harmless_flush(_, size):
    return HALF.flushed(size * 2**-14) > 0


def faint_row(_, size):
    reference = X.copy()
    reference[8] /= 16
    actual = reference.copy()
    actual[8] += size / 16 * NOISE[8]
    actual += NOISE / 4096
    return bool(one_tensor.judge(measure(*views(actual, reference)), HALF))


def lost_value(noise, size):
    reference = np.where(ONE, size, X)
    stats = measure(*views(np.where(ONE, 0, X + noise * NOISE), reference))
    return bool(one_tensor.lost_values(stats, HALF))


def gain_beside_noise(_, gain):
    return one_tensor.is_rescaled(measure(*views(X * (1 + gain) + NOISE / 100, X)), HALF)


def codes_beyond_the_usual_noise(folder, size):
    run = HandMade(folder).add("x", "Data", [], (X, X))
    run.add("quant", "AscendQuant", ["x"], (np.int8(50 * X), np.int8(50 * X)))
    run.add("a", "MatMul", ["quant"], (X, X)).add("dequant", "AscendDequant", ["a"], (X, X))
    for n, error in enumerate((0.02, 0.02, 0.02, size)):
        run.add(f"fc{n}", "MatMul", ["dequant"], (X + error * NOISE, X))
    (last,) = (x for x in run.compare(jobs=1).tensors if x.name == "fc3:output:0")
    return size > last.tolerance


def outlier_is_left_out(_, distance):
    values = np.tile(np.linspace(-100, 100, 201), 8)
    codes = np.rint(values) + distance * (np.arange(values.size) % 201 == 190)
    return abs(scales._fitted(View.of(np.int8(codes)), *views(values)).step - 1) < 1e-6


def relu_with_zero_at(_, share):
    return not scales._hides_relu(np.float32([-1000, 1]), share * 255, 255)


def relu_that_cuts(_, share):
    return scales._hides_relu(np.where(np.arange(1000) < 1000 * share, -100, 1), 5, 255)


# What is varied, the size at which it does not count yet, and the size at which it does.
LIMITS = {
    "witnesses": (witnesses, 1, 2),
    "product-in-bfloat16": (first_product_as_in_bfloat16, 7e-4, 1e-3),
    "bias-of-noise": (bias_beyond_noise, 0.45, 0.55),
    "last-bits": (last_bits, 0.2, 0.3),
    "lattice-levels": (lattice_levels, 15, 16),
    "off-lattice": (off_lattice, 0.05, 0.07),
    "flush": (harmless_flush, 15, 17),
    "slice": (faint_row, 0.21, 0.27),
    "lost-size": (lambda _, size: lost_value(0, size), 0.05, 0.07),
    "lost-share": (lambda _, size: lost_value(0.01, size), 0.33, 0.41),
    "gain-alone": (gain_beside_noise, 0.027, 0.033),
    "code-noise": (codes_beyond_the_usual_noise, 0.054, 0.066),
    "fit-outlier": (outlier_is_left_out, 3, 5),
    "relu-zero": (relu_with_zero_at, 0.11, 0.14),
    "relu-cut": (relu_that_cuts, 0.055, 0.07),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_lies_between_two_sizes(tmp_path, limit):
    counts, inside, outside = LIMITS[limit]
    assert not counts(tmp_path / "inside", inside)
    assert counts(tmp_path / "outside", outside)


def test_a_fitted_scale_may_be_bent_by_the_bias_that_its_codes_inherit(tmp_path):
    codes = np.int8(np.rint(80 * np.abs(X)))
    device = chain(tmp_path, "Abs", [X, X]).save("x", 1.04 * X)
    result = device.save("op0", codes).save("op1", codes).compare()
    (floor,) = (x.floor for x in result.tensors if x.name == "op0:output:0")
    assert floor == pytest.approx(0.04, rel=0.2)  # half of a step that is twice the bias
