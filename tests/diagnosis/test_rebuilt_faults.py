"""The questions on faulty kernels of the emulated device, and on noise from the same operators."""

import itertools

import numpy as np
import pytest

from benchmarks.reports import invented, rebuilding, second_round, third_round
from tests.diagnosis.runs import normal

CASES = invented.CASES | second_round.CASES | third_round.CASES
WORDS = {
    "one_lane_group": "terms 0 to 31 of every 256 the weight 1, and the others 0",
    "MatMul.a_block_twice": "terms 32 to 47 of 100 the weight 2, and the others 1",
    "ReduceMean.mean_of_means": "terms 0 to 63 of 100 the weight 0.78, and the others 1.39",
    "ReduceMax.three_of_four": "without seeing the terms 79, 84, 85 of 100",
    "ReduceLogSumExp.maximum_lost": "max(x) of its terms x and the right result, times (-1, 1)",
    "Conv.a_lost_block": "terms 16 to 31 of 64 the weight 0",
    "Conv.a_lost_tap": "terms 0 to 7 of 9 the weight 1, and the others 0",
    "Conv.other_weights": "with strides [1], from element 5",
    "Conv.bias_twice": "and the right result, times (1, 1)",
    "Conv.padding_of_one": "the padding's value 1, not 0",
    "Conv.rows_run_on": "the rows before and after it",
    "Conv.no_dilation": "dilations [1, 1, 1, 1]",
    "Conv.channels_last": "stored in the order [0,2,3,1]",
    "Conv.bias_of_block": "index i % 4 of",
    "Mul.a_slice": "Rows of 12 were written 16 apart",
    "LayerNormalization.no_epsilon": "epsilon 0, not 1e-05",
    "Gemm.bias_by_row": "broadcast along axis 0",
    "MatMul.row_stride": "padded to 16",
    "MatMul.not_cleared": "index 5 holds 1·x[0] + 1·x[1] + 1·x[2]",
    "ConvTranspose.one_place_late": "shifted by -1 along the axes [2,3]",
    "LSTM.gate_order": "in the order [0,3,1,2]",
    "padding_counted": "all 200 terms the weight 0.89",  # 200 / 224
    "RMSNormalization.some_lanes": "variance gives the terms 0 to 31 of every 64 the weight 1",
    "GroupNormalization.interleaved": "each plane is right but for",
    "Softmax.sum_of_a_part": "divides by gives the terms 0 to 63 of 100 the weight 1",
    "Softmax.base_two": "of 0.693, not 1",
    "carry_lost": "start at 0, 192 is right but for one added number (0, -30)",
    "Slice.flat_start": "another element of its inputs",
    "Mod.nearest_multiple": "round(a/b)",
    "celu_overflows": "exp(x) is above float32's limit",
    "half_tiles": "whole tiles of [4,8]",
    "MatMul.odd_rows": "whole tiles of [1,40]",
}


def culprit(folder, case):
    rebuilding.write(case, folder)
    return rebuilding.compared(folder / "faulty", with_model=True).culprits[0]


@pytest.mark.parametrize("name", WORDS)
def test_the_evidence_gives_the_figures_of_the_fault(tmp_path, name):
    found = culprit(tmp_path, CASES[name])
    assert found.cause in CASES[name].right and WORDS[name] in found.evidence


def test_nan_that_a_product_cannot_make_points_to_other_memory(tmp_path):
    found = culprit(tmp_path, CASES["product_not_cleared"])
    assert found.cause == "unknown" and "memory that it has not cleared" in found.evidence


ONE_OF_EACH = {case.node[0]: case for case in reversed(invented.CASES.values())}
NOISES = {
    "noise": lambda y, noise: y + 0.1 * np.abs(y).mean() * noise,
    "garbage": lambda y, noise: y.mean() + y.std() * noise,
    "scattered": lambda y, noise: np.where(normal(*y.shape, seed=8) > 0.5, y.std() * noise, y),
}


@pytest.mark.parametrize(("kind", "noise"), list(zip(ONE_OF_EACH, itertools.cycle(NOISES))))
def test_no_question_explains_random_values(tmp_path, kind, noise):
    def kernel(site, *_):
        return NOISES[noise](site.x, normal(*site.x.shape, seed=7))

    assert culprit(tmp_path, ONE_OF_EACH[kind]._replace(kernel=kernel)).cause == "unknown"
