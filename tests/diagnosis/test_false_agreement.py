"""Runs that are wrong, or were not checked, in ways that an excuse could cover."""

import shutil

import numpy as np
import pytest

import opdiff
from opdiff.core.tensor import Tensor
from opdiff.emulation.planting import Fault
from opdiff.formats.names import dump_name
from opdiff.formats.runs import read_run
from opdiff.formats.v2 import write_dump
from tests.diagnosis.runs import TIME, HandMade, blamed, compared, demo_emulator, half, normal


def arrays(folder, **tensors):
    folder.mkdir()
    for name, values in tensors.items():
        np.save(folder / f"{name}.npy", values)
    return folder


@pytest.mark.parametrize("mask", [-10000, -65504])
@pytest.mark.parametrize(("seed", "verdict"), [(1, "agree"), (2, "diverge")])
def test_mask_values_do_not_drown_the_rest(tmp_path, mask, seed, verdict):
    reference, actual = normal(1, 1000, seed=1), normal(1, 1000, seed=seed).astype(np.float16)
    reference[:, :50] = actual[:, :50] = mask
    ours, theirs = arrays(tmp_path / "a", x=actual), arrays(tmp_path / "r", x=reference)
    assert opdiff.compare(ours, theirs).verdict == verdict
    assert opdiff.file_compare(ours / "x.npy", theirs / "x.npy").verdict == verdict


def test_nan_and_inf_on_both_sides_leave_nothing_to_agree_on(tmp_path):
    path = arrays(tmp_path / "a", x=np.float32([np.nan, np.nan, np.inf])) / "x.npy"
    assert opdiff.file_compare(path, shutil.copy(path, tmp_path)).verdict == "inconclusive"


@pytest.mark.parametrize("zeroed", [False, True])
def test_after_a_tie_a_gather_may_differ_only_where_the_indices_do(tmp_path, zeroed):
    scores, table = normal(16, 8), normal(8, 64, seed=3)
    scores[0, :2] = 5, 5.001
    ours, theirs = (side.argmax(1).astype(np.int32) for side in half(scores))
    run = HandMade(tmp_path).add("s", "Data", [], half(scores)).add("t", "Data", [], half(table))
    run.add("best", "ArgMaxV2", ["s"], (ours, theirs))
    run.add("out", "GatherNd", ["t", "best"], (half(table[ours] * (not zeroed))[0], table[theirs]))
    assert run.compare().verdict == ("diverge" if zeroed else "agree")


def test_a_masks_rounding_does_not_make_every_choice_a_tie(tmp_path):
    scores = normal(16, 1000)
    scores[:, :50] -= 10000
    stuck = np.full(16, 999, np.int32), scores.argmax(1).astype(np.int32)
    run = (
        HandMade(tmp_path).add("s", "Data", [], half(scores)).add("best", "ArgMaxV2", ["s"], stuck)
    )
    assert [culprit.op for culprit in run.compare().culprits] == ["best"]


def test_a_winners_rounding_does_not_make_the_runners_up_a_tie(tmp_path):
    powers = np.exp(normal(1, 1000))
    powers[0, 7] = np.exp(14)
    shares = powers / powers.sum()
    top = np.argsort(-shares)[:, :5].astype(np.int32)
    run = HandMade(tmp_path).add("p", "Data", [], half(shares))
    run.add("top", "TopKV2", ["p"], half(shares[0, top]), (np.int32([[7, 0, 1, 2, 3]]), top))
    assert [culprit.op for culprit in run.compare().culprits] == ["top"]


def test_swapped_results_are_not_blamed_on_the_reference_for_what_merely_runs_next(tmp_path):
    start, end, other = (normal(4, 64, seed=seed) for seed in range(3))
    ours = arrays(tmp_path / "a", a=end, b=other, c=start, d=2 * other)
    theirs = arrays(tmp_path / "r", a=start, b=other, c=end, d=2 * other)
    assert opdiff.compare(ours, theirs).verdict == "diverge"


@pytest.mark.parametrize("below", ["", "npu"])
def test_reference_arrays_do_not_hide_the_dumps_beside_or_below_them(tmp_path, below):
    demo_emulator().write_run(tmp_path, [Fault("tail")])
    mixed = shutil.copytree(tmp_path / "reference", tmp_path / "mixed")
    (mixed / "opdiff_manifest.json").unlink(missing_ok=True)
    dumps = next((tmp_path / "npu").rglob("Conv2D.*")).parent
    shutil.copytree(dumps, mixed / below, dirs_exist_ok=True)
    with pytest.raises(opdiff.OpdiffError, match="hide the device's dumps"):
        opdiff.compare(mixed, tmp_path / "reference")


def test_an_empty_dump_folder_does_not_leave_the_reference_to_agree_with_itself(tmp_path):
    demo_emulator().write_reference(tmp_path / "reference")
    (tmp_path / "npu").mkdir()
    assert opdiff.compare(tmp_path, tmp_path / "reference").verdict == "inconclusive"


def test_overwritten_memory_shows_with_no_reference_and_spares_the_producer(tmp_path):
    (planted,) = demo_emulator().write_run(tmp_path, [Fault("overwritten", "conv2")]).planted
    result = opdiff.compare(tmp_path / "npu", tmp_path / "npu", tmp_path / "graph.json")
    assert blamed(result) == [(planted.op, "overwritten")]
    assert {op.name: op.state for op in result.ops}["pool"] == "agrees"


@pytest.mark.parametrize("limit", [1, 1000])
def test_no_cause_is_stated_when_max_hides_part_of_the_inputs(tmp_path, limit):
    demo_emulator().write_run(tmp_path, [Fault("tail", "conv2", strength=0.1)])
    result = compared(tmp_path, max_elements=limit)
    assert {culprit.cause for culprit in result.culprits} == {"unchecked"}


def test_the_summary_claims_no_more_than_was_checked(tmp_path):
    demo_emulator().write_run(tmp_path)
    assert "The model agrees" not in compared(tmp_path, max_elements=10).summary
    sides = (tmp_path / "npu", None, tmp_path / "graph.json")
    assert "at preprocessing" in opdiff.compare(*sides, model=tmp_path / "model.onnx").summary


def test_without_edges_a_tie_does_not_vouch_for_what_follows(tmp_path):
    scores, x = normal(16, 8), normal(16, 64, seed=3)
    scores[0, :2] = 5, 5.001
    ours, theirs = (side.argmax(1).astype(np.int32) for side in half(scores))
    for side, s, best, gain in (("a", half(scores)[0], ours, 0), ("r", scores, theirs, 1)):
        (tmp_path / side).mkdir()
        product = np.float32(gain * x * (1 + best[:, None]))
        calls = [("MatMul", [x], s), ("ArgMax", [s], best), ("Custom", [x, best], product)]
        for task, (kind, inputs, output) in enumerate(calls):
            path = tmp_path / side / dump_name(kind, kind.lower(), task, TIME + task)
            write_dump(path, kind.lower(), [*map(Tensor.of, inputs)], [Tensor.of(output)])
    result = opdiff.compare(tmp_path / "a", tmp_path / "r")
    assert (result.verdict, result.excused[0].cause) == ("inconclusive", "tie")


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("name", ["conv2relu2", "upsample"])
def test_uninitialised_memory_diverges_without_warnings(tmp_path, name, model):
    name = demo_emulator().write_run(tmp_path).emulator.operator(name)
    output = read_run(tmp_path / "npu").find(name).outputs[0]
    with open(output.path, "r+b") as file:
        file.seek(output.offset)
        # Every float16 at or near infinity, signalling NaNs among them.
        file.write(np.arange(0x7B00, 0x7D00, dtype="<u2").tobytes())
    result = compared(tmp_path, model)
    assert result.verdict == "diverge"
    assert name in [culprit.op for culprit in result.culprits]


@pytest.mark.parametrize(("gain", "noise", "culprits"), [(1.02, 0, ["product"]), (1, 0.02, [])])
def test_a_product_without_its_weights_may_add_noise_but_no_gain(tmp_path, gain, noise, culprits):
    x, y = normal(64, 64), normal(64, 64, seed=1)
    run = HandMade(tmp_path).add("x", "Data", [], (x + normal(64, 64, seed=2) / 300, x))
    run.add("product", "MatMul", ["x"], (gain * y + (noise + 0.004) * normal(64, 64, seed=3), y))
    assert [culprit.op for culprit in run.compare(precision="bfloat16").culprits] == culprits
