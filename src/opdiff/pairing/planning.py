"""Two runs and the options to a plan: the graphs read, the tensors paired and selected."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph, TensorInfo
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats.folder import find_dumps
from opdiff.formats.graphs import read_graph
from opdiff.pairing import groups, scales
from opdiff.pairing.cut_statistics import with_cuts_marked
from opdiff.pairing.operators import compiled_away, is_compiled
from opdiff.pairing.pair import pair
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.removed import removed_nodes
from opdiff.pairing.renaming import renamed
from opdiff.pairing.summarised import has_values

if TYPE_CHECKING:
    from opdiff.pairing.ports.recast import Recast


class Planned(NamedTuple):
    actual: Run
    reference: Run
    plan: Plan
    ported: Recast | None = None  # where two recordings come from different code


def plan_comparison(
    ours: Run,
    theirs: Run,
    options: Options,
    convert: Callable[[Tensor, TensorInfo], Tensor] | None = None,
) -> Planned:
    """`convert` gives the plain form of a tensor whose layout is not built in."""
    is_reference = not (is_compiled(ours) or ours.is_quantised)
    if is_reference and os.path.isdir(ours.path) and (dumps := find_dumps(ours.path)):
        raise OpdiffError(Message("sources.hidden_dumps", path=ours.path, dumps=dumps))

    def graph(path: PathLike | Graph | None, run: Run | None) -> Graph | None:
        return (
            path if isinstance(path, Graph | None) else read_graph(path, run, options.merge_slices)
        )

    compiled = graph(options.graph, ours)
    if compiled and (gone := compiled_away(compiled, ours)):
        if theirs.is_device:
            raise OpdiffError(
                Message("sources.swapped", path=ours.path, gone=gone, compiled_path=compiled.path)
            )
        note = Message("sources.two_references")
        ours, compiled = replace(ours, notes=(*ours.notes, note)), None
    ours, compiled = renamed(ours, compiled, options.rename)
    their_graph = graph(options.reference_graph, theirs)
    ours = with_cuts_marked(ours, compiled, theirs)
    theirs = with_cuts_marked(theirs, their_graph, ours)
    plan = pair(ours, theirs, compiled, graph(options.quant_rules, None), their_graph, convert)
    plan = scales.with_values(plan, theirs, options.quant_record)
    plan = replace(plan, removed=removed_nodes(plan, theirs))
    # A copy of a run has no index of its names, which few steps after this one need.
    return Planned(replace(ours), replace(theirs), narrowed(plan, options))


def narrowed(plan: Plan, options: Options) -> Plan:
    """The part of a plan that the options select."""
    return _cut(_selected(plan, options), options.max_elements)


def _selected(plan: Plan, options: Options) -> Plan:
    if options.select is None and options.id_range is None:
        return plan
    ids = set(options.select or ())
    if options.id_range:
        ids |= groups.ids_in_range(plan.graph, *options.id_range)
    chosen = groups.select_groups(plan.graph, plan.groups, ids)
    rows = [row for row in plan.rows if plan.groups[row.op] in chosen]
    note = Message("sources.selected", count=len(chosen))
    return replace(plan, rows=rows, absent=(), notes=(*plan.notes, note))


def _cut(plan: Plan, limit: int) -> Plan:
    def is_long(row: Row) -> bool:
        if row.skip or not row.actual or not row.reference:
            return False
        return math.prod(row.actual.shape) > limit and has_values(row)  # a summary is of the whole

    def head(row: Row) -> Row:
        if not (row.actual and row.reference and is_long(row)):
            return row
        return row._replace(actual=row.actual.head(limit), reference=row.reference.head(limit))

    if limit <= 0:
        return plan
    note = Message("sources.cut", limit=limit)
    rows = [head(row) for row in plan.rows]
    is_cut = any(map(is_long, plan.rows))
    return replace(plan, rows=rows, notes=(*plan.notes, note), is_cut=is_cut)
