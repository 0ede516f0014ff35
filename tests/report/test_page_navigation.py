"""Finding one's way in the page: links, searches, history, and the way back to a series."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import opdiff
from opdiff.report import html_file, terminal
from opdiff.report.labels import label
from tests.engine.test_other_systems import VALUES, dump
from tests.report.results import CULPRIT

FUSED = "conv3add3relu3"
NODES = tuple(f"/model/layer1.0/{name}" for name in ("conv/Conv", "bn/BatchNorm", "act/Relu"))


def test_a_link_and_a_search_hit_bring_their_operator_into_view(visit, expect, faulty):
    page = visit(faulty.files["html"], f"#op={FUSED}")
    heading = page.locator(".operator h3")
    expect(heading).to_have_text(FUSED)
    expect(heading).to_be_in_viewport()
    page.fill("[type=search]", "conv1relu1")
    page.click("table.tensors tbody tr")
    expect(heading).to_have_text("conv1relu1")
    expect(heading).to_be_in_viewport()
    page.evaluate("scrollTo(0, 0); location.hash = 'op=pool'")  # as typed in the address bar
    expect(heading).to_be_in_viewport()


def test_an_original_an_unknown_and_a_removed_name_each_say_what_they_are(visit, expect, faulty):
    page = visit(faulty.files["html"], "#op=bn3")
    notice = page.locator("#dataflow .notice")
    expect(notice).to_have_text(f"bn3 was compiled into {FUSED}.")
    assert page.text_content(".operator h3") == FUSED
    for name, words in (
        ("nonesuch", "is named nonesuch"),
        ("flatten", "removed or folded flatten"),
    ):
        page.evaluate(f"location.hash = 'op={name}'")
        expect(notice).to_contain_text(words)
        assert page.locator(".operator h3, tr[aria-current=true]").count() == 0
    page.fill("[type=search]", "FLAT")
    assert "removed or folded flatten" in page.text_content("#tensors .notice")


@pytest.mark.parametrize("chart", ["curve", "floors"])
def test_a_double_click_resets_the_zoom_and_keeps_the_selection(visit, expect, faulty, chart):
    page = visit(faulty.files["html"], "#op=pool")
    plot = page.locator(f"#{chart} .u-over")
    spans = "[...charts.values()].slice(0, 2).map(({scales: {x}}) => x.max - x.min)"
    whole = page.evaluate(spans)
    plot.drag_to(plot, source_position={"x": 600, "y": 50}, target_position={"x": 900, "y": 50})
    assert all(span < whole[0] / 2 for span in page.evaluate(spans))
    plot.dblclick(position={"x": 700, "y": 50})
    expect(page.locator(".operator h3")).to_have_text("pool")
    assert page.evaluate(spans) == whole and page.url.endswith("#op=pool")


def test_a_steps_report_names_its_place_and_leads_back(visit, expect, tmp_path, monkeypatch):
    monkeypatch.setattr("opdiff.pipeline.series.MOST_PAGES", 1)
    for step in (0, 1):
        dump(tmp_path / f"a/step{step}/rank3", values=VALUES * (1 + step))
        dump(tmp_path / f"r/step{step}/rank3")
    series = opdiff.compare_series(tmp_path / "a", tmp_path / "r", out := tmp_path / "out")
    page = visit(series.files["html"])
    page.click(".cell.first")
    expect(page.locator(".moment b")).to_have_text("Step 1, rank 3")
    page.click(".finding .link")
    page.click(".languages [value=zh]")
    page.go_back()
    page.click(".cell.agree")
    assert page.text_content(".offer code") == f"opdiff report './{series.cells[0].folder}'"
    opdiff.rebuild_report(out / series.cells[0].folder)
    page.click(".offer a")
    expect(page.locator(".moment b")).to_have_text("Step 0, rank 3")
    page.click(".moment a")
    expect(page.locator(".cell")).to_have_count(2)
    alone = visit(shutil.copy(out / series.first.folder / "report.html", tmp_path))
    assert alone.text_content(".moment") == "Step 1, rank 3"


def test_an_overflows_heat_map_has_shades_a_scale_and_ticks(visit, tmp_path):
    reference = np.ones((1, 16, 32, 32), np.float32)
    counts = np.arange(32).reshape(32, 1) // 4  # of the 16 channels, from 1 to 8 overflow
    np.save(tmp_path / "a.npy", np.where(np.arange(16)[:, None, None] <= counts, np.inf, reference))
    np.save(tmp_path / "b.npy", reference)
    page = visit(opdiff.compare(tmp_path / "a.npy", tmp_path / "b.npy", out=tmp_path).files["html"])
    pixels = (
        "c => new Set(new Uint32Array(c.getContext('2d').getImageData(0,0,32,32).data.buffer)).size"
    )
    assert page.locator(".heat canvas").evaluate(pixels) == 8
    assert page.locator(".ramp").all_text_contents() == ["50%0NaN / ∞"]
    assert "NaN or inf on one side only" in page.text_content("#suspects figcaption")
    assert page.locator(".down .tick").all_text_contents() == [str(n) for n in range(0, 32, 5)]


@pytest.mark.parametrize(
    ("name", "nodes", "shown"),
    [
        ("".join(NODES), NODES, f"{NODES[0]} … {NODES[2]}"),
        ("".join(NODES), NODES[::-1], f"{NODES[0]} … {NODES[2]}"),
        ("".join(NODES[:2]), NODES[:2], "".join(NODES[:2])),
        ("PartitionedCall_" + "x" * 40, NODES, "PartitionedCall_" + "x" * 40),
        (FUSED, ("conv3", "add3", "relu3"), FUSED),
    ],
)
def test_only_a_long_name_that_joins_its_nodes_is_shortened(name, nodes, shown):
    assert label(name, nodes) == shown


def test_a_long_fused_name_is_short_in_the_page_and_the_headline(visit, faulty, tmp_path):
    name, short = "".join(NODES), f"{NODES[0]} … {NODES[2]}"
    stored = opdiff.load_report(faulty.files["json"])
    text = html_file.json_file.encode(stored).decode().replace(CULPRIT, name)
    (tmp_path / "report.json").write_text(text, "utf-8")
    result = opdiff.load_report(tmp_path)
    ops = tuple(replace(op, originals=NODES) if op.name == name else op for op in result.ops)
    result = replace(result, ops=ops, culprits=(replace(result.culprits[0], originals=NODES),))
    (tmp_path / "report.html").write_bytes(html_file.page(result))
    page = visit(tmp_path / "report.html")
    for place in ("h1", ".finding .link", ".operator h3", ".tabs", "tr[aria-current=true]"):
        assert short in page.text_content(place)
    headline, _, culprit, *_ = terminal.screen(result).splitlines()
    assert short in headline and name in culprit
