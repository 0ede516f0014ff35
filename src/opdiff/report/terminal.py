"""One screen that answers: the culprits first, then the coverage and the files."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping

from opdiff.core.messages import Language, Message, sentences, worded
from opdiff.core.result import Comparison, Coverage, Finding, Skip
from opdiff.core.series import Series
from opdiff.formats.notes import some
from opdiff.report.labels import label

_CULPRITS_SHOWN = 3
_NAMES_SHOWN = 4
_SLIGHT_LOSS = 0.01  # of the costliest layer's
_INDENT = "   "
_SKIPS: tuple[Skip, ...] = (  # the most telling first
    "damaged",
    "shape_mismatch",
    "no_reference",
    "unsupported",
    "not_dumped",
    "quantised",
    "internal",
    "constant",
)


def screen(result: Comparison, language: Language = "en") -> str:
    return "\n".join(worded(line, language) for line in _lines(result, language))


def series_screen(series: Series, language: Language = "en") -> str:
    return "\n".join(worded(line, language) for line in _series_lines(series, language))


def _series_lines(series: Series, language: Language) -> Iterator[str]:
    yield from (_verdict(series, language), "")
    folder = (
        os.path.join(os.path.dirname(series.files["json"]), series.first.folder)
        if series.first
        else ""
    )
    for rank, finding in enumerate(series.culprits[:_CULPRITS_SHOWN], 1):
        name = finding.remedy.file or ""
        yield from (*_culprit(rank, finding, {name: os.path.join(folder, name)}, language), "")
    verdicts = Counter(cell.verdict for cell in series.cells)
    counts = [Message("screen.pairs_with", count=n, verdict=x) for x, n in verdicts.items()]
    yield Message("screen.pairs", counts=counts)
    yield from (Message("screen.note", note=note) for note in series.notes)
    yield from (Message("screen.wrote", path=path) for path in series.files.values())


def _lines(result: Comparison, language: Language) -> Iterator[str]:
    yield _verdict(result, language)
    ops, tensors = result.op_table, result.tensor_table
    sources = {name: x for name, x in ops.values("name", "source") if x} if result.culprits else {}
    for rank, finding in enumerate(result.culprits[:_CULPRITS_SHOWN], 1):
        yield from ("", *_culprit(rank, finding, result.files, language))
        if source := sources.get(finding.op):
            yield _INDENT + worded(Message("screen.source", source=source), language)
    if rest := [label(x.op, x.originals) for x in result.culprits[_CULPRITS_SHOWN:]]:
        yield from ("", Message("screen.further_culprits", ops=some(rest, _NAMES_SHOWN)))
    yield ""
    yield from (each.words for each in result.outputs)
    if result.losses:
        yield Message("quantisation.costliest")
        least = _SLIGHT_LOSS * result.losses[0].cost
        shown = (x for x in result.losses[:_CULPRITS_SHOWN] if x.cost >= least)
        yield from (_INDENT + worded(loss.words, language) for loss in shown)
    names, originals = ops.columns["name"], ops.columns["originals"]
    if followers := [label(names[n], originals[n]) for n in ops.places("state", "inherits")]:
        yield Message("screen.followers", ops=some(followers, _NAMES_SHOWN))
    for each in result.excused[:_CULPRITS_SHOWN]:
        yield Message("screen.no_fault", op=each.op, title=each.title, evidence=each.evidence)
    damaged = dict.fromkeys(tensor.reason for tensor in tensors.where("skip", "damaged"))
    for reason in list(damaged)[:_CULPRITS_SHOWN]:
        if reason not in result.summary:
            yield Message("screen.damaged", reason=reason)
    for group in result.to_check[:_CULPRITS_SHOWN]:
        advice, count = group.remedy.advice, len(group.ops)
        yield (
            Message("unchecked.line", count=count, names=group.ops, advice=advice)
            if count
            else advice
        )
    yield from (Message("screen.note", note=note) for note in result.notes)
    if ran := result.device:
        counts = {"builds": ran.builds, "runs": ran.runs}
        yield Message("run.screen", device=ran.device, precision=ran.precision, **counts)
    yield _coverage(result.coverage)
    if lacking := next(tensors.where("skip", "no_reference"), None):
        yield Message("screen.example", tensor=lacking.name, reason=lacking.reason)
    yield from (Message("screen.wrote", path=path) for path in result.files.values())


def _verdict(result: Comparison | Series, language: Language) -> str:
    """Scripts read the verdict's word, so it is the same in every language."""
    summary = worded(result.summary, language)
    for first in result.culprits[:1]:  # its whole name follows, to be copied
        summary = summary.replace(first.op, label(first.op, first.originals))
    return Message("screen.verdict", verdict=result.verdict.upper(), summary=summary)


def _coverage(coverage: Coverage) -> str:
    counts = [
        Message("screen.rows", count=coverage.skipped[skip], why=Message(f"skip.{skip}"))
        for skip in _SKIPS
        if skip in coverage.skipped
    ]
    return sentences(
        Message("screen.compared", compared=coverage.compared, activations=coverage.activations),
        Message("screen.left_out", counts=counts) if counts else None,
    )


def _culprit(
    rank: int, finding: Finding, files: Mapping[str, str], language: Language
) -> Iterator[str]:
    kind = finding.op_type or Message("screen.operator")
    yield Message("screen.culprit", rank=rank, op=finding.op, type=kind, title=finding.title)
    yield from (_INDENT + worded(line, language) for line in _details(finding, files))


def _details(finding: Finding, files: Mapping[str, str]) -> Iterator[str]:
    if finding.originals not in ((), (finding.op,)):
        yield Message("screen.originals", nodes=some(finding.originals, _NAMES_SHOWN))
    yield Message("screen.evidence", evidence=finding.evidence)
    if finding.remedy.advice:
        yield Message("screen.remedy", advice=finding.remedy.advice)
    if flag := finding.remedy.flag:
        if name := finding.remedy.file:
            flag = flag.replace(name, shlex.quote(files.get(name, name)))
        yield Message("screen.flag", flag=flag)
