"""Variants of a compiled operator, for when there is no model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16, Array
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.replay import narrow
from opdiff.replay.rounding import EXACT, Rounding
from opdiff.replay.runners.compiled.call import Call, Inputs
from opdiff.replay.runners.compiled.products import MATMULS
from opdiff.replay.sources.compiled.backend import REPLAYS, CompiledReplay
from opdiff.replay.variants import operands, vocabulary
from opdiff.replay.variants.variant import BLOCKS, STEP_WORK, Dial, Variant

_MEANS = ("ReduceMean", "ReduceMeanD")
_SUMS = ("ReduceSum", "ReduceSumD", *_MEANS)


class _Watched(dict[str, Any]):
    """Attributes that note which of them are read. A real operator has dozens that are not."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        super().__init__(attrs)
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.read.setdefault(name, super().__getitem__(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class _ChangedInputs(Rounding):
    """Shows each part of an input that a replay reads to `change`, which may replace it."""

    def __init__(self, rounding: Rounding, change: Callable[[int, Array], Array]) -> None:
        self._rounding, self._change, self._count = rounding, change, itertools.count()
        self.step = rounding.step

    def __call__(self, values: Array, reader: Trait, is_constant: bool = False) -> Array:
        return self._change(next(self._count), self._rounding(values, reader, is_constant))


class _Rerun(CompiledReplay):
    """The same operator, computed by another function."""

    compute: Callable[[Box, Rounding], Array]

    def run(self, box: Box, rounding: Rounding = EXACT) -> Array:
        return self.compute(box, rounding)


class CompiledVariants:
    def __init__(self, replay: CompiledReplay, box: Box, step: float) -> None:
        self.replay, self.call, self.box, self.step = replay, replay.call, box, step
        watched = _Watched(self.call.op.attrs)
        self._with(op=self.call.op._replace(attrs=watched)).run(box)
        watched.get("half_pixel_centers")  # align_corners hides it
        self.attrs = {**watched.read, **self.call.turned}
        self.parts = self._parts(box, EXACT)
        self.work = STEP_WORK + sum(STEP_WORK + part.size for part in self.parts)

    def of_range(self) -> Iterator[Variant]:
        if traits(self.call.op.type) & Trait.NORMALISES:
            for chip in narrow.OVERFLOWS:
                held = self._with(turned={**self.call.turned, "overflow": chip})
                yield Variant("hidden_overflow", Message("variant.range"), held)

    def of_meaning(self) -> Iterator[Variant | Dial]:
        rank = max((part.ndim for part in self.parts), default=0)
        for cause, said, changed in vocabulary.other_attributes(self.attrs, rank):
            yield Variant(cause, said, self._setting(changed))
        yield from self._functions()
        yield from self._inputs()
        for name, value in self.attrs.items():
            if isinstance(value, float):
                yield Dial(vocabulary.cause_of(name), name, value, partial(self._dialled, name))
        yield from self.of_sums()

    def _with(self, **changed: Any) -> CompiledReplay:
        return self.replay._replace(call=self.call._replace(**changed))

    def _setting(self, changed: Mapping[str, Any]) -> CompiledReplay:
        op = self.call.op._replace(attrs={**self.call.op.attrs, **changed})
        return self._with(op=op, turned={**self.call.turned, **changed})

    def _dialled(self, name: str, value: float) -> CompiledReplay:
        return self._setting({name: value})

    def _rerun(self, compute: Callable[[Box, Rounding], Array]) -> _Rerun:
        rerun = _Rerun(*self.replay)
        rerun.compute = compute
        return rerun

    def _parts(self, box: Box, rounding: Rounding) -> list[Array]:
        """What the replay reads of its inputs, in order."""
        parts: dict[int, Array] = {}
        self.replay.run(box, _ChangedInputs(rounding, parts.setdefault))
        return list(parts.values())

    def _functions(self) -> Iterator[Variant]:
        op = self.call.op
        for cause, name, function in vocabulary.stand_ins(op.type):
            said = Message("variant.function", other=name, stated=op.type)
            yield Variant(cause, said, self._computing(lambda xs, _, f=function: f(*xs)))  # type: ignore[misc]
        for kind in filter(REPLAYS.__contains__, vocabulary.siblings(op.type)):
            said = Message("variant.function", other=kind, stated=op.type)
            yield Variant("variant", said, self._with(op=op._replace(type=kind)))

    def _computing(self, function: Callable[[list[Array], Array], Array]) -> _Rerun:
        """`function` makes the operator's own result from what it read and the right result."""

        def own(call: Call, box: Box) -> Array:
            parts: dict[int, Array] = {}
            reading = call._replace(rounding=_ChangedInputs(call.rounding, parts.setdefault))
            exact = REPLAYS[call.op.type](reading, box)
            return function(list(parts.values()), exact)

        return self._rerun(partial(self.replay.run_as, own))

    def _inputs(self) -> Iterator[Variant]:
        inputs = self.call.inputs
        slots = [slot for slot in range(len(inputs)) if inputs.has(slot)]
        for number, part in enumerate(self.parts):
            # A misreading moves values about, so it needs the whole input and not a part of it.
            whole = [slot for slot in slots if inputs[slot].shape == part.shape]
            name = Message("variant.operand", shape=part.shape) if whole else ""
            name = name or Message("variant.some_operand")
            shape = part.shape if whole else ()
            for said, misreading in operands.misreadings(
                name, shape, part.dtype.kind, self.call.shape
            ):
                misreads = partial(self._misreading, number, misreading)
                yield Variant("variant", said, self._rerun(misreads))
        for pair in itertools.combinations(slots[:4], 2):
            order = [dict((pair, pair[::-1])).get(slot, slot) for slot in range(len(inputs))]
            views = [inputs[slot] if inputs.has(slot) else None for slot in order]
            exchanged = Inputs(views, [inputs.constant[slot] for slot in order])
            said = Message("variant.exchanged", names=pair)
            yield Variant("inputs_swapped", said, self._with(inputs=exchanged))

    def _misreading(
        self, number: int, misreading: operands.Misreading, box: Box, rounding: Rounding
    ) -> Array:
        def change(count: int, values: Array) -> Array:
            return operands.misread(values, misreading) if count == number else values

        return self.replay.run(box, _ChangedInputs(rounding, change))

    def of_sums(self) -> Iterator[Variant]:
        """Sums are kept in 16 bits."""
        kind = self.call.op.type
        if kind in MATMULS:
            compute, length = self._narrow_product, self._factors(self.parts)[0].shape[-1]
        elif kind in _SUMS:
            compute = self._narrow_sum
            length = self._terms(self.parts).size // self.replay.run(self.box).size
        else:
            return
        for block in (block for block in BLOCKS if block < length):
            said = Message("variant.accumulator", length=length, block=block)
            step = max(self.step, FLOAT16.roundoff)
            yield Variant("accumulator", said, self._computing(partial(compute, block, step)))

    def _factors(self, parts: list[Array]) -> list[Array]:
        flags = (self.call.attr(f"transpose_x{n}", f"adj_x{n}") for n in (1, 2))
        return [x.swapaxes(-1, -2) if flag else x for x, flag in zip(parts, flags, strict=False)]

    def _narrow_product(self, block: int, step: float, parts: list[Array], exact: Array) -> Array:
        left, right = self._factors(parts)
        return np.asarray(exact + (narrow.narrow_product(left, right, block, step) - left @ right))

    @staticmethod
    def _terms(parts: list[Array]) -> Array:
        return next(part for part in parts if part.dtype.kind == "f")

    def _narrow_sum(self, block: int, step: float, parts: list[Array], exact: Array) -> Array:
        terms = self._terms(parts)
        axes = np.array(self.call.parameter("axes", 1)) % terms.ndim
        total = narrow.narrow_sum(terms, axes, block, step).reshape(exact.shape)
        return total * exact.size / terms.size if self.call.op.type in _MEANS else total
