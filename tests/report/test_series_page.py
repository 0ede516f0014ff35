"""The page of step against rank."""

import shutil
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from opdiff.api.report import load_report, rebuild_report
from opdiff.core.errors import OpdiffError
from opdiff.core.options import Options
from opdiff.core.result import Moment
from opdiff.core.series import NOT_FINITE
from opdiff.report import notebook
from opdiff.report.writing import write_series, write_whole
from tests.report.results import CULPRIT, HOSTILE, series


@pytest.fixture
def small(faulty, tmp_path):
    written = write_series(series(faulty, 8, 20, 12), tmp_path, Options(junit=tmp_path / "j.xml"))
    (tmp_path / written.first.folder).mkdir(parents=True)
    shutil.copy(faulty.files["html"], tmp_path / written.first.folder)
    return written


def test_every_cell_is_drawn_and_leads_to_its_report(visit, expect, small):
    page = visit(small.files["html"], "#lang=zh")
    expect(page.locator(".cell")).to_have_count(160)
    assert page.locator(".cell.diverge").count() == 8
    assert page.get_attribute(".cell.inconclusive", "href") is None
    assert page.text_content(".graph summary code") == HOSTILE
    page.click(".cell.first")
    expect(page.locator(".operator h3")).to_have_text(CULPRIT)
    assert page.url.endswith("/step12/rank1/report.html#lang=zh")


def test_a_long_series_opens_where_the_runs_part_and_reaches_every_step(
    visit, expect, faulty, tmp_path
):
    written = write_series(series(faulty, 64, 1000, 600), tmp_path, Options())
    page = visit(written.files["html"], width=600)
    expect(page.locator(".cell.first")).to_have_attribute(
        "aria-label", "Step 600, rank 1: Diverges"
    )
    page.press(".overview input", "End")
    assert page.locator(".cell").last.get_attribute("aria-label") == "Step 999, rank 63: Agrees"
    assert page.evaluate("document.documentElement.scrollWidth") <= 600


def test_both_ways_back_from_a_pair_come_to_the_same_steps(visit, expect, faulty, tmp_path):
    written = write_series(series(faulty, 2, 1000, 600), tmp_path, Options())
    (folder := tmp_path / written.cells[-1].folder).mkdir(parents=True)
    write_whole(faulty.changed(moment=Moment(999, HOSTILE, 1)), folder)
    page = visit(written.files["html"], width=600)
    page.press(".overview input", "End")
    for go_back in (page.go_back, lambda: page.click(".moment a")):
        page.locator(".cell").last.click()
        expect(page.locator(".moment b")).to_have_text("Step 999, rank 1")
        go_back()
        expect(page.locator(".grid thead th").last).to_contain_text("999")


def test_the_curve_tells_each_steps_error_and_nan_is_no_number(visit, expect, faulty, tmp_path):
    made = series(faulty, 2, 20, 12)
    last = replace(made.cells[-1], error=NOT_FINITE, typical_error=NOT_FINITE)
    written = write_series(replace(made, cells=(*made.cells[:-1], last)), tmp_path, Options())
    page = visit(written.files["html"])
    curve = page.locator(".curve .u-over")
    for share, error in ((0.1, "0.01%"), (0.8, "10%"), (0.999, "NaN / ∞")):
        curve.hover(position={"x": share * curve.bounding_box()["width"], "y": 50})
        expect(page.locator(".tooltip dd").first).to_have_text(error)


def test_a_series_is_loaded_and_rebuilt_elsewhere_with_working_links(
    visit, expect, small, tmp_path
):
    assert load_report(tmp_path) == small
    page = visit(rebuild_report(tmp_path, tmp_path / "elsewhere").files["html"])
    page.click("text=Open its report")
    expect(page.locator(".operator h3")).to_have_text(CULPRIT)
    with pytest.raises(OpdiffError, match="one step and rank"):
        rebuild_report(tmp_path, model_explorer=tmp_path / "nodes.json")


def test_junit_has_a_case_for_each_cell(small):
    suite = ElementTree.parse(small.files["junit"]).find("testsuite")
    assert [suite.get(x) for x in ("tests", "failures", "errors")] == ["161", "9", "1"]


def test_a_data_frame_has_a_row_for_each_cell(small):
    frame = notebook.frame(small, "polars")
    assert frame.filter(verdict="diverge")["step"].to_list() == list(range(12, 20))
