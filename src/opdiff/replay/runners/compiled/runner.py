"""Runs a compiled operator: its own type's kernel, then the steps that are fused behind it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opdiff.core import boxes
from opdiff.core.boxes import Box
from opdiff.core.dtypes import Array
from opdiff.core.graph import Op
from opdiff.core.optypes import traits
from opdiff.replay import reading
from opdiff.replay.checks import require, stretched
from opdiff.replay.program import Node, Program, Reads, Runner, Values, unchanged
from opdiff.replay.protocol import Contract, Dumped
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.compiled import axes, choices, elementwise, moving, products, windows
from opdiff.replay.runners.compiled.call import Call, Inputs

REPLAYS = {
    name: function
    for family in (elementwise, moving, axes, windows, products, choices)
    for name, function in family.REPLAYS.items()
}
_PRODUCT_SAMPLE = 1 << 10  # each of these elements is a long sum


@dataclass
class Kernels(Runner):
    """The node with the operator's name is its own kernel. Any other is a fused step."""

    op: Op
    slot: int
    sound: Mapping[str, Dumped] | None  # the feeds on the reference's side, if it has them all

    def sample(self, program: Program, centre: Sequence[int]) -> Box:
        is_large = self.op.type in products.REPLAYS and math.prod(program.shape) > self.sample_size
        return boxes.sample(
            program.shape, centre, _PRODUCT_SAMPLE if is_large else self.sample_size
        )

    def run(self, program: Program, box: Box, rounding: Rounding) -> Array:
        require(self.op.type in REPLAYS and 0 not in program.shape)
        made: dict[str, Array] = {}
        part = self._unreduced(program, box)
        for node in program.nodes:
            if node.name == self.op.name:
                compute = partial(self._own, program, node, box, rounding)
            else:
                compute = partial(self._step, program, node, made, part, box, rounding)
                part = box if node.type in axes.REDUCTIONS else part
            made[node.outputs[0]] = program.computed(node, compute)
        result = np.asarray(made[program.target])
        if program.nodes[-1].name != self.op.name:
            return stretched(result, boxes.extents(box))
        require(result.shape == boxes.extents(box))
        return result

    def contract(self, program: Program, rounding: Rounding) -> Contract | None:
        make = choices.CONTRACTS.get(self.op.type)
        return make(self._call(program, program.nodes[0], self.op, rounding)) if make else None

    def on_reference(self, program: Program) -> Program | None:
        return None if self.sound is None else program._replace(feeds=self.sound)

    def settings(self, program: Program, node: Node, box: Box) -> Mapping[str, Any]:
        """Those that the kernel reads. A real operator has dozens that it does not."""
        if node.name != self.op.name:
            return node.attrs
        stated = _Watched(node.defaults)
        REPLAYS[node.type](self._call(program, node, self.op._replace(attrs=stated), EXACT), box)
        stated.get("half_pixel_centers")  # align_corners hides it
        return {**stated.read, **node.attrs}

    def _call(
        self, program: Program, node: Node, op: Op, rounding: Rounding, reads: Reads = unchanged
    ) -> Call:
        inputs = Inputs.of([program.feeds.get(name) for name in node.inputs])
        edit = None if reads is unchanged else lambda slot, part: reads(node.inputs[slot], part)
        return Call(op, self.slot, program.shape, inputs, node.attrs, rounding, edit)

    def _own(
        self, program: Program, node: Node, box: Box, rounding: Rounding, reads: Reads
    ) -> Array:
        require(node.type in REPLAYS)
        op = self.op if node.type == self.op.type else self.op._replace(type=node.type)
        call = self._call(program, node, op, rounding, reads)
        compute = partial(REPLAYS[op.type], call, box)
        if rounding is EXACT and op.type in products.REPLAYS and not call.edit:
            # Guesses at what is fused behind a product share its result.
            return reading.once([op, *call.inputs.views], box, compute, repr(node.attrs))
        return compute()

    def _step(
        self,
        program: Program,
        node: Node,
        made: Values,
        part: Box,
        box: Box,
        rounding: Rounding,
        reads: Reads,
    ) -> Array:
        is_reduction = node.type in axes.REDUCTIONS
        require(is_reduction or node.type in elementwise.TYPES)
        call, operands = self._call(program, node, self.op, rounding, reads), []
        for slot, name in enumerate(node.inputs):
            if name in made:
                operands.append(reads(name, rounding(made[name], traits(node.type))))
            else:
                operands.append(elementwise.operand(call, node.type, slot, part))
        if is_reduction:
            return axes.reduced(node.type, operands[0], node.attrs["axes"], box)
        # The operator's attributes are the first node's, and `scale` means another thing to each.
        return elementwise.apply(call._replace(op=self.op._replace(attrs={})), node.type, operands)

    def _unreduced(self, program: Program, box: Box) -> Box:
        """What the steps up to a reduction compute, for `box` of the result."""
        for node in program.nodes:
            if node.type in axes.REDUCTIONS and node.name != self.op.name:
                widest = max((x.actual.shape for x in program.feeds.values()), key=math.prod)
                return axes.unreduced(widest, node.attrs["axes"], box)
        return box


class _Watched(dict[str, Any]):
    """Attributes that note which of them are read."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        super().__init__(attrs)
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.read.setdefault(name, super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
