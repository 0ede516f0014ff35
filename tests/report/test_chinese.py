"""A result's messages reach report.json, the page and the terminal in both languages."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from opdiff import compare, load_report
from opdiff.core.graph import Port
from opdiff.core.messages import Message, sentences, worded
from opdiff.emulation.planting import Fault
from opdiff.formats.graphs import read_graph
from opdiff.remedies.advice import CAUSES, with_remedies
from opdiff.report import html_file, json_file, junit, notebook, terminal
from tests.emulation.networks import DEMO_KINDS
from tests.report.results import CULPRIT, TAIL, compared, emulator, enlarged, series

LABELS = json.loads((html_file.PAGE / "zh.json").read_text("utf-8"))
NOT_DUMPED = Message("pairing.not_dumped")
LACKING = Message("pairing.no_reference", origin=Port("a.b", 0))
SUMMARY = sentences(LACKING, NOT_DUMPED)


@pytest.fixture
def reopen(tmp_path):
    def through_a_file(result, edit=lambda document: None):
        document = json.loads(json_file.encode(result), parse_constant=pytest.fail)
        edit(document)
        (tmp_path / "report.json").write_text(json.dumps(document))
        return load_report(tmp_path / "report.json")

    return through_a_file


def test_the_labels_are_those_of_the_scripts():
    scripts = "".join(path.read_text("utf-8") for path in html_file.PAGE.glob("*.js"))
    assert set(re.findall(r'\bt\(\s*"([^"]+)"', scripts)) == LABELS.keys()
    for english, chinese in LABELS.items():
        assert sorted(re.findall("{.*?}", english)) == sorted(re.findall("{.*?}", chinese))


@pytest.mark.parametrize(
    "peak", [math.inf, -math.inf, math.nan, np.float32(1.5), np.int64(7), np.float64(0.1), 10**30]
)
def test_any_value_is_stored(reopen, healthy, peak):
    role = sentences(Message("core.names", names=(Path("训练/a"), np.int8(1), NOT_DUMPED)), "x")
    note = Message("emulation.too_large", role=role, peak=peak, precision=np.dtype("f2"), largest=1)
    (back,) = reopen(replace(healthy, notes=(note,))).notes
    assert (back, back.code, repr(back.values)) == (note, note.code, repr(note.values))
    assert worded(back, "zh") == worded(note, "zh") and "该算子未 dump" in worded(back, "zh")


def test_the_documented_keys_stay_english_and_shared_reasons_are_stored_once(reopen, faulty):
    large = enlarged(faulty, 500)
    rows = [replace(x, reason=Message("pairing.not_dumped")) for x in large.tensors]
    result = replace(large, summary=SUMMARY, tensors=tuple(rows))
    document = json.loads(json_file.encode(result))
    assert document["summary"] == "No reference for a.b:0. This operator was not dumped."
    stored = {NOT_DUMPED: {"code": "pairing.not_dumped", "values": {}}}
    assert document["messages"]["tensors.reason"] == stored
    assert {x.reason.code for x in reopen(result).tensors} == {"pairing.not_dumped"}


def test_a_name_that_reads_like_a_message_stays_a_name(reopen, faulty):
    finding = replace(faulty.culprits[0], op_type="corrupt", title=Message("formats.corrupt"))
    (back,) = reopen(replace(faulty, culprits=(finding,))).culprits
    assert (worded(back.op_type, "zh"), worded(back.title, "zh")) == ("corrupt", "已损坏")


def test_a_series_keeps_the_messages_of_its_cells(reopen, faulty):
    back = reopen(series(replace(faulty, summary=SUMMARY), 2, 3, 1))
    assert worded(back.first.summary, "zh") == worded(back.cells[-1].summary, "zh") != SUMMARY


@pytest.mark.parametrize(
    "entry",
    [
        {"code": "pairing.retired", "values": {}},
        {"code": "retired.topic", "values": {}},
        {"code": "pairing.no_reference", "values": {}},
        {"code": "pairing.no_reference", "values": {"origin": "a", "since_dropped": 1}},
        {"code": "pairing.no_reference", "values": {"origin": {"code": "a.b", "values": {}}}},
        {"code": "formats.header_cut", "values": {"size": "no longer text"}},
        {"code": "sentences", "values": {"parts": 1}},
        {"of": "a later form"},
        None,
    ],
)
def test_a_message_that_no_longer_fits_keeps_its_english(reopen, healthy, entry):
    back = reopen(
        replace(healthy, summary=LACKING),
        lambda document: document["messages"]["summary"].update({LACKING: entry}),
    )
    assert worded(back.summary, "zh") == "No reference for a.b:0."


def test_a_reworded_message_keeps_the_english_that_was_stored(reopen, healthy):
    def as_an_earlier_release_wrote(document):
        (entry,) = document["messages"]["summary"].values()
        document["summary"], document["messages"]["summary"] = "Old.", {"Old.": entry}

    summary = reopen(replace(healthy, summary=LACKING), as_an_earlier_release_wrote).summary
    assert (summary, worded(summary, "zh")) == ("Old.", "没有 a.b:0 的标杆。")


def test_a_file_name_that_is_not_utf8_loses_no_message(reopen, healthy):
    result = replace(healthy, notes=(Message("pairing.no_tensor", path="a\udcff"),))
    assert worded(reopen(result).notes[0], "zh") == "a?：不含任何张量。"
    assert "a?：不含任何张量。" in html_file.page(result).decode()


def test_the_page_words_messages_and_leaves_other_text(visit, expect, healthy, tmp_path):
    result = replace(healthy, summary=SUMMARY, notes=(NOT_DUMPED, str(NOT_DUMPED)))
    (tmp_path / "page.html").write_bytes(html_file.page(result))
    page = visit(tmp_path / "page.html", locale="zh-CN")
    assert page.text_content("h1") == "没有 a.b:0 的标杆。"
    assert page.text_content(".rest") == "该算子未 dump。"
    assert page.locator(".notes li").all_text_contents() == ["该算子未 dump。", NOT_DUMPED]
    page.click(".languages [value=en]")
    expect(page.locator("h1")).to_have_text(LACKING)
    assert page.text_content(".rest") == NOT_DUMPED


@pytest.mark.parametrize("kept", [0, 20, -100])
def test_a_damaged_dump_is_explained_in_chinese(tmp_path, kept):
    emulator().write_run(tmp_path)
    dump = next(tmp_path.glob("npu/**/*.pool.*"))
    dump.write_bytes(dump.read_bytes()[:kept])
    result = load_report(compared(tmp_path).files["json"])
    reasons = [worded(x.reason, "zh") for x in result.tensors if x.skip == "damaged"]
    assert reasons and all("不完整" in x and not re.search("[a-z]+ [a-z]+ ", x) for x in reasons)


def test_the_other_views_take_a_language(faulty):
    result = replace(faulty, summary=SUMMARY)
    chinese = "没有 a.b:0 的标杆。该算子未 dump。"
    screen = terminal.screen(result, "zh")
    assert screen.startswith(f"DIVERGE: {chinese}\n") and "\n   证据：" in screen
    assert chinese in junit.document(result, "zh").decode()
    assert notebook.shown(result, "zh").startswith(f"<p><b>DIVERGE</b>: {chinese}")
    steps = replace(series(result, 2, 3, 1), files={"json": "out/report.json"})
    assert "已写入 out/report.json" in terminal.series_screen(steps, "zh")


def untranslated(texts):
    """Those with no Chinese, or with English words left in a value."""
    chinese = {worded(text, "zh") for text in texts if text}
    return [
        text
        for text in chinese
        if not re.search("[\u4e00-\u9fff]", text) or re.search(r"\b[a-z]+ [a-z]+ [a-z]+\b", text)
    ]


def texts_of(result):
    yield from (result.summary, *result.notes, *(x.reason for x in result.tensors))
    for finding in (*result.culprits, *result.excused):
        yield from (finding.title, finding.evidence, finding.remedy.advice)


@pytest.mark.parametrize("cause", CAUSES)
def test_every_cause_has_a_title_and_advice_in_both_languages(faulty, cause):
    (finding,) = with_remedies([replace(faulty.culprits[0], cause=cause)], read_graph(faulty.graph))
    texts = Message(f"cause.{cause}"), finding.remedy.advice
    assert all(text and text.isascii() for text in texts) and untranslated(texts) == []


@pytest.mark.parametrize("kind", DEMO_KINDS)
def test_what_emulated_faults_produce_is_translated(tmp_path, kind):
    for variant, places in emulator().places(kind).items():
        op = "conv2" if CULPRIT in [place.op.name for place in places] else None  # a large one
        emulator().write_run(run := tmp_path / f"run-{variant}", [Fault(kind, op, variant=variant)])
        for model in (None, run / "model.onnx"):
            result = compared(run, out=None, model=model)
            assert result.culprits and untranslated(texts_of(result)) == []


def test_what_incomplete_runs_produce_is_translated(healthy, inconclusive, tmp_path):
    results = [healthy, inconclusive, compare(healthy.actual, healthy.reference)]
    emulator().write_run(tmp_path, [TAIL], "output", ["pool", "upsample"])
    results.append(compared(tmp_path))
    emulator(int8=True).write_run(tmp_path)
    results.append(compared(tmp_path))
    dump = next(tmp_path.glob("npu/**/*.pool.*"))
    dump.write_bytes(dump.read_bytes()[:-100])
    results.append(compared(tmp_path))
    assert untranslated(text for result in results for text in texts_of(result)) == []
