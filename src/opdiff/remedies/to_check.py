"""The unchecked operators, each under what would check it. Every view shows these groups."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, OpResult, Remedy, Skip, ToCheck
from opdiff.formats import acl_config

DUMP_FILE = "acl_unchecked.json"
_UNDUMPED = ("unchecked.unseen", "unchecked.not_dumped", "unchecked.inputs_not_dumped")


class Situation(NamedTuple):
    """What the user can still do about this run."""

    can_give_model: bool
    is_selected: bool = False


class _Rows(NamedTuple):
    skips: set[Skip | None]  # of its outputs
    directions: set[str | None]


def to_check(result: Comparison, situation: Situation) -> tuple[ToCheck, ...]:
    if not (result.certainty and result.certainty.unchecked):
        return ()
    sorter, groups = _Sorter(result, situation), dict[str, list[str]]()
    for op in result.op_table.where("check", "unchecked"):
        groups.setdefault(sorter.advice_for(op), []).append(op.name)
    return tuple(ToCheck(Remedy(advice), tuple(ops)) for advice, ops in groups.items())


def with_dump_file(groups: tuple[ToCheck, ...], graph: Graph) -> tuple[ToCheck, ...]:
    """The groups, of which those that need a fuller dump share a configuration for ACL."""
    lacking = [x for x in groups if getattr(x.remedy.advice, "code", "") in _UNDUMPED]
    if not lacking:
        return groups
    layers = acl_config.layers_for(graph, (name for each in lacking for name in each.ops))
    content = acl_config.acl_json(graph.name, layers, "./dump")
    how = Message("unchecked.dump_with", file=DUMP_FILE)

    def filled(group: ToCheck) -> ToCheck:
        remedy = Remedy(sentences(group.remedy.advice, how), None, DUMP_FILE, content)
        return replace(group, remedy=remedy)

    return tuple(filled(group) if group in lacking else group for group in groups)


class _Sorter:
    def __init__(self, result: Comparison, situation: Situation) -> None:
        assert result.certainty
        self._situation, self._unseen = situation, set(result.certainty.unseen)
        self._rows: dict[str, _Rows] = {}
        for op, direction, skip in result.tensor_table.values("op", "direction", "skip"):
            rows = self._rows.setdefault(op, _Rows(set(), set()))
            rows.directions.add(direction)
            if direction != "input":
                rows.skips.add(skip)
        in_groups = result.op_table.values("name", "group")
        self._listed = {group for name, group in in_groups if name in self._rows}
        self._has_statistics = "summary" in result.certainty.checked

    def advice_for(self, op: OpResult) -> str:
        rows = self._rows.get(op.name, _Rows(set(), set()))
        if self._situation.is_selected and op.group not in self._listed:
            return Message("unchecked.not_selected")
        if "damaged" in rows.skips:
            return Message("unchecked.damaged")
        if "shape_mismatch" in rows.skips:
            return Message("unchecked.other_shape")
        if "unsupported" in rows.skips:
            return Message("unchecked.unsupported")
        if self._has_statistics:
            return self._of_statistics(op)
        if self._is_undumped(op.name):
            return Message(
                "unchecked.unseen" if op.name in self._unseen else "unchecked.not_dumped"
            )
        if op.rule in ("gap_already_blamed", "gradient_of_fault", "hidden_by_fault"):
            return self._or_model(Message("unchecked.after_culprit"))
        if "no_reference" in rows.skips:
            return self._or_model(Message("unchecked.no_reference"))
        if op.rule == "ranked_in_gap" or (
            "input" not in rows.directions and any(map(self._is_undumped, op.producers))
        ):
            return Message("unchecked.inputs_not_dumped")
        if op.rule in ("saved_elsewhere", "wrong_reference"):
            return Message("unchecked.other_values")
        return self._or_model(Message("unchecked.not_replayed"))

    def _of_statistics(self, op: OpResult) -> str:
        if op.rule == "suspect_statistics":
            return Message("unchecked.suspect")
        if op.rule == "statistics_after_change":
            return Message("unchecked.after_statistics")
        return Message("unchecked.no_statistics")

    def _is_undumped(self, name: str) -> bool:
        return name not in self._rows or self._rows[name].skips == {"not_dumped"}

    def _or_model(self, advice: str) -> str:
        can_give = self._situation.can_give_model
        return sentences(advice, Message("verdict.give_model") if can_give else "")
