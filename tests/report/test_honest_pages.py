"""A page says no more than is known, leads everywhere, and has the counts of its result."""

import json
import random
import shutil
from pathlib import Path

import pytest

import opdiff
from opdiff.core.messages import Message, worded
from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from opdiff.report import terminal
from tests.devices.small_models import residual_blocks, wrong_fusion
from tests.diagnosis.runs import HandMade, NpyDevice, half, normal
from tests.report.results import compared, emulator
from tests.support import DATA, needs_shared

X = normal(16, 32)
OUTCOMES = {"right": "Within tolerance", "wrong": "Wrong", "failed": "Failed"}


def numbers(page, selector):
    return [int(x.replace(",", "")) for x in page.locator(selector).all_text_contents()]


def untidy(folder, seed):
    """A run with some files lost, some damaged, perhaps a fault, and perhaps a selection."""
    rng, device = random.Random(seed), emulator()
    faults = [device.draw(seed, ["scale", "tail", "nan"])] * rng.randrange(2)
    device.write_run(folder, faults, rng.choice(["all", "output"]))
    files = sorted(x for x in folder.glob("npu/**/*") if x.is_file() and x.suffix != ".csv")
    for path in rng.sample(files, rng.choice([0, 2, 15])):
        path.unlink() if rng.random() < 0.8 else path.write_bytes(b"")
    for path in rng.sample(sorted(folder.glob("reference/*.npy")), rng.randrange(3)):
        path.unlink()
    options = rng.choice([{}, {"use_model": False}, {"id_range": (3, 20, 1)}])
    return compared(folder, **options)


@pytest.mark.parametrize("seed", range(10))
def test_the_counts_of_a_page_add_up(visit, tmp_path, seed):
    result = untidy(tmp_path, seed)
    page, certainty = visit(result.files["html"]), result.certainty
    unchecked = [op.name for op in result.ops if op.check == "unchecked"]
    assert sorted(x for group in result.to_check for x in group.ops) == sorted(unchecked)
    assert sum(numbers(page, ".unchecked-groups li > .badge")) == certainty.unchecked
    assert page.locator("#checks .names button").count() == len(unchecked) == certainty.unchecked
    computing = [x for x in result.ops if x.check and x.type != "Data"]
    assert sum(numbers(page, "#checks .legend b")) == len(computing)
    assert numbers(page, ".coverage b") == [result.coverage.compared]
    every, *by_status = numbers(page, "#tensors .controls .switch small")
    assert every == sum(by_status) == sum(x.skip != "constant" for x in result.tensors)
    for group in result.to_check[:3]:
        assert group.remedy.advice in terminal.screen(result)
        assert group.remedy.advice in page.text_content("#checks")


def test_the_smallest_fault_says_what_it_covers(visit, tmp_path):
    emulator().write_run(tmp_path, [Fault("scale", "conv3")], layers=["conv1", "scores"])
    result = compared(tmp_path, use_model=False)
    unchecked = result.certainty.unchecked
    assert result.verdict != "agree" or f"nothing of the {unchecked} unchecked" in result.summary
    sizes = visit(result.files["html"]).text_content("#checks .sizes")
    assert f"In the {unchecked} uncheckedAny fault could hide" in sizes


def test_what_was_not_dumped_gets_the_file_that_dumps_it(visit, tmp_path):
    emulator().write_run(tmp_path, mode="output")
    next(tmp_path.glob("npu/**/*.pool.*")).unlink()
    result = compared(tmp_path, use_model=False)
    config = json.loads(Path(result.files["acl_unchecked.json"]).read_text())
    assert "pool" in config["dump"]["dump_list"][0]["layer"]
    summary = visit(result.files["html"]).text_content("#checks summary")
    assert summary == "acl_unchecked.json in the output folder"


def test_operators_that_were_not_selected_are_called_that(tmp_path):
    emulator().write_run(tmp_path)
    result = compared(tmp_path, id_range=(0, 12, 1))
    assert [x.remedy.advice for x in result.to_check] == ["You did not select them."]


def test_each_damaged_file_is_named_and_none_is_sound(tmp_path):
    emulator().write_run(tmp_path)
    names = ["conv1relu1", "pool", "fc"]
    for name in names:
        next(tmp_path.glob(f"npu/**/*.{name}.*")).write_bytes(b"")
    result = compared(tmp_path)
    assert all(name in result.summary for name in names)
    assert {(x.state, x.check) for x in result.ops if x.name in names} == {
        ("not_compared", "unchecked")
    }


def test_a_second_fault_that_the_first_one_hides_gets_a_warning(tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    run.add("first", "Custom", ["x"], (half(1.5 * X)[0], X))
    result = run.add("second", "Custom", ["first"], (half(5.5 * X)[0], X)).compare()
    assert [x.op for x in result.culprits] == ["first"]
    assert "second could not be checked, and turns its inputs' 50% of error into 450%" in str(
        result.notes
    )


@needs_shared
def test_statistics_say_that_they_are_estimates_and_ask_for_no_model(show):
    dumps = DATA / "msprobe" / "llama"
    result = opdiff.compare(dumps / "stat_L0_fp32_eps", dumps / "stat_L0_fp32_reference")
    page = show(result)
    assert "estimates" in page.text_content(".notes") and "may lie before" in str(result.notes)
    assert "--model" not in page.text_content("main")
    assert sum(numbers(page, ".unchecked-groups li > .badge")) == result.certainty.unchecked


def test_every_neighbour_can_be_opened(show, expect, tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    for number in range(6):
        run.add(f"branch{number}", "Abs", ["x"], half(abs(X)))
    page = show(run.compare(), "#op=x")
    assert page.locator(".neighbours button").count() == 6
    page.click(".neighbours [title=branch5]")
    expect(page.locator(".operator h3")).to_have_text("branch5")


def test_the_models_outputs_are_shown_and_found_by_their_own_names(show, expect, tmp_path):
    net = Builder()
    net.add("Abs", "last", net.add("Neg", "first", "x"))
    net.nodes[-1].output[0] = "分数"
    result = NpyDevice(tmp_path, net, ["分数"], X).save("first", -X).save("last", abs(X)).compare()
    assert [(x.name, x.tensor) for x in result.model_outputs] == [("分数", "last:output:0")]
    page = show(result, "#op=分数")
    expect(page.locator(".operator h3")).to_have_text("last")
    assert page.text_content("#results .link") == "分数"
    page.fill("#tensors input[type=search]", "分数")
    expect(page.locator("td.name .link")).to_have_text(["last"])


def test_a_culprit_without_plots_shows_no_others(show, expect, tmp_path):
    run = HandMade(tmp_path).add("x", "Data", [], half(X))
    for number in range(6):
        run.add(f"op{number}", "Abs", ["x"], (half((2 - number / 10) * abs(X))[0], abs(X)))
    page = show(run.compare(), "#op=op0")
    expect(page.locator("#suspects figure").first).to_be_visible()
    page.click("#culprits summary")
    page.click("#culprits [title=op4] button")
    expect(page.locator("#suspects .notice")).to_contain_text("No plots")
    assert page.locator("#suspects figure").count() == 0


def test_a_report_without_advice_for_its_unchecked_operators_gets_it(tmp_path):
    emulator().write_run(tmp_path, mode="output")
    next(tmp_path.glob("npu/**/*.pool.*")).unlink()
    path = Path(compared(tmp_path, use_model=False).files["json"])
    document = json.loads(path.read_text())
    del document["to_check"]
    path.write_text(json.dumps(document))
    assert "pool" in opdiff.load_report(path).to_check[0].ops


def test_a_note_is_given_once(tmp_path):
    emulator().write_run(tmp_path)
    dump = next(tmp_path.glob("npu/**/*.pool.*"))
    shutil.copy(dump, f"{dump} (1)")
    notes = opdiff.compare(tmp_path / "npu").notes
    assert notes and len(set(notes)) == len(notes)


def test_numbers_and_lists_read_well():
    assert Message("verdict.on_samples", count=1) == "1 large one was replayed on a sample."
    assert Message("verdict.on_samples", count=2) == "2 large ones were replayed on a sample."
    assert "8,680 times" in Message("finding.own_error", error=1, floor=1e-4, floors=8681.0)
    pair = Message("variant.value", name="a", value="1", stated="2")
    assert "；" in worded(Message("core.names", names=[pair, pair]), "zh")


def test_the_page_of_a_run_lists_its_builds_and_the_smallest_model(visit, tmp_path):
    model = residual_blocks(tmp_path / "model.onnx", blocks=4, odd=2)
    result = opdiff.run(model, tmp_path / "out", device=wrong_fusion)
    page = visit(result.files["html"])
    outcomes = page.locator("#device tbody .badge").all_text_contents()
    assert outcomes == [OUTCOMES[x.outcome] for x in result.device.attempts]
    assert outcomes[:2] == ["Wrong", "Within tolerance"]
    assert page.locator("#device .chips code").all_text_contents() == ["squash2", "scale2"]
    assert result.device.smallest.path in page.text_content("#device")


def test_the_page_of_a_fix_shows_the_builds_and_the_error_before_and_after(visit, tmp_path):
    done = opdiff.demo(tmp_path).fix
    page = visit(done.files["report.html"])
    assert page.locator("p.verdict").all_text_contents() == ["Fixed", "Diverges"]
    before, after = page.locator(".change dd").first.text_content().replace("%", "").split("→")
    errors = pytest.approx([100 * done.error_before, 100 * done.error_after], rel=0.05)
    assert [float(before), float(after)] == errors
    outcomes = page.locator("#fix tbody .badge").all_text_contents()
    assert (
        outcomes == [OUTCOMES[x.outcome] for x in done.tried] and outcomes[-1] == "Within tolerance"
    )
    assert page.locator("#fix ol li").all_text_contents() == [*done.mends]
    page.click("text=中文")
    page.wait_for_selector("html[lang=zh-CN]")
    assert page.locator("p.verdict").first.text_content() == "已修复"
