"""`--rename`: the user's rules, which turn the actual side's names into the reference's."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor

Rename = Callable[[str], str]


def renamer(rules: Sequence[str]) -> Rename:
    """Each rule is PATTERN=REPLACEMENT, as for `re.sub`. They apply one after another."""
    parsed = [*map(_parsed, [rules] if isinstance(rules, str) else rules)]

    @cache
    def rename(name: str) -> str:
        for pattern, replacement in parsed:
            name = pattern.sub(replacement, name)
        return name

    return rename


def _parsed(rule: str) -> tuple[re.Pattern[str], str]:
    pattern, _, replacement = rule.rpartition("=")  # a pattern may hold `(?=`
    if not pattern:
        raise OpdiffError(Message("renaming.no_pattern", rule=rule))
    try:
        compiled = re.compile(pattern)
        compiled.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise OpdiffError(Message("renaming.bad_rule", rule=rule, cause=str(error))) from error
    return compiled, replacement


def renamed(run: Run, graph: Graph | None, rules: Sequence[str]) -> tuple[Run, Graph | None]:
    """With a compiled graph, operators keep their own names, and only their originals change."""
    if not rules:
        return run, graph
    rename = renamer(rules)
    records = [_with_origins(record, rename) for record in run.ops]
    if graph:
        new_graph: Graph | None = with_originals(graph, rename)
        new_run = replace(run, ops=records)
    else:
        _refuse_clashes([record.name for record in records], rename)
        records = [record._replace(name=rename(record.name)) for record in records]
        new_graph = None
        new_run = replace(run, ops=records, graph=run.graph and with_names(run.graph, rename))
    if new_graph == graph and records == [*run.ops]:
        new_run = replace(new_run, notes=(*run.notes, Message("renaming.no_effect")))
    return new_run, new_graph


def with_originals(graph: Graph, rename: Rename) -> Graph:
    return replace(graph, ops={name: _originals(op, rename) for name, op in graph.ops.items()})


def with_names(graph: Graph, rename: Rename) -> Graph:
    _refuse_clashes([*graph.ops], rename)
    ops = (
        op._replace(
            name=rename(op.name), inputs=tuple(Port(rename(x), slot) for x, slot in op.inputs)
        )
        for op in graph.ops.values()
    )
    return replace(graph, ops={x.name: _originals(x, rename) if x.originals else x for x in ops})


def _originals(op: Op, rename: Rename) -> Op:
    names = tuple(map(rename, op.original_names))
    outputs = tuple(
        x._replace(origin=Port(rename(x.origin.op), x.origin.slot)) if x.origin else x
        for x in op.outputs
    )
    return op._replace(
        outputs=outputs, originals=op.originals if names == op.original_names else names
    )


def _with_origins(record: OpRecord, rename: Rename) -> OpRecord:
    def slots(tensors: Slots) -> Slots:
        return {
            slot: x._replace(origin=Port(rename(x.origin.op), x.origin.slot))
            if isinstance(x, Tensor) and x.origin
            else x
            for slot, x in tensors.items()
        }

    return record._replace(inputs=slots(record.inputs), outputs=slots(record.outputs))


def _refuse_clashes(names: Sequence[str], rename: Rename) -> None:
    owners: dict[str, str] = {}
    for name in names:
        if (other := owners.setdefault(rename(name), name)) != name:
            raise OpdiffError(Message("renaming.clash", one=other, other=name, name=rename(name)))
