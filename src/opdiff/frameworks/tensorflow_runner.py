"""One TensorFlow node at a time, on given arrays and with optimisers off."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.frameworks import tensorflow_models

_PLAIN_FIELDS = ("s", "i", "f", "b")


class NodeRunner:
    """Weights are fed like any input, so that all nodes of one kind share a session."""

    def __init__(self, path: Path, graph_def: Any) -> None:
        self._path, self._source = path, graph_def
        self._tf = tensorflow_models.tensorflow()
        self._sessions: dict[bytes, Callable[..., list[Any]]] = {}

    def run(
        self, node: Any, inputs: Sequence[Array], slots: Sequence[int], changed: Mapping[str, Any]
    ) -> list[Array]:
        """The outputs `slots` of a NodeDef, with some attributes `changed`."""
        try:
            graph_def, dtypes = self._alone(_edited(node, changed) if changed else node, slots)
            key = graph_def.SerializeToString(deterministic=True)
            if key not in self._sessions:
                self._sessions[key] = self._session(graph_def, len(dtypes), len(slots))
            typed = (np.asarray(x, dtype) for x, dtype in zip(inputs, dtypes, strict=True))
            return list(map(np.asarray, self._sessions[key](*typed)))
        except (ValueError, TypeError, LookupError, self._tf.errors.OpError) as error:
            raise tensorflow_models.failure(self._path, error, node.name) from error

    def _alone(self, node: Any, slots: Sequence[int]) -> tuple[Any, list[Any]]:
        graph_def = self._tf.compat.v1.GraphDef(versions=self._source.versions)
        takes, gives = signature(node)
        dtypes = [self._tf.as_dtype(number).as_numpy_dtype for number in takes]
        for slot, number in enumerate(takes):
            graph_def.node.add(name=f"in{slot}", op="Placeholder").attr["dtype"].type = number
        fed = [each.name for each in graph_def.node]
        graph_def.node.add(name="node", op=node.op, input=fed, attr=_stated(node))
        for place, slot in enumerate(slots):
            result = graph_def.node.add(name=f"out{place}", op="Identity", input=[f"node:{slot}"])
            result.attr["T"].type = gives[slot]
        return graph_def, dtypes

    def _session(self, graph_def: Any, inputs: int, outputs: int) -> Callable[..., list[Any]]:
        values = graph_def.node[inputs].attr.values()
        if any(value.HasField("func") or value.list.func for value in values):
            graph_def.library.CopyFrom(self._source.library)
        tensorflow_models.disarm(graph_def, self._path)
        graph = self._tf.Graph()
        with graph.as_default():
            self._tf.graph_util.import_graph_def(graph_def, name="")
        session = tensorflow_models.plain_session(graph)
        fed, fetched = [f"in{k}:0" for k in range(inputs)], [f"out{k}:0" for k in range(outputs)]
        return lambda *arrays: session.run(fetched, dict(zip(fed, arrays, strict=True)))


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
