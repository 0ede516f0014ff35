"""The variant in which the reference is wrong: `onnx.reference` runs the nodes in its place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from opdiff.core import boxes
from opdiff.core.view import View
from opdiff.replay.program import Program
from opdiff.replay.runners.nodes import Nodes
from opdiff.replay.runners.onnx_network import OnnxNetwork

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_WHOLE_POOL = 1 << 14  # elements. onnx.reference takes some 20 microseconds for each


def by_second_reading(program: Program, must_be_tested: bool = False) -> Program | None:
    """None unless the nodes are ONNX's and, if asked, in forms that ONNX tests its evaluator on."""
    runner = program.runner
    if not (isinstance(runner, Nodes) and isinstance(network := runner.model.network, OnnxNetwork)):
        return None
    if must_be_tested and not all(map(network.has_newest_form, program.nodes)):
        return None
    return program._replace(runner=replace(runner, run_node=network.second_reading))


def one_plane(program: Program, view: View, centre: Sequence[int]) -> tuple[Program, View]:
    """A large pool and its result, cut to the plane at `centre`. Anything else stays whole."""
    node, *others = program.nodes
    feed = program.feeds.get(node.inputs[0]) if node.type in _POOLS and not others else None
    if not feed or feed.actual.shape[:2] != view.shape[:2] or math.prod(view.shape) <= _WHOLE_POOL:
        return program, view
    plane = tuple(slice(i, i + 1) for i in centre[:2])
    given, made = (boxes.read(x, plane + boxes.whole(x.shape[2:])) for x in (feed.actual, view))
    return program.fed({node.inputs[0]: given})._replace(shape=made.shape), View.of(made)
