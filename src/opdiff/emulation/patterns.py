"""Finding a shape of nodes in a model, backwards from its last node."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from opdiff.emulation.trace import Trace

# ("Type", *inputs) is a node; its further inputs are free. A string names any value, the same
# each time. A number is a scalar constant.
Pattern = tuple["Pattern", ...] | str | float

_COMMUTATIVE = ("Add", "Mul")


class PatternMatch(NamedTuple):
    nodes: Mapping[str, NodeProto]  # by name, producers first
    values: Mapping[str, str]  # by the pattern's names


def matches(
    pattern: Pattern, value: str, trace: Trace, found: PatternMatch
) -> Iterator[PatternMatch]:
    """Every way to extend `found` so that `pattern` computes `value`."""
    if isinstance(pattern, str):
        if found.values.get(pattern, value) == value:
            yield found._replace(values={**found.values, pattern: value})
    elif isinstance(pattern, float):
        if (number := scalar(value, trace)) is not None and math.isclose(
            number, pattern, rel_tol=1e-4
        ):
            yield found
    elif not trace.is_constant(value) and (node := trace.producer(value)):
        if node.op_type != pattern[0] or value in trace.dynamic or any(node.output[1:]):
            return
        inputs = list(node.input)
        for order in (inputs, inputs[::-1]) if node.op_type in _COMMUTATIVE else (inputs,):
            for inner in _match_all(pattern[1:], order, trace, found):
                yield inner._replace(nodes={**inner.nodes, node.name: node})


def scalar(value: str, trace: Trace) -> float | None:
    is_scalar = trace.is_constant(value) and trace.array(value).size == 1
    return float(trace.array(value).item()) if is_scalar else None


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[str], trace: Trace, found: PatternMatch
) -> Iterator[PatternMatch]:
    if not patterns:
        yield found
        return
    for first in matches(patterns[0], values[0], trace, found):
        yield from _match_all(patterns[1:], values[1:], trace, first)
