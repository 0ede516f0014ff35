"""The faults that two recordings show by themselves, and the culprits that those explain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from opdiff.core.calls import unwrapped
from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, Finding
from opdiff.core.run import Run
from opdiff.core.setup import Setup
from opdiff.diagnosis.recorded import bits, compiler, settings, updates
from opdiff.diagnosis.ruling import Symptom
from opdiff.formats import calls
from opdiff.formats.setup import read_setup
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.plan import Difference, Plan

_OF_UPDATES = ("setting", "update", "lost_update")
_BY_OPTIMISER = (calls.OPTIMISER_STATE, calls.UPDATE)
_ARITHMETIC = ("device", "dtype", "autocast")
_EPSILONS = ("eps", "epsilon")
_SEED = "torch.initial_seed"


class Recordings(NamedTuple):
    actual: Run
    reference: Run
    ours: Setup
    theirs: Setup

    @staticmethod
    def of(actual: Run, reference: Run) -> Recordings:
        return Recordings(actual, reference, read_setup(actual.path), read_setup(reference.path))

    @property
    def are_of_one_device(self) -> bool:
        ours, theirs = self.ours.settings, self.theirs.settings
        return bool(ours) and all(ours.get(key) == theirs.get(key) for key in _ARITHMETIC)


def with_differences(
    plan: Plan, outcomes: Sequence[Outcome], runs: Recordings, is_exact: bool
) -> Plan:
    """With `is_exact`, the user asks for the same bits."""
    rows = {
        row.op: n for n, row in enumerate(plan.rows) if row.direction == "output" and row.actual
    }
    of_updates, note = updates.faults(runs.actual, runs.reference)
    found = [*_miscompiled(runs.ours, list(rows)), *filter(None, [of_updates])]
    if other_bits := bits.first_other_bits(plan, outcomes):
        if is_exact:
            found = found or [other_bits]
        elif runs.are_of_one_device and not found:
            note = sentences(note, other_bits[1].words)
    stated = (Difference(rows[op], *symptom) for op, symptom in found if op in rows)
    notes = (*plan.notes, note) if note else plan.notes
    return replace(plan, differences=(*plan.differences, *stated), notes=notes)


def _miscompiled(setup: Setup, names: list[str]) -> Iterator[tuple[str, Symptom]]:
    for fault in setup.compilation.faults:
        call = calls.forward_name(fault.module, 0)
        name = next((x for x in names if unwrapped(x) == call), names[-1])
        yield name, compiler.symptom_of(fault)


def as_one(culprits: Sequence[Finding], plan: Plan, runs: Recordings) -> list[Finding]:
    """The culprits, in which one stands for all that have the same reason."""
    causes, graph = {each.cause for each in culprits}, plan.graph
    kept: dict[object, list[Finding]] = {}
    for each in _first_calls(culprits, graph) if plan.is_ported else culprits:
        if each.rule != "shown_by_files" and (
            (each.op_type in _BY_OPTIMISER and not causes.isdisjoint(_OF_UPDATES))
            or ("nondeterministic" in causes and each.rule != "own_error")
        ):
            continue
        kept.setdefault(_other_settings(each, graph, runs) or id(each), []).append(each)
    return [
        _for_settings(found, key, graph) if isinstance(key, tuple) else found[0]
        for key, found in kept.items()
    ]


def _first_calls(culprits: Sequence[Finding], graph: Graph) -> Iterator[Finding]:
    """An engine calls a wrong module for each token. A loss scale that stays spoils each total."""
    alike: dict[object, list[Finding]] = {}
    for each in culprits:
        place = calls.place_of(each.op)
        key = (calls.module_of(place.call), *place[1:]) if place else each.op
        alike.setdefault(each.op_type if each.op_type == calls.TOTAL_GRADIENT else key, []).append(
            each
        )
    for found in alike.values():
        first, *later = sorted(found, key=lambda each: graph.ops[each.op].id)
        also = Message("ports.also_wrong", names=[x.op for x in later]) if later else ""
        yield replace(first, evidence=sentences(first.evidence, also))


def _other_settings(culprit: Finding, graph: Graph, runs: Recordings) -> tuple[Message, ...]:
    """The settings that differ, of the module whose code or weight it is."""
    op, theirs = graph.ops[culprit.op], runs.reference.graph
    if op.type == "Variable" and culprit.error and culprit.error > 1:  # unrelated values
        seed = {key: x for key, x in runs.ours.settings.items() if key == _SEED}
        return tuple(settings.differing(seed, runs.theirs.settings))
    place, record = calls.place_of(op.name), runs.actual.find(op.name)
    if not (place and record and theirs) or culprit.rule == "shown_by_files":
        return ()
    home = place.call if place.side in ("forward", "backward") else record.parent or ""
    if home not in graph.ops or home not in theirs.ops:
        return ()
    return tuple(settings.differing(graph.ops[home].attrs, theirs.ops[home].attrs))


def _for_settings(found: list[Finding], phrases: tuple[Message, ...], graph: Graph) -> Finding:
    first = min(found, key=lambda each: graph.ops[each.op].id)
    evidence = sentences(
        Message("training.module_settings", settings=phrases),
        first.evidence if first.cause != "variant" else "",  # a fit says less than the setting
        Message("training.also_wrong", names=[x.op for x in found if x is not first])
        if found[1:]
        else "",
    )
    if first.cause not in ("unknown", "variant"):
        return replace(first, evidence=evidence)
    is_epsilon = all(each.values["name"].endswith(_EPSILONS) for each in phrases)
    cause = "epsilon" if is_epsilon else "setting"
    return replace(first, cause=cause, title=Message(f"cause.{cause}"), evidence=evidence)


def with_setup(result: Comparison, runs: Recordings) -> Comparison:
    result = compiler.qualified(result, runs.ours.compilation)
    note = settings.of_runs(runs.ours.settings, runs.theirs.settings)
    is_telling = note and result.verdict != "agree"
    return result.changed(notes=(*result.notes, note)) if is_telling else result
