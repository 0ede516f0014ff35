"""report.json, and what pipelines and notebooks make of a result."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from opdiff.api.report import load_report
from opdiff.report import json_file, junit
from opdiff.testing import assert_agrees
from tests.report.results import CULPRIT, HOSTILE, compared, emulator, enlarged
from tests.support import extra

FIRST_FORMAT = Path(__file__).with_name("format_1.json")


def test_the_page_is_rebuilt_whole_from_report_json_alone(cli, faulty, tmp_path):
    assert load_report(shutil.copy(faulty.files["json"], tmp_path)) == faulty
    assert cli("report", tmp_path / "report.json").code == 0
    assert (tmp_path / "report.html").read_bytes() == Path(faulty.files["html"]).read_bytes()


def test_a_report_of_the_first_format_still_opens(cli, visit, tmp_path):
    assert cli("report", FIRST_FORMAT, "-out", tmp_path).code == 0
    page = visit(tmp_path / "format_1.html")
    assert page.text_content(".finding h3") == "A wrong channel"
    assert page.locator("#suspects figure").count() == 5


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "is not JSON"),
        (lambda text: "[]", "has no format_version"),
        (lambda text: text.replace('"format_version":1', '"format_version":99'), "newer opdiff"),
        (lambda text: text.replace('"verdict":"diverge"', '"verdict":"fine"'), "is damaged"),
        (lambda text: text.replace('"verdict":"diverge"', '"verdict":null'), "is damaged"),
        (lambda text: text.replace('"name":"pool"', '"name":"x"'), "no operator is named pool"),
    ],
)
def test_a_spoiled_report_is_refused_by_name(cli, faulty, tmp_path, spoil, message):
    path = tmp_path / "report.json"
    path.write_text(spoil(Path(faulty.files["json"]).read_text("utf-8")), "utf-8")
    done = cli("report", path)
    assert done.code == 2 and message in done.err and str(path) in done.err
    assert list(tmp_path.iterdir()) == [path]


def test_junit_fails_only_the_verdict_and_the_culprit_and_needs_no_folder(faulty_run, tmp_path):
    result = compared(faulty_run, out=None, junit=tmp_path / "new" / "junit.xml")
    suite = ElementTree.parse(result.files["junit"]).find("testsuite")
    assert [x.get("name") for x in suite.findall("testcase[failure]")] == ["verdict", CULPRIT]
    assert result.culprits[0].evidence in suite.find(f"testcase[@name='{CULPRIT}']/failure").text
    counts = [len(suite.findall(path)) for path in ("testcase", "*/failure", "*/skipped")]
    assert [int(suite.get(name)) for name in ("tests", "failures", "skipped")] == counts


def test_junit_passes_a_healthy_run_but_not_an_inconclusive_one(healthy, inconclusive):
    assert not ElementTree.fromstring(junit.document(healthy)).findall(".//testcase/*")
    error = ElementTree.fromstring(junit.document(inconclusive)).find(".//error")
    assert error.get("message") == inconclusive.summary


def test_junit_stays_xml_whatever_a_name_holds(faulty):
    document = junit.document(replace(faulty, summary="a\x00\x1b\udcff]]>中"))
    failure = ElementTree.fromstring(document).find(".//failure")
    assert failure.get("message") == r"a\x00\x1b\udcff]]>中"


def test_a_folder_named_as_the_junit_file_is_left_alone(cli, faulty, tmp_path):
    done = cli("report", faulty.files["json"], "--junit", tmp_path)
    assert done.code == 2 and "is a folder" in done.err and tmp_path.is_dir()


def test_model_explorer_data_is_keyed_by_the_models_nodes(cli, faulty, tmp_path):
    cli("report", faulty.files["json"], "--model-explorer", tmp_path / "nodes.json")
    results = json.loads((tmp_path / "nodes.json").read_text("utf-8"))["results"]
    nodes = emulator().model.proto.graph.node
    assert {node.name for node in nodes if node.op_type != "Reshape"} <= results.keys()
    error = faulty.tensor(f"{CULPRIT}:output:0").stats.relative_error
    assert results["bn2"] == {"value": pytest.approx(error, rel=0.01), "bgColor": "#d12f3a"}
    assert results["pool"]["bgColor"] != results["tanh"]["bgColor"]


def test_assert_agrees_fails_with_the_diagnosis(faulty_run, faulty, healthy, inconclusive):
    with pytest.raises(AssertionError, match=f"(?s)DIVERGE.*{CULPRIT}.*Evidence.*Remedy"):
        assert_agrees(faulty_run / "npu", faulty_run / "reference", graph=faulty.graph)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        assert_agrees(inconclusive)
    with pytest.raises(TypeError):
        assert_agrees(healthy, tolerance=0)
    assert assert_agrees(healthy.actual, healthy.reference, healthy.graph) == healthy


@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_a_data_frame_has_a_row_of_numbers_for_each_tensor(faulty, library):
    extra(library)
    frame = faulty.to_frame(library)
    assert list(frame["name"]) == [x.name for x in faulty.tensors]
    assert frame["error"].max() == max(x.stats.relative_error for x in faulty.tensors if x.stats)


def test_a_notebook_gets_text_as_text_and_no_huge_page(faulty):
    assert "<img" not in replace(faulty, summary=HOSTILE)._repr_html_()
    assert len(enlarged(faulty, 20_000)._repr_html_()) < 1000


def test_long_lists_are_written_in_small_parts_that_make_the_same_file(faulty, monkeypatch):
    result = enlarged(faulty, 2000)
    parts = list(json_file.pieces(result))
    monkeypatch.setattr(json_file, "_TOGETHER", 2000)
    assert b"".join(parts) == (whole := json_file.encode(result))
    assert max(map(len, parts)) < len(whole) / 10
    assert len(json.loads(whole)["tensors"]) == 2000
