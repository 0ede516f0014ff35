"""Dumps that msprobe itself wrote, of a two-layer Llama."""

import json
import random
import shutil

import pytest

from opdiff.api.compare import compare
from opdiff.core.errors import OpdiffError
from tests.summaries.dumps import blamed
from tests.support import DATA, needs_shared

pytestmark = needs_shared
DUMPS, LLAMA = DATA / "msprobe", DATA / "msprobe" / "llama"
NORM = "Module.model.layers.1.post_attention_layernorm.{}RMSNorm.forward.0"


def edited(tmp_path, name, edit):
    path = next(shutil.copytree(LLAMA / name, tmp_path / name).rglob("dump.json"))
    document = json.loads(path.read_text())
    edit(document["data"])
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize(
    ("actual", "reference"),
    [
        ("md5_L0_fp32_again", "md5_L0_fp32_reference"),
        ("stat_L0_bf16_healthy", "stat_L0_bf16_reference"),
        ("stat_L0_bf16_healthy", "stat_L0_fp32_reference"),
        ("stat_L0_fp32_healthy", "stat_L0_fp32_reference"),
        ("stat_L0_fp32_fused", "stat_L0_fp32_reference"),
        ("stat_L0_fp32_reference", "stat_L0_fp32_fused"),
        ("stat_L1_bf16_healthy", "stat_L1_fp32_reference"),
        ("stat_L1_fp32_healthy", "stat_L1_fp32_reference"),
        ("stat_mix_fp32_healthy", "stat_mix_fp32_reference"),
    ],
)
def test_healthy_runs_agree_and_the_verdict_says_on_what(actual, reference):
    result = compare(LLAMA / actual, LLAMA / reference)
    assert (result.verdict, result.coverage.share) == ("agree", 1)
    assert ("same checksums" if "md5" in actual else "only statistics") in result.summary
    assert set(result.certainty.checked) == {"summary"}


@pytest.mark.parametrize(
    ("actual", "culprit", "cause"),
    [
        ("md5_L0_fp32_eps", NORM.format("Llama"), "statistics"),
        ("stat_L0_bf16_eps", NORM.format("Llama"), "statistics"),
        ("stat_L0_fp32_eps", NORM.format("Llama"), "statistics"),
        ("stat_L0_fp32_class-eps", NORM.format("Npu"), "statistics"),
        ("stat_L1_fp32_eps", "Tensor.__add__.15.forward", "argument"),
        ("stat_mix_fp32_eps", "Tensor.__add__.15.forward", "argument"),
    ],
)
def test_the_wrong_epsilon_is_the_only_culprit(actual, culprit, cause):
    result = compare(LLAMA / actual, LLAMA / f"{actual.rpartition('_')[0]}_reference")
    assert blamed(result) == [(culprit, cause)]
    assert cause != "argument" or "0.01, but 1e-06" in result.culprits[0].evidence


def test_a_call_has_its_module_and_its_line():
    result = compare(LLAMA / "stat_mix_fp32_eps", LLAMA / "stat_mix_fp32_reference")
    (op,) = (x for x in result.ops if x.state == "culprit")
    assert op.parent == NORM.format("Llama") and "modeling_llama.py:" in op.source


def test_the_next_configuration_names_the_suspect_on_both_sides(tmp_path):
    compare(LLAMA / "stat_L0_fp32_class-eps", LLAMA / "stat_L0_fp32_reference", out=tmp_path)
    config = json.loads((tmp_path / "msprobe_config.json").read_text())
    assert (config["task"], config["level"], config["step"]) == ("tensor", "L0", [0])
    assert {NORM.format("Npu"), NORM.format("Llama")} < set(config["tensor"]["list"])
    assert len(config["tensor"]["list"]) < 10


def test_other_bits_alone_are_located_and_neither_blamed_nor_passed(tmp_path):
    def flip(calls):
        calls[NORM.format("Llama")]["output"][0]["md5"] = "00000000"

    result = compare(edited(tmp_path, "md5_L0_fp32_again", flip), LLAMA / "md5_L0_fp32_reference")
    assert result.verdict == "inconclusive" and NORM.format("Llama") in result.summary


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("dropped", "verdict"),
    [(("lm_head.Linear.parameters_grad",), "diverge"), (("backward", "_grad"), "inconclusive")],
)
def test_gradients_on_one_side_never_agree(tmp_path, dropped, verdict, is_swapped):
    def drop(calls):
        for name in [name for name in calls if any(part in name for part in dropped)]:
            del calls[name]

    sides = [edited(tmp_path, "stat_L0_fp32_healthy", drop), LLAMA / "stat_L0_fp32_reference"]
    result = compare(*sides[:: -1 if is_swapped else 1], min_coverage=0)
    assert result.verdict == verdict
    assert [x.cause for x in result.culprits] == ["no_gradient"] * (verdict == "diverge")


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_statistics_agree_with_the_tensors_of_the_same_run(level):
    sides = DUMPS / f"statistics_{level}", DUMPS / f"tensor_{level}"
    assert [compare(*pair).verdict for pair in (sides, sides[::-1])] == ["agree"] * 2


def test_a_dump_that_was_saved_again_on_windows_reads_the_same(tmp_path):
    copy = shutil.copytree(LLAMA / "stat_mix_fp32_eps", tmp_path / "昇腾 dump")
    for path in copy.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    reference = LLAMA / "stat_mix_fp32_reference"
    assert compare(copy, reference).ops == compare(LLAMA / "stat_mix_fp32_eps", reference).ops


def test_sorted_keys_are_refused(tmp_path):
    document = json.loads(next((LLAMA / "stat_L0_fp32_eps").rglob("dump.json")).read_text())
    (tmp_path / "dump.json").write_text(json.dumps(document, sort_keys=True))
    with pytest.raises(OpdiffError, match="order of the calls"):
        compare(tmp_path, LLAMA / "stat_L0_fp32_reference")


@pytest.mark.parametrize("seed", range(8))
def test_calls_that_one_dump_lacks_blame_no_other(tmp_path, seed):
    def drop(calls):
        functions = [name for name in calls if name.endswith(".forward")]
        for name in random.Random(seed).sample(functions, 6):
            del calls[name]

    level = ("L1", "mix")[seed % 2]
    sides = [
        edited(tmp_path, f"stat_{level}_fp32_healthy", drop),
        LLAMA / f"stat_{level}_fp32_reference",
    ]
    assert blamed(compare(*sides[:: -1 if seed < 4 else 1])) == []
