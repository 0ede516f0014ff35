"""The way through for `opdiff.check`: the operators that look wrong become two small recordings."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from opdiff.core import thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import BY_NAME
from opdiff.core.files import output_folder, vacated
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.optypes import Trait
from opdiff.core.result import (
    Certainty,
    Comparison,
    Coverage,
    Finding,
    OpResult,
    Remedy,
    ToCheck,
    Verdict,
)
from opdiff.diagnosis.plots import with_plots
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.diagnosis.torch_check import Checked, Checker, Suspect
from opdiff.engine.workers import Workers
from opdiff.formats import calls
from opdiff.formats.recording import Recording, recording
from opdiff.formats.runs import read_run
from opdiff.frameworks import torch_npu_ops, torch_reproducer
from opdiff.frameworks import torch_values as values
from opdiff.pairing.measuring import measure_rows
from opdiff.pairing.planning import plan_comparison
from opdiff.pipeline.diagnosing import diagnose
from opdiff.replay.program import Program
from opdiff.replay.protocol import Site
from opdiff.replay.runners.pytorch import kernels
from opdiff.replay.runners.pytorch.on_cpu import CpuCall, replay_of

_SIDES = ("actual", "reference")


class SavedSuspects:
    """Each waits on disk, in its reproducer, and is replayed from there."""

    def __init__(self, out: Path | None, closing: ExitStack) -> None:
        self._out, self._closing = out, closing
        self.reproducers: dict[str, Path] = {}
        self.departures: dict[str, str] = {}  # their causes
        self._calls: dict[str, Callable[[], CpuCall]] = {}
        self._worst: dict[Port, Box | None] = {}

    @cached_property
    def folder(self) -> Path:
        return output_folder(
            vacated(self._out / "operators")
            if self._out
            else tempfile.mkdtemp(prefix="opdiff-check-")
        )

    @cached_property
    def _recordings(self) -> list[Recording]:
        opened = [
            self._closing.enter_context(recording(self.folder / side, calls.FRAMEWORK, ""))
            for side in _SIDES
        ]
        for each in opened:
            self._closing.callback(partial(self._list_results, each))
        return opened

    def _list_results(self, side: Recording) -> None:
        side.add_results(list(self._worst))

    def keep(self, suspect: Suspect) -> None:
        (name, kind, place, *_), function, call = suspect.checked, suspect.function, suspect.call
        folder = output_folder(self.folder / str(len(self.reproducers) + 1))
        args, kwargs = values.with_tensors(suspect.arguments, lambda x: x.clone())
        changed = kernels.written(function, args, kwargs)
        given = enumerate(values.tensors_in((args, kwargs)))
        content = {
            "args": args,
            "kwargs": kwargs,
            "layouts": suspect.layouts,
            "written": [k for k, x in given if any(x is each for each in changed)],
            "actual": [x.clone() for x in suspect.actual],
            "expected": call.results()[: len(suspect.actual)],
        }
        torch_reproducer.write(folder, function, content)
        for side, results in zip(self._recordings, (suspect.actual, call.results()), strict=True):
            outputs = {}
            for slot in suspect.wrong:
                array, stored = call.comparable(results[slot]), values.dtype_of(results[slot])
                dtype = stored if stored and stored.kind == "float" else BY_NAME[array.dtype.name]
                outputs[slot] = side.save_bytes(name, slot, dtype, array.shape, dtype.encode(array))
            side.add(name, kind, outputs, facts={"parent": place.module, "source": place.source})
        load = partial(torch_reproducer.arguments_in, folder)
        self._calls[name] = partial(CpuCall, function, suspect.reference, load)
        self.reproducers[name] = folder / torch_reproducer.SCRIPT
        if suspect.departure:
            self.departures[name] = suspect.departure
        self._worst |= {Port(name, slot): box for slot, box in suspect.wrong.items()}

    def replays(self, site: Site) -> Iterator[Program]:
        call, worst = self._calls[site.op.name](), self._worst[Port(site.op.name, site.slot)]
        yield replay_of(call, site.slot, site.result.actual.shape, worst)

    def traits_of(self, op: Op, slot: int) -> Trait:
        return Trait.NONE

    def differentiated(self, op: Op) -> list[str]:
        return []


@contextmanager
def checking(
    out: Path | None, most: int | None, references: Mapping[str, Callable[..., Any]]
) -> Iterator[Callable[[], Comparison]]:
    """Yields what gives the result, once the block has ended."""
    with ExitStack() as closing:
        suspects = SavedSuspects(out, closing)
        checker = Checker(most, torch_npu_ops.CPU_FORMS | dict(references), suspects.keep)
        with checker.places.following(), checker:
            yield partial(_result, checker, suspects)


def _result(checker: Checker, suspects: SavedSuspects) -> Comparison:
    checked = checker.checked
    found = _diagnosed(suspects) if suspects.reproducers else None
    ops = _listed(checked, found)
    replayed = sum(op.check != "unchecked" for op in ops)
    sizes = sorted(filter(None, (x.evidence.smallest_fault for x in checked if x.check == "sound")))
    certainty = Certainty(
        checked={"operator": replayed},
        unchecked=len(ops) - replayed,
        sampled=0,
        smallest_fault=sizes[len(sizes) // 2] if sizes else None,
        smallest_fault_anywhere=sizes[-1] if sizes else None,
        unseen=(),
    )
    coverage = Coverage(len(ops), replayed, {})
    if found is None or found.verdict == "agree":
        verdict, summary = _without_culprits(checker, replayed)
        excused = found.excused if found else ()
        found = Comparison(verdict, summary, (), excused, (), coverage, "", "", None, (), ())
    culprits = tuple(_with_reproducer(_named(x, suspects), suspects) for x in found.culprits)
    if culprits and (first := culprits[0]).op in suspects.departures:
        headline = Message("verdict.diverges", op=first.op, title=first.title)
        others = Message("verdict.further", count=len(culprits) - 1) if culprits[1:] else ""
        found = replace(found, summary=sentences(headline, others))
    tensors = tuple(x for x in found.tensors if x.op in suspects.reproducers)
    found = replace(found, culprits=culprits, notes=tuple(_notes(checker)), tensors=tensors)
    return replace(found, ops=ops, certainty=certainty, coverage=coverage, to_check=_to_check(ops))


def _to_check(ops: Sequence[OpResult]) -> tuple[ToCheck, ...]:
    if not (unchecked := [op for op in ops if op.check == "unchecked"]):
        return ()
    advice = Message("check.unchecked", names=list(dict.fromkeys(op.type for op in unchecked)))
    return (ToCheck(Remedy(advice), tuple(op.name for op in unchecked)),)


def _without_culprits(checker: Checker, replayed: int) -> tuple[Verdict, Message]:
    if not replayed:
        return "inconclusive", Message("check.nothing")
    share, kinds = checker.unchecked_work()
    if share > thresholds.UNCHECKED_WORK:
        return "inconclusive", Message("check.in_part", count=replayed, share=share, names=kinds)
    return "agree", Message("check.agrees", count=replayed)


def _diagnosed(suspects: SavedSuspects) -> Comparison:
    actual, reference = (read_run(suspects.folder / side) for side in _SIDES)
    plan = plan_comparison(actual, reference, Options()).plan
    outcomes, runs = measure_rows(plan.rows, Workers(), None), (actual, reference)
    settings = Settings("float32")  # no guess at a hidden precision, from wrong operators alone
    return with_plots(diagnose(plan, outcomes, runs, settings, recorded=suspects), plan)


def _listed(checked: Sequence[Checked], found: Comparison | None) -> tuple[OpResult, ...]:
    judged = {op.name: op for op in found.ops} if found else {}
    ops = []
    for number, (name, kind, place, check, rule, evidence) in enumerate(checked):
        is_sound = check == "sound"
        op = OpResult(
            name, kind, number, number, (name,), (), "agrees" if is_sound else "not_compared",
            check, "operator" if is_sound else None, place.module, place.source,
            rule, evidence.excess if is_sound else None, (), evidence.declined,
        )  # fmt: skip
        ops.append(replace(judged.get(name, op), id=number, group=number))
    return tuple(ops)


def _named(finding: Finding, suspects: SavedSuspects) -> Finding:
    if not (cause := suspects.departures.get(finding.op)):
        return finding
    title, evidence = Message(f"cause.{cause}"), Message(f"check.npu_{cause}")
    remedy = Remedy(Message(f"check.mend_{cause}"))
    return replace(finding, cause=cause, title=title, evidence=evidence, remedy=remedy)


def _with_reproducer(finding: Finding, suspects: SavedSuspects) -> Finding:
    script = Message("check.reproducer", path=suspects.reproducers[finding.op])
    # Each operator is checked alone, so what it does to the model's outputs is not known.
    return replace(finding, remedy=Remedy(sentences(finding.remedy.advice, script)), effect=None)


def _notes(checker: Checker) -> Iterator[str]:
    checked = checker.checked
    fused = {x.type for x in checked if x.type.startswith("npu.") and x.check != "unchecked"}
    if untried := sorted(fused & torch_npu_ops.CPU_FORMS.keys()):
        yield Message("check.untried", names=untried)
    if checker.passed_over:
        yield Message("check.passed_over", count=checker.passed_over)
    if first := checker.first_nan:
        where = Message("recordings.source", line=first.place.source) if first.place.source else ""
        alike = Message("check.nan_on_cpu") if first.check == "sound" else ""
        yield sentences(Message("check.first_nan", op=first.name), alike, where)
