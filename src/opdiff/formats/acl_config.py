"""acl.json, which tells a device what to dump."""

import json
import re
from collections.abc import Iterable, Sequence

from opdiff.core.graph import CONSTANT_TYPES, INPUT_TYPES, Graph, Op
from opdiff.core.moves import moved_inputs

MODES = ("all", "input", "output")
MOST_STEPS = 100  # parts of "dump_step"


def runs_on_device(op: Op) -> bool:
    return op.type not in INPUT_TYPES | CONSTANT_TYPES


def layers_for(graph: Graph, wanted: Iterable[str]) -> list[str]:
    """The operators to dump, in graph order: `wanted`, and those that make the model's outputs.

    A dump without the outputs cannot agree. A Data operator is dumped only with a consumer.
    """
    chosen = {*wanted, *_output_makers(graph)}
    for op in graph.order:
        consumers = graph.consumers[op.name]
        if op.name in chosen and op.type in INPUT_TYPES and chosen.isdisjoint(consumers):
            chosen.update(consumers)
    return [op.name for op in graph.order if op.name in chosen]


def _output_makers(graph: Graph) -> set[str]:
    """Back to operators that compute, as a device may run no task for one that only moves."""
    found = {port.op for port in graph.outputs}
    # Only the first gear or branch is connected. The others end where nothing reads them.
    found.update(op.name for op in graph.order if op.subgraph and not graph.consumers[op.name])
    for op in reversed(graph.order):
        if op.name in found:
            found.update(port.op for port in moved_inputs(op))
    return {name for name in found if name in graph.ops and runs_on_device(graph.ops[name])}


def around(graph: Graph, suspects: Iterable[str], depth: int = 1) -> set[str]:
    """The suspects, and their producers and consumers up to `depth` steps away."""
    chosen = set(suspects)
    upstream = downstream = frozenset(chosen)
    for _ in range(min(depth, len(graph.ops))):
        producers = {port.op for name in upstream for port in graph.ops[name].inputs}
        upstream = frozenset(name for name in producers - chosen if name in graph.ops)
        consumers = {each for name in downstream for each in graph.consumers[name]}
        downstream = frozenset(consumers - chosen)
        near = (graph.ops[name] for name in upstream | downstream)
        chosen.update(op.name for op in near if op.type not in CONSTANT_TYPES)
    return chosen


def acl_json(
    model_name: str, layers: Sequence[str] | None, dump_path: str, mode: str = "all"
) -> str:
    """With `layers` None, every operator is dumped."""
    model = {"model_name": model_name, **({} if layers is None else {"layer": list(layers)})}
    dump = {
        "dump_list": [model],
        "dump_path": dump_path,
        "dump_mode": mode,
        "dump_op_switch": "off",
    }
    return json.dumps({"dump": dump}, indent=2, ensure_ascii=False) + "\n"


def steps_are_valid(text: str, least_span: int = 0) -> bool:
    """N or A-B, joined by |. The TensorFlow adapter wants B - A to be at least 1."""
    parts = [re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part) for part in text.split("|")]
    return len(parts) <= MOST_STEPS and all(
        part and (part[2] is None or int(part[2]) - int(part[1]) >= least_span) for part in parts
    )
