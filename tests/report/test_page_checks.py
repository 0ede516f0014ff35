"""The page shows how each operator was checked, and what would check the rest."""

from dataclasses import replace

import pytest

import opdiff
from opdiff.core.messages import worded
from opdiff.core.quality import LayerLoss, OutputQuality
from opdiff.emulation.planting import Fault
from opdiff.report import terminal
from tests.report.results import CULPRIT, compared, emulator
from tests.support import ROOT, extra


def test_own_error_stands_beside_its_floor_and_its_evidence(visit, faulty):
    page, tensor = visit(faulty.files["html"]), faulty.tensor(f"{CULPRIT}:output:0")
    own, floor = page.locator(".replay dd").all_text_contents()
    error, floors = own.split(" · ")
    assert float(error[:-1]) == pytest.approx(100 * tensor.own_error, rel=0.01)
    assert float(floor[:-1]) == pytest.approx(100 * tensor.floor, rel=0.01)
    assert float(floors.split()[0]) == pytest.approx(tensor.own_error / tensor.floor, rel=0.05)
    assert "Replayed from the model" in page.text_content(".ruling")
    counts = page.locator("#checks .legend b").all_text_contents()
    assert sorted(map(int, counts)) == sorted(faulty.certainty.checked.values())
    page.click("th.floors button")
    assert page.text_content("td.name .link") == CULPRIT


@pytest.mark.parametrize(("share", "words"), [(0.25, "25%"), (0.9999, "99%")])
def test_a_samples_figure_says_so_wherever_it_stands(show, faulty, share, words):
    sampled = (replace(x, replayed_share=x.replayed_share and share) for x in faulty.tensors)
    page = show(replace(faulty, tensors=tuple(sampled)))
    figures = [x for x in page.locator("td.own, .replay div:first-child").all_text_contents() if x]
    assert figures and all(x.endswith(f"in a sample of {words}") for x in figures)
    assert "Own error, in a sample" in page.text_content(".finding .sizes")
    assert "Measured on a sample" in page.text_content("#floors .legend")


def test_each_unchecked_operator_is_listed_under_what_would_check_it(visit, expect, tmp_path):
    emulator().write_run(tmp_path, [Fault("nan", "conv4")], "output")
    next(tmp_path.glob("npu/**/*.conv1relu1.*")).write_bytes(b"")
    next(tmp_path.glob("npu/**/*.pool.*")).unlink()
    result = compared(tmp_path)
    page = visit(result.files["html"])
    assert page.locator("#checks .names button").count() == result.certainty.unchecked
    for name, words in (
        ("conv1relu1", "Copy it again"),
        ("pool", "Dump them too"),
        ("fc", "Fix the culprit"),
    ):
        assert words in page.text_content(f"#checks li:has([title={name}])")
    page.click("#checks [title=pool]")
    expect(page.locator(".ruling")).to_contain_text("Dump them too")
    assert page.locator(".node.not_compared[title=pool]").count() == 1


def test_results_and_costly_layers_are_shown_in_both_languages(show, expect, healthy):
    scores = OutputQuality("scores", "scores", count=8, changed=2)
    losses = LayerLoss("fc", 0.02, 0.05, 0.04, 0.01), LayerLoss("pool", 0.01, 0.01, None)
    result = replace(healthy, outputs=(scores,), losses=losses)
    for language in ("en", "zh"):
        page, screen = show(result, locale=language), terminal.screen(result, language)
        assert page.text_content("#results li") == worded(scores.words, language)
        assert all(worded(each.words, language) in screen for each in (scores, *losses))
    cells = page.locator(".losses td.number").all_text_contents()
    assert cells == ["4%", "2%", "1%", "5%", "", "1%", "0%", "1%"]
    page.click(".losses [title=pool]")
    expect(page.locator(".operator h3")).to_have_text("pool")


def test_a_report_of_the_first_release_has_no_floors_and_still_draws(show):
    page = show(opdiff.load_report(ROOT / "tests/report/format_1.json"))
    assert page.locator("#checks, #floors").count() == 0
    assert page.text_content(".replay dt") == "Own error"


def test_a_pytorch_models_modules_are_a_tree_with_source_lines(show, expect, tmp_path):
    torch = extra("torch")
    from tests.capture.test_pytorch import batch, network

    for side in ("reference", "actual"):
        model = network(inplace=False)
        if side == "actual":
            model[1].b.forward = lambda x, right=model[1].b.forward: 1.5 * right(x)
        with torch.no_grad(), opdiff.record(model, tmp_path / side):
            model(batch())
    result = opdiff.compare(tmp_path / "actual", tmp_path / "reference")
    culprit = next(op for op in result.ops if op.name == result.culprits[0].op)
    page = show(result)
    row = page.locator(".module[aria-current=true]")
    expect(row).to_be_visible()
    assert row.locator(".link").text_content() == culprit.name
    assert row.locator(".source").text_content() == culprit.source
    assert "test_pytorch.py:" in culprit.source and culprit.source in terminal.screen(result)
    outer = page.locator("summary:has(.badge.inherits) .link").all_text_contents()
    assert outer[-1] == culprit.parent
