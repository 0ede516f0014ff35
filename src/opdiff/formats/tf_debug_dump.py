"""One step, as TensorFlow's DumpingDebugHook or watch_graph writes it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.graph import OUTPUT_TYPE, Graph, Op, Port, TensorInfo
from opdiff.core.messages import Message, sentences
from opdiff.core.run import ModelFiles, OpRecord, Run
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import tf_events, tf_nodes

_DEVICE, _GRAPH = "_tfdbg_device_", "_tfdbg_graph_"
_TENSOR = re.compile(r"(.+)_([0-9]{1,4})_DebugIdentity_([0-9]{1,20})(?:-[0-9]+)?")
_WATCH = re.compile(r"__dbg_(.+):([0-9]{1,4})_[0-9]+_DebugIdentity")
_UPDATE = re.compile(r"(Resource)?(Sparse)?(Apply|Assign|Scatter(Add|Sub|Update))")
# What the debugger and the partitioner put between a producer and its consumers.
_RELAYS = frozenset({"Copy", "CopyHost", "_Send", "_HostSend", "_Recv", "_HostRecv"})
_LONGEST_FILED_NAME = 220  # with its suffix, a longer last part overflows a file name


class _File(NamedTuple):
    timestamp: int
    path: str


def holds_run(folder: Path, names: Collection[str]) -> bool:
    return any(name.startswith(_DEVICE) for name in names)


def read_run(folder: Path) -> Run:
    files = _list(folder)
    if not files:
        raise OpdiffError(Message("tensorflow.no_tensors", folder=folder))
    try:
        nodes = {
            node.name: node for path in graph_files(folder) for node in tf_events.read_nodes(path)
        }
        told: list[str] = [] if nodes else [Message("tensorflow.graph_missing", folder=folder)]
    except DamagedFile as error:
        nodes, told = {}, [error.message]
    if told:
        told[0] = sentences(told[0], Message("tensorflow.without_graph"))
    ops = _dataflow(nodes)
    records = _records(folder, files, nodes, ops)
    for record in records:
        if record.name in ops:
            infos = (TensorInfo(),) * (max(record.outputs) + 1)
            ops[record.name] = ops[record.name]._replace(outputs=infos)
    told += tf_nodes.notes_about([(node.name, node.op) for node in nodes.values()])
    graph = Graph(folder.name, ops, path=str(folder)) if ops else None
    model = ModelFiles(str(folder)) if ops else None
    return Run(str(folder), records, False, graph, notes=tuple(told), model=model)


def graph_files(folder: Path) -> list[str]:
    """One for each device."""
    return sorted(map(str, folder.glob(f"{_DEVICE}*/{_GRAPH}*")))


def _list(folder: Path) -> dict[Port, _File]:
    """Each tensor's newest file, as a loop writes one a turn."""
    files: dict[Port, _File] = {}
    for device in sorted(folder.glob(f"{_DEVICE}*")):
        for parent, _, names in os.walk(device):
            scope = Path(parent).relative_to(device).parts
            for name in names:
                path = os.path.join(parent, name)
                if (found := _TENSOR.fullmatch(name)) and not name.startswith("._"):
                    port = Port("/".join([*scope, found[1]]), int(found[2]))
                    file = _File(int(found[3]), path)
                    files[port] = max(file, files.get(port, file))
    return files


def _records(
    folder: Path, files: Mapping[Port, _File], nodes: Mapping[str, Any], ops: Mapping[str, Op]
) -> list[OpRecord]:
    squeezed = {port.op for op in ops.values() if op.type == "Squeeze" for port in op.inputs}
    records: dict[str, OpRecord] = {}
    outputs: dict[str, dict[int, Tensor | Unreadable]] = {}

    def add(port: Port, tensor: Tensor | Unreadable, file: _File) -> None:
        name, slot = tf_nodes.true_port(port)
        kind = ops[name].type if name in ops else ""
        if tf_nodes.is_scratch(port, kind):
            return
        if name not in records:
            slots = outputs.setdefault(name, {})
            records[name] = OpRecord(name, kind, file.path, file.timestamp, {}, slots, True)
        outputs[name][slot] = tensor

    last = max(files.values()).timestamp
    for port, file in sorted(files.items(), key=lambda item: item[1]):
        kind = nodes[port.op].op if port.op in nodes else ""
        cause = tf_nodes.why_unusable(port, kind)
        # Convolution, Squeeze and BiasAdd become one node under the convolution's name.
        if port.op in squeezed and kind.startswith("_") and "FusedConv" in kind:
            cause = Message("tensorflow.fused_with_bias")
        if cause:
            reason = Message("core.unusable", name=port, cause=cause)
            add(port, Unreadable(reason, damaged=False), file)
        elif kind not in _RELAYS:
            add(port, tf_events.read_tensor(file.path), file)
    branches = any(node.op in ("Switch", "RefSwitch", "_SwitchN") for node in nodes.values())
    for watch in filter(None, map(_WATCH.fullmatch, nodes)):
        port = Port(watch[1], int(watch[2]))
        if port not in files and tf_nodes.true_port(port).op in ops:
            add(port, _absent(port, branches), _File(last, str(folder)))
    return list(records.values())


def _absent(port: Port, branches: bool) -> Unreadable:
    if any(len(part) > _LONGEST_FILED_NAME for part in port.op.split("/")):
        return Unreadable(Message("tensorflow.name_too_long", port=port), False)
    if branches:
        return Unreadable(Message("tensorflow.no_file", port=port), False)
    return Unreadable(Message("tensorflow.file_missing", port=port))


def _dataflow(nodes: Mapping[str, Any]) -> dict[str, Op]:
    senders = {_channel(node): node for node in nodes.values() if node.op.endswith("Send")}

    def producer(port: Port) -> Port:
        for _ in range(8):  # copy, receive, send, copy; a corrupt graph could loop
            node = nodes.get(port.op)
            if node is None or node.op not in _RELAYS:
                break
            if not (edges := tf_nodes.producers(senders.get(_channel(node), node))):
                break
            port = edges[0]
        return tf_nodes.true_port(port)

    ops: dict[str, Op] = {}
    for node in nodes.values():
        if node.op in _RELAYS or node.op == "NoOp" or node.name.startswith("__dbg_"):
            continue
        name = tf_nodes.true_port(Port(node.name, 0)).op
        inputs = tuple(map(producer, tf_nodes.producers(node)))
        if name not in ops or name == node.name:
            ops[name] = Op(name, tf_nodes.plain_type(node.op), len(ops), inputs)
    # A training step's results are its updates as well as what it fetched.
    updates = [port for op in ops.values() if _UPDATE.match(op.type) for port in op.inputs]
    if computed := [port for port in updates if port.op in ops and ops[port.op].inputs]:
        ops["_updates"] = Op("_updates", OUTPUT_TYPE, len(ops), tuple(dict.fromkeys(computed)))
    return ops


def _channel(node: Any) -> bytes:
    return b"".join(attr.value.s for attr in node.attr if attr.key == "tensor_name") or (
        node.name.encode()
    )
