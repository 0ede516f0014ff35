"""One TensorFlow node at a time, on given arrays and with optimisers off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.engine.apart import Failed, call_apart
from opdiff.frameworks import tensorflow_models
from opdiff.frameworks.tensorflow_safety import disarm

_PLAIN_FIELDS = ("s", "i", "f", "b")
RESOURCE, VARIANT = 20, 21  # the dtypes of a handle and of a list: neither is an array


class NodeCall(NamedTuple):
    node: Any  # a NodeDef, whose own edges are not read
    inputs: Sequence[str]
    outputs: Sequence[str]
    changed: Mapping[str, Any]  # attributes


class NodeRunner:
    """Weights are fed like any input, so that all nodes of one kind share a session."""

    def __init__(self, path: Path, graph_def: Any) -> None:
        self._path, self._source = path, graph_def
        self._tf = tensorflow_models.tensorflow()
        self._sessions: dict[bytes, Any] = {}

    def run(
        self,
        calls: Sequence[NodeCall],
        feeds: Mapping[str, Array],
        slots: Sequence[int],
        is_apart: bool = False,
    ) -> list[Array]:
        """Some outputs of the last call. Any before it make the lists that it reads.

        If `is_apart`, they run in a process that may die.
        """
        try:
            graph_def, fed = self._graph(calls, feeds)
            key = graph_def.SerializeToString(deterministic=True)
            fetched = [f"node{len(calls) - 1}:{slot}" for slot in slots]
            if is_apart:
                whole = self._completed(graph_def).SerializeToString(deterministic=True)
                return call_apart(_run_serialised, whole, fetched, fed, library="tensorflow")
            if key not in self._sessions:
                self._sessions[key] = _session(self._completed(graph_def))
            return list(map(np.asarray, self._sessions[key].run(fetched, fed)))
        except (ValueError, TypeError, LookupError, Failed, self._tf.errors.OpError) as error:
            raise tensorflow_models.failure(self._path, error, calls[-1].node.name) from error

    def _graph(
        self, calls: Sequence[NodeCall], feeds: Mapping[str, Array]
    ) -> tuple[Any, dict[str, Array]]:
        """With numbers for names, and what to feed it."""
        graph_def = self._tf.compat.v1.GraphDef(versions=self._source.versions)
        edges: dict[str, str] = {}
        fed: dict[str, Array] = {}
        for place, call in enumerate(calls):
            node = _edited(call.node, call.changed) if call.changed else call.node
            for value, dtype in zip(call.inputs, signature(node)[0], strict=True):
                if value not in edges:
                    edges[value] = f"in{len(fed)}:0"
                    _declare(graph_def.node.add(name=f"in{len(fed)}"), dtype, feeds[value])
                    fed[edges[value]] = feeds[value]
            inputs = [edges[value] for value in call.inputs]
            graph_def.node.add(name=f"node{place}", op=node.op, input=inputs, attr=_stated(node))
            edges |= {value: f"node{place}:{slot}" for slot, value in enumerate(call.outputs)}
        return graph_def, fed

    def _completed(self, graph_def: Any) -> Any:
        """With the functions that it calls, and disarmed."""
        values = (value for node in graph_def.node for value in node.attr.values())
        if any(value.HasField("func") or value.list.func for value in values):
            graph_def.library.CopyFrom(self._source.library)
        disarm(graph_def, self._path)
        return graph_def


def _session(graph_def: Any) -> Any:
    tf = tensorflow_models.tensorflow()
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    return tensorflow_models.plain_session(graph)


def _run_serialised(graph: bytes, fetched: list[str], fed: Mapping[str, Array]) -> list[Array]:
    return list(map(np.asarray, _opened(graph).run(fetched, fed)))


@lru_cache(4)
def _opened(graph: bytes) -> Any:
    return _session(tensorflow_models.tensorflow().compat.v1.GraphDef.FromString(graph))


def _declare(node: Any, dtype: int, array: Array) -> None:
    """Some operators must know how many sizes or axes they are given. Other extents stay open."""
    node.op, node.attr["dtype"].type = "Placeholder", dtype
    node.attr["shape"].shape.SetInParent()
    for extent in array.shape:
        node.attr["shape"].shape.dim.add(size=extent if array.dtype.kind == "i" else -1)


def signature(node: Any) -> tuple[list[int], list[int]]:
    """The dtypes of a NodeDef's inputs and outputs. Raises KeyError for an unknown operator."""
    values = _stated(node)

    def dtypes(argument: Any) -> list[int]:
        if argument.type_list_attr:
            return list(values[argument.type_list_attr].list.type)
        count = values[argument.number_attr].i if argument.number_attr else 1
        return [argument.type or values[argument.type_attr].type] * min(count, 1 << 16)

    definition = _definition(node)
    takes, gives = definition.input_arg, definition.output_arg
    return [x for each in takes for x in dtypes(each)], [x for each in gives for x in dtypes(each)]


def attributes(node: Any) -> dict[str, Any]:
    """Those of a NodeDef's attributes that are numbers, text or lists of them."""
    found: dict[str, Any] = {}
    for name, value in _stated(node).items():
        if (kind := value.WhichOneof("value")) in _PLAIN_FIELDS:
            found[name] = value.s.decode(errors="replace") if kind == "s" else getattr(value, kind)
        elif kind == "list" and (numbers := [*value.list.i, *value.list.f]):
            found[name] = numbers
    return found


def _edited(node: Any, changed: Mapping[str, Any]) -> Any:
    copy = type(node)(name=node.name, op=node.op, attr=_stated(node))
    for name, value in changed.items():
        stated = copy.attr[name]
        if (kind := stated.WhichOneof("value")) == "list":
            (stated.list.f or stated.list.i)[:] = value
        else:
            setattr(stated, kind, value.encode() if isinstance(value, str) else value)
    return copy


def _stated(node: Any) -> dict[str, Any]:
    """Defaults filled in, and the notes of optimisers and of other versions left out."""
    return {
        each.name: node.attr.get(each.name, each.default_value) for each in _definition(node).attr
    }


def _definition(node: Any) -> Any:
    from tensorflow.python.framework import op_def_registry

    if (definition := op_def_registry.get(node.op)) is None:
        raise KeyError(node.op)
    return definition
