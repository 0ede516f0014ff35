"""One tensor's verdict, by default."""

import numpy as np
import pytest

from opdiff.core.dtypes import BFLOAT16, FLOAT16, FLOAT32
from opdiff.core.view import View
from opdiff.diagnosis.outputs.judge import judge_output
from opdiff.diagnosis.tolerance.settings import Settings

RNG = np.random.default_rng(0)
DATA = RNG.standard_normal((8, 32, 20, 20)).astype(np.float32)
PRECISIONS = [FLOAT32, FLOAT16, BFLOAT16]


def judge_arrays(actual, reference, dtype):
    tolerance = Settings().tolerances()[dtype.name]
    return judge_output([(View.of(actual), View.of(reference))], tolerance).spoiled


def verdict(actual, reference, dtype):
    actual = np.asarray(actual, np.float32)
    stored = dtype.decode(dtype.encode(actual), actual.size).reshape(actual.shape)
    return judge_arrays(stored, np.asarray(reference, np.float32), dtype)


def changed(values, where, to):
    values = values.copy()
    values[where] = to
    return values


def detector():
    boxes, scores = RNG.uniform(0, 640, (1, 4, 8400)), RNG.beta(0.05, 20, (1, 80, 8400)) + 1e-5
    return np.concatenate([boxes, scores], 1)


DETECTOR, FLAT, RECTIFIED = detector(), DATA.ravel(), np.maximum(DATA, 0).ravel()
DIVERGING = {
    "scaled by 255": (DATA * 255, DATA),
    "scaled by 1.08": (DATA * 1.08, DATA),
    "offset": (DATA + 0.1, DATA),
    "score rows zero": (changed(DETECTOR, np.s_[:, 4:], 0), DETECTOR),
    "score columns zero": (
        changed(DETECTOR, np.s_[:, 4:], 0).swapaxes(1, 2),
        DETECTOR.swapaxes(1, 2),
    ),
    "one score row zero": (changed(DETECTOR, np.s_[:, 50], 0), DETECTOR),
    "tail of 0.1% zero": (changed(FLAT, np.s_[-102:], 0), FLAT),
    "rectified tail zero": (changed(RECTIFIED, np.s_[-102:], 0), RECTIFIED),
    "short tail zero": (changed(FLAT[:4000], np.s_[-4:], 0), FLAT[:4000]),
    "tail of garbage": (changed(FLAT, np.s_[-102:], FLAT[:102]), FLAT),
    "one spike": (changed(FLAT, 7, 9), FLAT),
    "one NaN": (changed(FLAT, 7, np.nan), FLAT),
    "NaN in the reference": (FLAT, changed(FLAT, 7, np.nan)),
    "opposite infinities": (changed(FLAT, 7, np.inf), changed(FLAT, 7, -np.inf)),
    "zero reference": (DATA, DATA * 0),
    "zero actual": (DATA * 0, DATA),
    "scalars": (-5, 3),
    "tiny and opposite": (DATA * -1e-20, DATA * 1e-20),
}
AGREEING = {
    "rounding": (DATA, DATA),
    "rounding near 1e4": (DATA * 100 + 1e4, DATA * 100 + 1e4),
    "equal infinities": (changed(FLAT, 7, np.inf), changed(FLAT, 7, np.inf)),
    "zeros": (DATA * 0, DATA * 0),
    "detector": (DETECTOR, DETECTOR),
}


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("case", DIVERGING)
def test_these_diverge(case, dtype):
    assert verdict(*DIVERGING[case], dtype)


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("case", AGREEING)
def test_these_agree(case, dtype):
    assert verdict(*AGREEING[case], dtype) is None


@pytest.mark.parametrize(("dtype", "noise"), [(FLOAT16, 0.005), (BFLOAT16, 0.03)], ids=str)
def test_structure_shows_through_accumulated_noise(dtype, noise):
    noisy = FLAT + noise * np.random.default_rng(1).standard_normal(FLAT.shape)
    assert verdict(noisy, FLAT, dtype) is None
    assert verdict(changed(noisy, np.s_[-102:], 0), FLAT, dtype)
    assert "times 1.08" in verdict(noisy * 1.08, FLAT, dtype)


def test_a_channel_below_float16s_range_is_no_fault():
    reference = changed(DATA, np.s_[:, 3], DATA[:, 3] * 4e-8)
    assert verdict(reference, reference, FLOAT16) is None


def test_one_saturated_value_diverges():
    reference = changed(FLAT * 1e4, 7, 7e4)
    assert "stuck" in verdict(reference.clip(-65504, 65504), reference, FLOAT16)


def test_integers_must_be_equal():
    indices = np.arange(2**24, 2**24 + 5000)
    assert (
        judge_arrays(changed(indices, 9, indices[10]), indices, FLOAT16)
        == "1 of 5,000 elements differ."
    )
