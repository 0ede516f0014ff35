"""Every tensor of a TensorFlow model, fetched a few operators at a time with optimisers off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.messages import Message
from opdiff.formats import notes, tf_nodes
from opdiff.formats.recording import Recording, unusable
from opdiff.frameworks import tensorflow_models

_BATCH_BYTES = 256 * limits.MIB
_BATCH_OPS = (8, 256)  # each fetch has a fixed cost, and holds all its results at once
_NO_VALUE = Message("frameworks.not_fetchable")
_NOT_FETCHABLE = ("does not have value", "frame", "Retval")


class TensorFlowCapture:
    framework = "tensorflow"

    def __init__(self, path: Path) -> None:
        self._path, self._tf = path, tensorflow_models.tensorflow()
        frozen = tensorflow_models.load(path)
        self._graph = self._tf.Graph()
        try:
            with self._graph.as_default():
                self._tf.graph_util.import_graph_def(frozen.graph_def, name="")
        except (ValueError, self._tf.errors.OpError) as error:
            raise tensorflow_models.failure(self._path, error) from error
        self._results = [_port(self._graph.get_tensor_by_name(name)) for name in frozen.results]
        operations = self._graph.get_operations()
        fed = [op for op in operations if op.type == "Placeholder" and op.outputs[0].consumers()]
        self.inputs = [tensorflow_models.declared(op.node_def) for op in fed]
        dataflow = {op.name: Op(op.name, op.type, inputs=_ports(op)) for op in operations}
        ordered = (self._graph.get_operation_by_name(op.name) for op in Graph("", dataflow).order)
        self._ops = [op for op in ordered if op.outputs and op.type != "Placeholder"]

    def write(self, feeds: Mapping[str, Array], recording: Recording) -> None:
        for name, array in feeds.items():
            recording.add_arrays(name, "Data", {0: array})
        for op, values in self._run({f"{name}:0": array for name, array in feeds.items()}):
            outputs = {}
            for slot, tensor in enumerate(op.outputs):
                cause = tf_nodes.why_unusable(_port(tensor), op.type)
                if cause is None and tensor.name in values:
                    outputs[slot] = recording.save(op.name, slot, values[tensor.name])
                else:
                    why = Message("core.unusable", name=tensor.name, cause=cause or _NO_VALUE)
                    outputs[slot] = unusable(why)
            recording.add(op.name, op.type, outputs, _ports(op))
        if self._results:
            recording.add_results(self._results)
        random = [op.name for op in self._ops if tf_nodes.is_random(op.type)]
        recording.notes += notes.about_random(random)

    def _run(self, inputs: Mapping[str, Array]) -> Iterator[tuple[Any, Mapping[str, Array]]]:
        """Earlier results are fed back in, so that nothing is computed, or drawn, twice."""
        unread = Counter(tensor.name for op in self._ops for tensor in op.inputs)
        conditional = _after_switches(self._ops)
        live: dict[str, Array] = {}
        done, count = 0, _BATCH_OPS[0]
        with tensorflow_models.plain_session(self._graph) as session:
            while batch := self._ops[done : done + count]:
                wanted = [tensor.name for op in batch for tensor in op.outputs if _plain(tensor)]
                values = self._fetch(session, wanted, {**inputs, **live}, conditional)
                for op in batch:
                    yield op, values
                    # A loop must run whole, from what enters it, so that is kept.
                    if op.name not in conditional:
                        unread.subtract(tensor.name for tensor in op.inputs)
                    if op.name not in conditional and op.type != "Const":
                        live |= {t.name: values[t.name] for t in op.outputs if t.name in values}
                live = {name: array for name, array in live.items() if unread[name] > 0}
                largest = max([1, *(array.nbytes for array in values.values())])
                done += count
                count = min(max(_BATCH_BYTES // largest, _BATCH_OPS[0]), 2 * count, _BATCH_OPS[1])

    def _fetch(
        self, session: Any, names: Sequence[str], feeds: Mapping[str, Array], conditional: set[str]
    ) -> dict[str, Array]:
        """Only trying shows which tensors of TensorFlow 1's control flow have a value."""
        try:
            return dict(zip(names, map(np.asarray, session.run(names, feeds)), strict=True))
        except (ValueError, self._tf.errors.OpError) as error:
            may_be_dead = any(name.rpartition(":")[0] in conditional for name in names)
            said = getattr(error, "message", "").partition("Original stack trace")[0]
            if not (may_be_dead and any(sign in said for sign in _NOT_FETCHABLE)):
                raise tensorflow_models.failure(self._path, error) from error
        halves = (names[: len(names) // 2], names[len(names) // 2 :]) if names[1:] else ()
        found = (self._fetch(session, half, feeds, conditional) for half in halves)
        return {name: array for values in found for name, array in values.items()}


def _plain(tensor: Any) -> bool:
    return tensor.dtype.is_numpy_compatible


def _port(tensor: Any) -> Port:
    return Port(tensor.op.name, tensor.value_index)


def _ports(op: Any) -> tuple[Port, ...]:
    return tuple(map(_port, op.inputs))


def _after_switches(ops: Sequence[Any]) -> set[str]:
    """The operators that may lie in a branch or a loop."""
    found = [op for op in ops if op.type in ("Switch", "RefSwitch", "Enter", "RefEnter")]
    names = {op.name for op in found}
    controlled: dict[str, list[Any]] = {}
    for op in ops:
        for control in op.control_inputs:
            controlled.setdefault(control.name, []).append(op)
    for op in found:
        readers = (reader for tensor in op.outputs for reader in tensor.consumers())
        for follower in (*readers, *controlled.get(op.name, ())):
            if follower.name not in names:
                names.add(follower.name)
                found.append(follower)
    return names
