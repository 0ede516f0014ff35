"""Pairing every dumped tensor with its reference: the steps, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from opdiff.core.graph import Graph, Port
from opdiff.core.messages import Message
from opdiff.core.run import Run
from opdiff.pairing import quantisation, upstream
from opdiff.pairing.groups import number_groups
from opdiff.pairing.in_model import in_model
from opdiff.pairing.matching import Matcher
from opdiff.pairing.operators import is_compiled, match_operators
from opdiff.pairing.originals import as_in_model
from opdiff.pairing.origins import CONVERSION_TYPES, Origins
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.references import References
from opdiff.pairing.rows import Convert, RowMaker
from opdiff.pairing.twins import Twins

_CONSTANT = Message("pairing.constant_not_dumped")
_NOT_DUMPED = Message("pairing.not_dumped")


def pair(
    actual: Run,
    reference: Run,
    graph: Graph | None = None,
    rules: Graph | None = None,
    reference_graph: Graph | None = None,
    convert: Convert | None = None,
) -> Plan:
    """`rules` are the quantiser's. `convert` may put a tensor in a layout that we know."""
    if graph is None and rules is not None and not is_compiled(actual):
        graph = quantisation.quantised_model(rules)
    absent = () if graph else _absent_results(actual, reference)
    operators = match_operators(
        actual, reference, graph or actual.graph or _shared_graph(actual, reference)
    )
    operators = operators._replace(graph=as_in_model(operators.graph, reference.graph))
    graph, records, guessed = operators.graph, operators.records, operators.guessed
    coded, quantised = quantisation.regions(graph, records, rules)
    groups = {name: n for n, name in enumerate(graph.ops)} if guessed else number_groups(graph)
    origins = Origins(graph, groups, records if actual.is_device else {})
    if rules and not quantisation.is_quantised(reference, rules):
        graph = quantisation.through_rules(graph, rules, origins.own)
        operators, groups = operators._replace(graph=graph), number_groups(graph)
        origins = Origins(graph, groups, {})
    elif coded and not quantisation.holds_codes(reference, graph):
        graph = quantisation.before_quantising(graph, reference)
        operators = operators._replace(graph=graph)
        origins = Origins(graph, groups, records if actual.is_device else {})

    twins = {} if reference_graph else Twins(actual, reference, guessed).among(records)
    constants = upstream.constants(graph)
    if quantised and quantisation.shares_all_losses(graph, constants, reference):
        quantised = set()
    maker = RowMaker(
        operators,
        Matcher(operators, origins, References(reference, reference_graph, graph), coded),
        twins,
        constants,
        upstream.coarseness_by_op(graph, (records, twins), quantised, guessed),
        convert,
    )
    by_op = {op.name: maker.rows_of(op) for op in graph.order}
    in_order = chain.from_iterable(by_op.values())
    return Plan(
        graph=graph,
        rows=list(_by_group(by_op, graph, groups, constants)),
        groups=groups,
        outputs=_last_outputs(actual) if guessed else graph.outputs,
        constants=constants,
        coded=frozenset(coded),
        quantised=frozenset(quantised),
        edges_guessed=guessed,
        absent=absent,
        notes=(*operators.notes, *actual.notes, *reference.notes),
        reference_graph=reference_graph,
        in_model=in_model(in_order, graph, reference) if guessed and actual.is_device else None,
    )


def _by_group(
    by_op: Mapping[str, list[Row]],
    graph: Graph,
    groups: Mapping[str, int],
    constants: frozenset[str],
) -> Iterator[Row]:
    """All rows, in the order of their groups. A group with none still gets a row."""
    shown = {groups[name] for name, rows in by_op.items() if rows}
    for name in sorted(graph.ops, key=groups.__getitem__):
        yield from by_op[name]
        if groups[name] not in shown:
            shown.add(groups[name])
            if name in constants:
                yield Row(name, None, 0, skip="constant", reason=_CONSTANT)
            else:
                yield Row(name, None, 0, skip="not_dumped", reason=_NOT_DUMPED)


def _shared_graph(actual: Run, reference: Run) -> Graph | None:
    """Plain arrays that are named after the reference's nodes have its dataflow."""
    if is_compiled(actual) or actual.is_quantised or reference.graph is None:
        return None
    known = sum(reference.counterpart(record) is not None for record in actual.ops)
    return replace(reference.graph, name="") if 2 * known > len(actual.ops) else None


def _absent_results(actual: Run, reference: Run) -> tuple[str, ...]:
    """A recording holds all that ran, so a result that it lacks was never computed."""
    if not (actual.graph and reference.graph):
        return ()
    names = dict.fromkeys(port.op for port in reference.graph.outputs)
    return tuple(name for name in names if reference.find(name) and not actual.find(name))


def _last_outputs(run: Run) -> list[Port]:
    """Without a graph, the last operator that computes anything stands for the model."""
    for record in reversed(run.ops if is_compiled(run) else ()):
        if record.outputs and record.type not in CONVERSION_TYPES:
            return [Port(record.name, slot) for slot in record.outputs]
    return []
