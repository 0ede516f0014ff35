"""The compiler inserts conversions between the model's operators. This looks past them."""

from collections.abc import Callable, Iterable

from opdiff.core.graph import Graph


def past_inserted(graph: Graph, name: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """The operator, the inserted ones next to it in one direction, and the first beyond those."""
    found, seen = [name], {name}
    for each in found:
        if each == name or graph.ops[each].originals == ():
            new = [x for x in dict.fromkeys(neighbours(each)) if x in graph.ops and x not in seen]
            found += new
            seen.update(new)
    return found
