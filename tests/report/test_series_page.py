"""The page of step against rank."""

import shutil
from xml.etree import ElementTree

import pytest

from opdiff.api.report import load_report, rebuild_report
from opdiff.core.errors import OpdiffError
from opdiff.core.options import Options
from opdiff.report import notebook
from opdiff.report.writing import write_series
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
