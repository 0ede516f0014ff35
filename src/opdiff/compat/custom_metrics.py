"""The cells of metric plug-ins, written for the vendor's tool."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from opdiff.compat.columns import NOT_COMPUTED, named
from opdiff.compat.plugins import Plugin
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison
from opdiff.engine.workers import Workers
from opdiff.pairing.plan import Plan, Row

Arguments = Mapping[str, Mapping[str, str]]


class ShapeType(enum.Enum):
    Scalar = 0
    Tensor = 3


def with_custom_metrics(
    result: Comparison,
    plan: Plan,
    plugins: Mapping[str, Plugin],
    arguments: Arguments,
    workers: Workers,
) -> Comparison:
    arguments = {named(word, plugins) or word: given for word, given in arguments.items()}
    tensors = list(result.tensors)
    compared = [number for number, tensor in enumerate(tensors) if tensor.stats]
    tasks = (partial(_cells, plan.rows[number], plugins, arguments) for number in compared)
    for number, (cells, messages) in zip(compared, workers.run(tasks), strict=True):
        reason = sentences(tensors[number].reason, *messages)
        tensors[number] = replace(tensors[number], custom=cells, reason=reason)
    return replace(result, tensors=tuple(tensors))


def _cells(
    row: Row, plugins: Mapping[str, Plugin], arguments: Arguments
) -> tuple[dict[str, str], list[str]]:
    assert row.actual and row.reference
    cells, messages = dict.fromkeys(plugins, NOT_COMPUTED), []
    for name, plugin in plugins.items():
        try:
            sides = (row.actual.read(), row.reference.read())
            kinds = {side.dtype.kind for side in sides}
            dtype = bool if kinds == {"b"} else np.complex64 if "c" in kinds else np.float32
            args = SimpleNamespace(**arguments.get(name, {}))
            args.my_output_dump_file = row.actual.tensor.path
            args.ground_truth_dump_file = row.reference.tensor.path
            args.shape_type = ShapeType.Scalar if sides[0].size == 1 else ShapeType.Tensor
            answer = plugin(*(side.astype(dtype).ravel() for side in sides), args)
            if not isinstance(answer, tuple | list) or len(answer) != 2:
                raise OpdiffError(Message("compat.metric_answer", name=name))
            cells[name] = str(answer[0])
            messages.append(str(answer[1] or ""))
        except OpdiffError as error:
            messages.append(error.message)
    return cells, messages
