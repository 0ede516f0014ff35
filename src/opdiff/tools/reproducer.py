"""One operator, saved as a small reproducer."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish, vacated
from opdiff.core.graph import Op
from opdiff.core.messages import Message
from opdiff.diagnosis.evidence.replaying import Replayer
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.steps import walk
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats.npy_writing import publish_array
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.lookup import operator_named
from opdiff.pairing.plan import Row
from opdiff.pairing.planning import Planned
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model


@dataclass(frozen=True)
class Reproducer:
    op: str
    folder: str
    files: tuple[str, ...]
    notes: tuple[str, ...]  # what is missing from it, and what a reader must know


def save_reproducer(planned: Planned, name: str, model: Model | None, out: PathLike) -> Reproducer:
    operator = planned.plan.graph.ops[operator_named(planned, name)[0]]
    flow = Flow(planned.plan, [Outcome()] * len(planned.plan.rows), Settings())
    if operator.name not in flow.ports:
        raise OpdiffError(Message("extract.not_dumped", name=operator.name))
    folder = output_folder(vacated(output_folder(out) / "reproducer"))
    tensors, notes = [], [*planned.reference.notes]
    for slot in flow.input_slots(operator):
        if (number := flow.input_row(operator, slot)) is None:
            notes.append(Message("extract.input_not_dumped", slot=slot))
        else:
            tensors.append(_save(flow.rows[number], folder, f"input_{slot}"))
    for port in flow.ports[operator.name]:
        tensors.append(_save(flow.rows[flow.witness[port]], folder, f"output_{port.slot}"))
    if model and not _save_subgraph(flow, operator, model, folder):
        notes.append(Message("extract.no_subgraph"))
    publish(folder / "operator.json", _description(operator, tensors))
    files = tuple(sorted(path.name for path in folder.iterdir()))
    return Reproducer(operator.name, str(folder), files, tuple(notes))


def _save(row: Row, folder: Path, name: str) -> dict[str, Any]:
    assert row.actual
    publish_array(folder / f"{name}.actual.npy", row.actual.read())
    if row.reference and not row.skip:
        publish_array(folder / f"{name}.reference.npy", row.reference.read())
    stored = row.actual.tensor
    storage = {"dtype": stored.dtype.name, "layout": stored.layout, "stored_shape": stored.shape}
    return {"name": name, "shape": row.actual.shape, **storage}


def _save_subgraph(flow: Flow, op: Op, model: Model, folder: Path) -> bool:
    from opdiff.replay.runners.nodes import Nodes
    from opdiff.replay.runners.onnx_network import OnnxNetwork

    step = next(step for step in walk(flow) if step.op is op)
    if not isinstance(network := model.network, OnnxNetwork):
        return False
    try:
        replay = model.replay(Replayer(flow, model).site(step))
    except Declined:
        return False
    feeds = Nodes(model).feeds(replay)
    cut = network.model.submodel(network.protos(replay.nodes), feeds, [replay.target])
    publish(folder / "subgraph.onnx", cut.SerializeToString())
    for number, given in enumerate(cut.graph.input):
        publish_array(folder / f"subgraph_input_{number}.npy", feeds[given.name])
    return True


def _description(op: Op, tensors: list[dict[str, Any]]) -> str:
    # The compiler's own bookkeeping can hold paths and kernels, and says nothing of the arithmetic.
    attrs = {key: op.attrs[key] for key in op.attrs if not key.startswith(("_", "tvm"))}
    described = {"name": op.name, "type": op.type, "originals": op.original_names}
    content = {**described, "attributes": attrs, "tensors": tensors}
    return json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n"
