"""The compiler inserts conversions between the model's operators. This looks past them."""

from collections.abc import Callable, Iterable

from opdiff.core.graph import Graph
from opdiff.diagnosis.flow import Flow


def past_inserted(graph: Graph, name: str, neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    """The operator, the inserted ones next to it in one direction, and the first beyond those."""
    found, seen = [name], {name}
    for each in found:
        if each == name or graph.ops[each].originals == ():
            new = [x for x in dict.fromkeys(neighbours(each)) if x in graph.ops and x not in seen]
            found += new
            seen.update(new)
    return found


def computing_readers(flow: Flow, name: str) -> list[str]:
    """The operators that compute on this one's results. With no graph, the one that runs next."""
    if flow.plan.edges_guessed and not flow.graph.consumers[name]:
        return flow.followers(name)
    ops, consumers = flow.graph.ops, flow.graph.consumers
    reached = past_inserted(flow.graph, name, consumers.__getitem__)[1:]
    return [x for x in reached if ops[x].originals != () or not consumers[x]]
