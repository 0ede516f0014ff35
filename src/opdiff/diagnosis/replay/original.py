"""Replaying the original model's nodes behind a compiled operator, on the device's inputs.

This module imports onnx, so import it only where a model is given.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Op, Port
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.diagnosis import kinds
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.replay.arithmetic import narrowed
from opdiff.diagnosis.replay.call import LARGEST_READ, Declined, Knob
from opdiff.diagnosis.replay.compiled import OVERFLOW, RESIZE_MODES
from opdiff.frameworks.onnx_model import OnnxModel, attributes, outside_values, reads
from opdiff.pairing.plan import Row

# The compiler drops these, so they lie between groups.
_ELIDED = frozenset({"Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_MOST_FUSED = 16  # nodes taken for one operator's, where no graph lists them
_ATTRIBUTE_KNOBS = {
    "Resize": Knob("resize_mode", "coordinate_transformation_mode", "half_pixel", RESIZE_MODES),
    "Gelu": Knob("gelu_form", "approximate", "none", ("none", "tanh")),
    **{
        f"{kind}Normalization": Knob("epsilon", "epsilon", 1e-5)
        for kind in ("Batch", "Group", "Instance", "Layer")
    },
}


class Original:
    """The model that was compiled, with its reference run."""

    def __init__(self, model: OnnxModel, reference: Run) -> None:
        self.model, self._reference = model, reference
        self._inputs = {each.name for each in model.inputs}

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on the inputs' values, not only on their shapes."""
        found = set(self._inputs)
        for node in self.model.nodes:
            if node.op_type not in ("Shape", "Size") and not found.isdisjoint(reads(node)):
                found.update(node.output)
        return found

    def value(self, origin: Port | None) -> str | None:
        """The model's name for a reference tensor."""
        node = self.model.by_name.get(origin.op) if origin else None
        if origin and node and origin.slot < len(node.output):
            return str(node.output[origin.slot])
        return origin.op if origin and origin.op in self._inputs else None

    def reference(self, value: str) -> Tensor | None:
        port = self.model.producers.get(value, Port(value, 0))
        record = self._reference.find(port.op)
        tensor = record.outputs.get(port.slot) if record else None
        return tensor if isinstance(tensor, Tensor) and not self._reference.is_device else None

    def as_model_holds(self, value: str, array: Array) -> Array:
        if (like := self.reference(value)) and like.size == array.size:
            return np.ascontiguousarray(array, like.dtype.decoded).reshape(like.shape)
        return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else None)

    def replay(self, flow: Flow, port: Port) -> OriginalReplay | None:
        """None if the output is no value of the model, or an input that it needs was not dumped."""
        op, row = flow.graph.ops[port.op], flow.rows[flow.witness[port]]
        target = self.value(row.origin)
        if not target or not row.actual or row.actual.tensor.size > LARGEST_READ:
            return None
        if op.name in flow.plan.quantised:
            return None  # the model would take its codes for values
        if flow.plan.edges_guessed:  # the model itself says which dumped results feed this one
            group, sources = None, [flow.rows[number] for number in flow.witness.values()]
        else:
            fed = list(self._sources(flow, op))
            group = {
                name for member in (op, *(x for x, _ in fed)) for name in member.original_names
            }
            sources = [source for _, source in fed if source]
        values = ((self.value(source.origin), source.actual) for source in sources)
        dumped = {value: view for value, view in values if view and value and value in self.varying}
        if dumped.pop(target, None) and group is not None:
            return None  # a conversion: the model has no node for it
        if (nodes := self._nodes(target, group, dumped)) is None:
            return None
        dumped = {value: dumped[value] for value in outside_values(nodes) if value in dumped}
        if any(self._is_cut(*each) for each in (*dumped.items(), (target, row.actual))):
            return None
        if any(kinds.RANDOM.search(n.op_type) and n.op_type != "Dropout" for n in nodes):
            return None
        return OriginalReplay(self, nodes, dumped, target, row.actual.shape)

    def _is_cut(self, value: str, view: View) -> bool:
        """Whether only part of the value is compared. The nodes would take it for the whole."""
        whole = self.reference(value)
        return whole is not None and whole.size > math.prod(view.shape)

    def _sources(self, flow: Flow, op: Op) -> Iterator[tuple[Op, Row | None]]:
        """The rows that feed `op`, through the other operators that its nodes were split into."""
        pending, seen = [op], {op.name}
        while pending:
            member = pending.pop()
            for slot, port in enumerate(member.inputs):
                number = flow.input_row(member, slot)
                row = None if number is None else flow.rows[number]
                yield member, row
                producer = flow.graph.ops.get(port.op)
                inner = producer and (producer.is_multiop or producer.originals == ())
                if producer and inner and port.op not in seen and not (row and row.origin):
                    seen.add(port.op)
                    pending.append(producer)

    def _nodes(
        self, target: str, group: set[str] | None, dumped: Container[str]
    ) -> list[NodeProto] | None:
        chosen: dict[str, NodeProto] = {}
        pending = [target]
        while pending:
            value = pending.pop()
            if value in dumped or self.model.is_constant(value):
                continue
            if value not in self.varying and value != target and self.reference(value):
                continue
            if value not in self.model.producers:
                return None
            node = self.model.by_name[self.model.producers[value].op]
            is_foreign = len(chosen) > _MOST_FUSED if group is None else node.name not in group
            if value in self.varying and is_foreign and node.op_type not in _ELIDED:
                return None
            if node.name not in chosen:
                chosen[node.name] = node
                pending += reads(node)
        return sorted(chosen.values(), key=lambda node: self._position[node.name]) or None

    @cached_property
    def _position(self) -> dict[str, int]:
        return {node.name: place for place, node in enumerate(self.model.nodes)}

    def effect(self, origin: Port | None, error: Array) -> float | None:
        """The largest relative error that `error`, added to one tensor, makes in a model output."""
        value = self.value(origin)
        tensor = self.reference(value) if value else None
        if not value or not tensor or tensor.size != error.size:
            return None
        feeds = {value: self.as_model_holds(value, tensor.read() + error.reshape(tensor.shape))}
        reached, nodes = {value}, []
        for node in self.model.nodes:
            if not reached.isdisjoint(reads(node)):
                reached.update(node.output)
                nodes.append(node)
        outputs = [name for name in self.model.outputs if name in reached]
        for name in outside_values(nodes):
            if name != value and not self.model.is_constant(name) and (x := self.reference(name)):
                feeds[name] = x.read()
        try:
            computed = [name for name in outputs if name != value]
            results = feeds | (self.model.run(nodes, feeds, computed) if computed else {})
        except OpdiffError:
            return None
        effects: list[Any] = [0.0]
        for name in outputs:
            if (x := self.reference(name)) and x.shape == np.shape(results[name]):
                expected = x.read().astype(np.float64)
                effects.append(
                    np.linalg.norm(results[name] - expected) / (np.linalg.norm(expected) or 1)
                )
        return float(max(effects)) if np.isfinite(effects).all() else math.inf


class OriginalReplay:
    """Holds no values between calls, as a run has one for every operator."""

    def __init__(
        self,
        original: Original,
        nodes: list[NodeProto],
        dumped: Mapping[str, View],
        target: str,
        shape: tuple[int, ...],
    ) -> None:
        self.original, self.model, self.nodes = original, original.model, nodes
        self.dumped, self.target, self.shape = dumped, target, shape

    @property
    def feeds(self) -> dict[str, Array]:
        feeds = {}
        for value in outside_values(self.nodes):
            if value in self.dumped:
                feeds[value] = self.original.as_model_holds(value, self.dumped[value].read())
            elif not self.model.is_constant(value) and (tensor := self.original.reference(value)):
                feeds[value] = tensor.read()
        return feeds

    def on_reference(self) -> OriginalReplay | None:
        if not all(map(self.original.reference, self.dumped)):
            return None
        return OriginalReplay(self.original, self.nodes, {}, self.target, self.shape)

    def run(self, box: Box, turned: Mapping[str, Any] | None = None) -> Array:
        if not turned:
            return self._result(self.nodes, self.feeds)[box]
        if "overflow" in turned:
            return self._stepwise(lambda x: narrowed(x, turned["overflow"]))[box]
        feeds = self.feeds | {k: np.float32(v) for k, v in turned.items() if k in self._epsilons}
        return self._result([_with(node, turned) for node in self.nodes], feeds)[box]

    def rounded(self, box: Box, step: float) -> Array:
        """The result if every constant and every node's result is rounded: the rounding floor."""

        def round_off(values: Array) -> Array:
            fraction, exponent = np.frexp(values)
            return np.ldexp(np.rint(fraction / step) * step, exponent).astype(values.dtype)

        return self._stepwise(round_off)[box]

    def knobs(self) -> list[Knob]:
        found = [OVERFLOW] if len(self.nodes) > 1 else []
        found += [Knob("epsilon", name, value) for name, value in self._epsilons.items()]
        for node in self.nodes:
            if knob := _ATTRIBUTE_KNOBS.get(node.op_type):
                found.append(knob._replace(stated=attributes(node).get(knob.name, knob.stated)))
        return found

    @cached_property
    def _epsilons(self) -> dict[str, float]:
        """Constants that are added just before a square root."""
        roots = {node.input[0] for node in self.nodes if node.op_type == "Sqrt"}
        sums = (node for node in self.nodes if node.op_type == "Add" and node.output[0] in roots)
        constants = {name: self.model.constant(name) for node in sums for name in node.input}
        return {k: float(v.item()) for k, v in constants.items() if v is not None and v.size == 1}

    def _stepwise(self, hold: Callable[[Array], Array]) -> Array:
        def held(values: Array) -> Array:
            return np.asarray(hold(values)) if values.dtype.kind == "f" else values

        values = self.feeds
        for name in outside_values(self.nodes):
            if (constant := self.model.constant(name)) is not None:
                values[name] = held(constant)
        try:
            for node in self.nodes[:-1]:
                values |= {k: held(v) for k, v in self.model.run([node], values).items()}
        except OpdiffError as error:
            raise Declined from error
        return self._result(self.nodes[-1:], values)

    def _result(self, nodes: list[NodeProto], feeds: Mapping[str, Any]) -> Array:
        try:
            return np.reshape(self.model.run(nodes, feeds, [self.target])[self.target], self.shape)
        except (OpdiffError, ValueError) as error:
            raise Declined from error


def _with(node: NodeProto, turned: Mapping[str, Any]) -> NodeProto:
    knob = _ATTRIBUTE_KNOBS.get(node.op_type)
    if not knob or knob.name not in turned:
        return node
    changed = attributes(node) | {knob.name: turned[knob.name]}
    return helper.make_node(node.op_type, node.input, node.output, node.name, **changed)
