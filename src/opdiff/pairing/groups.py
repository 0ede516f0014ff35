"""Groups: the compiled operators that together stand for the same original nodes."""

from collections.abc import Hashable, Mapping

from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Op
from opdiff.core.messages import Message


def number_groups(graph: Graph) -> dict[str, int]:
    """Each operator's group, numbered in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return {op.name: numbers.setdefault(_key(op), len(numbers)) for op in graph.ops.values()}


def _key(op: Op) -> Hashable:
    return op.l1_group or op.originals or (op.name,)


def select_groups(graph: Graph, groups: Mapping[str, int], ids: set[int]) -> set[int]:
    """The groups of the operators with these ids."""
    if not ids:
        raise OpdiffError(Message("pairing.none_selected"))
    if unknown := ids - {op.id for op in graph.ops.values()}:
        raise OpdiffError(Message("pairing.unknown_id", id=min(unknown)))
    return {groups[op.name] for op in graph.ops.values() if op.id in ids}


def ids_in_range(graph: Graph, start: int | None, end: int | None, step: int | None) -> set[int]:
    """As the vendor's `-r`: from 1 to the last id by default, and the end is always included."""
    last = max((op.id for op in graph.ops.values()), default=0)
    start, end = (1 if start is None else start), (last if end in (None, -1) else end)
    if end is None or not 0 <= start <= end <= last or (step is not None and step < 1):
        raise OpdiffError(Message("pairing.bad_range", last=last))
    chosen = range(start, end, step or 1)
    return {op.id for op in graph.ops.values() if op.id in chosen or op.id == end}
