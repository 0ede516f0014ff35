"""JUnit XML: a test case for the verdict, then one for each operator or each cell of a series."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from opdiff.core.graph import OUTPUT_TYPE
from opdiff.core.messages import Language, Message, worded
from opdiff.core.result import Comparison, Finding, Verdict
from opdiff.core.series import Series

_OUTCOMES: dict[Verdict, str] = {"agree": "", "diverge": "failure", "inconclusive": "error"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Case(NamedTuple):
    group: str
    name: str
    outcome: str = ""  # the element that says why it did not pass
    message: str = ""
    details: Sequence[str] = ()  # lines


def document(result: Comparison | Series, language: Language = "en") -> bytes:
    details = [line for finding in result.culprits for line in (*_diagnosis(finding), "")]
    details += [line for note in result.notes for line in (note, "")]
    cases = [Case("opdiff", "verdict", _OUTCOMES[result.verdict], result.summary, details[:-1])]
    cases += _cells(result) if isinstance(result, Series) else _operators(result)
    counts = Counter(case.outcome for case in cases)
    totals = {"tests": len(cases), "failures": counts["failure"], "errors": counts["error"]}
    head = {"name": "opdiff", **{name: str(count) for name, count in totals.items()}}
    root = ElementTree.Element("testsuites", head)
    suite = ElementTree.SubElement(root, "testsuite", head, skipped=str(counts["skipped"]))
    for case in cases:
        element = ElementTree.SubElement(suite, "testcase", classname=case.group, name=case.name)
        if case.outcome:
            why = ElementTree.SubElement(
                element, case.outcome, message=worded(case.message, language)
            )
            why.text = "\n".join(worded(line, language) for line in case.details)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    text = _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()


def _operators(result: Comparison) -> Iterator[Case]:
    """Only culprits fail, so that one fault is not reported by all that follows it."""
    culprits = {finding.op: finding for finding in reversed(result.culprits)}
    gaps = {x.op: x.reason for x in result.tensors if x.skip not in (None, "constant")}
    inherits = Message("screen.inherits")
    for op in result.ops:
        case = Case("opdiff.operators", op.name)
        if finding := culprits.get(op.name):
            yield case._replace(
                outcome="failure", message=finding.title, details=_diagnosis(finding)
            )
        elif op.state == "inherits":
            yield case._replace(outcome="skipped", message=inherits)
        elif op.state != "not_compared":
            yield case
        elif op.name in gaps and op.type != OUTPUT_TYPE:  # which only hands results to the host
            yield case._replace(outcome="skipped", message=gaps[op.name])


def _cells(series: Series) -> Iterator[Case]:
    for cell in series.cells:
        name = f"{cell.graph} step {cell.step} rank {cell.rank}"
        yield Case("opdiff.steps", name, _OUTCOMES[cell.verdict], cell.summary, [cell.folder])


def _diagnosis(finding: Finding) -> list[str]:
    lines = [
        Message("screen.finding", op=finding.op, title=finding.title),
        finding.evidence,
        finding.remedy.advice,
    ]
    if finding.remedy.flag:
        lines.append(Message("screen.flag", flag=finding.remedy.flag))
    return list(filter(None, lines))
