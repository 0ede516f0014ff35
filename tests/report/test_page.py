"""The page of one comparison, driven in Chromium."""

import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import opdiff
from opdiff.core.messages import worded
from opdiff.emulation import demo_network
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.planting import Fault
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.report import html_file
from tests.report.results import CULPRIT, HOSTILE, enlarged

ROWS = "table.tensors tbody tr"


def errors(page):
    return [float(x.rstrip("%")) for x in page.locator("td.error").all_text_contents() if x]


@pytest.mark.parametrize("width", [1280, 380])
@pytest.mark.parametrize(
    ("run", "word"),
    [("faulty", "Diverges"), ("healthy", "Agrees"), ("inconclusive", "Inconclusive")],
)
def test_the_verdict_leads_and_the_page_fits(request, visit, run, word, width):
    result = request.getfixturevalue(run)
    page = visit(result.files["html"], width=width)
    assert page.text_content(".verdict") == word
    assert " ".join(page.locator("h1, .rest").all_text_contents()) == result.summary
    coverage = result.coverage
    assert page.text_content(".coverage").startswith(
        f"{coverage.compared} / {coverage.activations}"
    )
    assert page.locator("#suspects").count() == (run == "faulty")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_culprit_is_shown_with_its_remedy_and_plots_and_can_be_copied(visit, faulty):
    page, finding = visit(faulty.files["html"]), faulty.culprits[0]
    assert finding.evidence in page.text_content(".finding")
    assert page.locator(".operator .chips code").all_text_contents() == ["conv2", "bn2", "relu2"]
    assert page.locator("#suspects canvas").count() == 4
    worst = faulty.tensor(finding.tensor).stats.worst_element
    assert page.text_content(".worst td") == str(list(worst.index)).replace(" ", "")
    page.click("text=Copy finding")
    page.focus("[type=search]")
    page.keyboard.press("ControlOrMeta+V")
    pasted = page.input_value("[type=search]")
    assert all(text in pasted for text in (CULPRIT, finding.evidence, finding.remedy.flag))


def test_selecting_in_one_view_selects_in_the_others_and_the_url(visit, expect, faulty):
    page = visit(faulty.files["html"])

    def assert_selected(name):
        expect(page.locator(".operator h3")).to_have_text(name)
        expect(page.locator(".node[aria-current=true] code")).to_have_text(name)
        assert set(page.locator("tr[aria-current=true] .link").all_text_contents()) == {name}
        assert page.url.endswith(f"#op={name}")

    picture = "document.querySelector('#curve canvas').toDataURL()"
    before = page.evaluate(picture)
    page.click(".node[title=pool]")
    assert_selected("pool")
    assert page.evaluate(picture) != before
    page.click(f"{ROWS} >> text=conv1relu1")
    assert_selected("conv1relu1")
    page.click("#curve .u-over", position={"x": 5, "y": 50})
    assert_selected("image")
    page.click(".tabs button >> nth=1")
    assert_selected(faulty.tensor(faulty.plots[1].tensor).op)
    page.click(".finding .link")
    assert_selected(CULPRIT)
    expect(page.locator(".tabs [aria-pressed=true] code")).to_have_text(CULPRIT)
    page.go_back()
    assert page.url == "about:blank"  # no selection is a step of the history
    page = visit(faulty.files["html"], "#op=tanh")
    assert_selected("tanh")


def test_dragging_zooms_the_curve_without_selecting(visit, faulty):
    page = visit(faulty.files["html"])
    curve = page.locator("#curve .u-over")
    curve.drag_to(curve, source_position={"x": 600, "y": 50}, target_position={"x": 900, "y": 50})
    assert "#" not in page.url
    curve.click(position={"x": 5, "y": 50})
    assert "#op=" in page.url and not page.url.endswith("image")


def test_the_table_sorts_searches_filters_and_pages(visit, faulty):
    page = visit(faulty.files["html"])
    measured = sorted(100 * x.error for x in faulty.tensors if x.stats)
    page.click("th.error button")
    assert errors(page) == pytest.approx(measured[::-1][:20], rel=0.01)
    page.click("[title='Next page']")
    assert errors(page) == pytest.approx(measured[::-1][20:40], rel=0.01)
    page.click("th.error button")
    assert errors(page) == pytest.approx(measured[:20], rel=0.01)

    page.fill("[type=search]", "BN2 output")  # an original node's name, in another case
    assert page.locator(f"{ROWS} .link").all_text_contents() == [CULPRIT]
    page.fill("[type=search]", "no such name")
    assert page.text_content(ROWS) == "No tensor matches."
    page.fill("[type=search]", "")
    page.click("button[value=diverges]")
    assert set(page.locator("td.status").all_text_contents()) == {"Diverges"}
    page.click("button[value=all]")
    page.check("[type=checkbox]")
    assert page.text_content(".pager span").endswith(f"of {len(faulty.tensors)}")


def test_the_table_says_why_a_tensor_was_not_compared(visit, inconclusive):
    page = visit(inconclusive.files["html"])
    page.click("button[value=not_compared]")
    reasons = [x.reason for x in inconclusive.tensors if x.skip not in (None, "constant")]
    assert reasons and page.locator("td.reason").all_text_contents() == reasons


def test_the_language_follows_the_browser_and_the_switch(visit, expect, faulty):
    page = visit(faulty.files["html"], "#op=pool", locale="zh-CN")
    assert page.get_attribute("html", "lang") == "zh-CN"
    assert worded(faulty.summary, "zh").startswith(page.text_content("h1"))
    assert page.text_content(".verdict") == "不一致"
    page.fill("[type=search]", "pool")
    page.click(".languages [value=en]")
    expect(page.locator("h1")).to_have_text(faulty.summary)
    assert page.text_content(".operator h3") == page.input_value("[type=search]") == "pool"
    page.reload()
    assert page.text_content(".verdict") == "Diverges"


def test_a_hostile_name_stays_text_everywhere(cli, visit, tmp_path):
    proto = demo_network.network().proto
    next(node for node in proto.graph.node if node.name == "pool").name = HOSTILE
    emulator = Emulator(OnnxModel(proto), {demo_network.INPUT: demo_network.picture()})
    emulator.write_run(tmp_path, [Fault("scale", HOSTILE)])
    out, junit = tmp_path / "out", tmp_path / "junit.xml"
    sources = [
        "-m",
        tmp_path / "npu",
        "--model",
        tmp_path / "model.onnx",
        "-f",
        tmp_path / "graph.json",
    ]
    assert f"1. {HOSTILE} " in cli("compare", *sources, "-out", out, "--junit", junit).out

    with next(out.glob("result_*.csv")).open(encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"'{HOSTILE}" in cells and not any(cell.startswith("=") for cell in cells)
    failed = ElementTree.parse(junit).findall(".//testcase[failure]")
    assert [case.get("name") for case in failed] == ["verdict", HOSTILE]

    for locale in ("en", "zh"):
        page = visit(out / "report.html", locale=locale)
        page.click(".finding .link")
        page.reload()  # now the name comes from the URL
        for place in ("h1", ".finding .link", ".operator h3", ".tabs", "tr[aria-current=true]"):
            assert HOSTILE in page.text_content(place)
        assert page.locator("img").count() == 0


@pytest.mark.parametrize(
    ("actual", "reference"),
    [
        (np.float32(1), np.float32(2)),
        (np.zeros(3), np.zeros(3)),
        (np.zeros(0), np.zeros(0)),
        (np.zeros(3), np.zeros(4)),
        (np.ones((2, 3)), np.zeros((2, 3))),
        (np.full((4, 4), np.nan), np.ones((4, 4))),
        (np.array([True, False]), np.array([True, True])),
        (np.array([1j, 2]), np.array([1, 2 + 0j])),
        (np.array([1e300, -1e300]), np.array([1.0, 2.0])),
        (np.array([2**62, 2**62 + 1]), np.array([2**62, 2**62])),
    ],
    ids=str,
)
def test_odd_tensors_draw_without_errors(visit, tmp_path, actual, reference):
    np.save(tmp_path / "a.npy", actual)
    np.save(tmp_path / "b.npy", reference)
    result = opdiff.compare(tmp_path / "a.npy", tmp_path / "b.npy", out=tmp_path)
    assert visit(result.files["html"]).locator(ROWS).count() == 1


def test_fifty_thousand_tensors_make_a_small_page_that_works(visit, faulty, tmp_path):
    path = tmp_path / "report.html"
    path.write_bytes(html_file.page(enlarged(faulty, 50_000)))
    assert path.stat().st_size < 15 << 20
    page = visit(path)
    page.fill("[type=search]", "layer_31337/")
    assert page.locator(ROWS).count() == 1


def test_the_chart_follows_the_windows_width(visit, expect, faulty):
    page = visit(faulty.files["html"])
    chart = page.locator(".uplot").first
    expect(chart).to_have_css("width", re.compile(r"^1\d{3}px"))
    page.set_viewport_size({"width": 400, "height": 900})
    expect(chart).to_have_css("width", re.compile(r"^3\d{2}px"))


@pytest.mark.parametrize("folded", ["", "hidden"])
def test_a_notebook_shows_a_working_page(visit, expect, faulty, tmp_path, folded):
    path = tmp_path / "cell.html"
    path.write_text(f"<meta charset=utf-8><div {folded}>{faulty._repr_html_()}</div>", "utf-8")
    page = visit(path)
    page.locator("div").evaluate("cell => cell.hidden = false")
    frame = page.frame_locator("iframe")
    frame.locator(".node[title=pool]").click()
    expect(frame.locator(".operator h3")).to_have_text("pool")


def test_the_page_forbids_requests_and_carries_the_licence(faulty):
    page = Path(faulty.files["html"]).read_text("utf-8")
    assert "content=\"default-src 'none'; script-src 'sha256-" in page
    assert (html_file.PAGE / "vendor/LICENSE").read_text("utf-8") in page
