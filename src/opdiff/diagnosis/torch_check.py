"""Watching the operators that a device runs, and weighing each against the CPU at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opdiff.core import thresholds
from opdiff.core.boxes import Box
from opdiff.core.dtypes import FLOAT16
from opdiff.core.graph import Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.precision import coarsest, precision_of
from opdiff.core.result import Check
from opdiff.core.tensor import keeping_fetched
from opdiff.core.view import View
from opdiff.diagnosis.rules import ruling_on
from opdiff.diagnosis.ruling import Evidence
from opdiff.diagnosis.steps import Step
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.diagnosis.torch_work import StepWork, share_of, work_of
from opdiff.frameworks import torch_npu_ops
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_places import CodePlace, Places
from opdiff.replay.floor import Arithmetic, Weight
from opdiff.replay.own_error import OwnError, weight_of
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.pytorch import kernels
from opdiff.replay.runners.pytorch.on_cpu import Arguments, CpuCall, replay_of

# Their results hold whatever was in memory, or they only manage it.
_IDLE = ("empty", "new_empty", "resize", "set", "record_stream", "_pin_memory", "lift_fresh")
_OTHER_SHAPE = Weight(math.inf, math.inf, math.inf, 0.0, 0.0, 1, ())


class Checked(NamedTuple):
    name: str
    type: str
    place: CodePlace
    check: Check
    rule: str
    evidence: Evidence  # without its replay, which holds tensors


class Suspect(NamedTuple):
    """A call that looks wrong, with its tensors on the host."""

    checked: Checked
    function: Any
    reference: Callable[..., Any]
    arguments: Arguments
    layouts: list[tuple[str, tuple[int, ...]]]  # each tensor's device and strides
    actual: list[Any]
    call: CpuCall
    wrong: dict[int, Box | None]  # by slot: the worst part, or None for another shape
    departure: str | None  # the cause, if it computed what torch_npu is known to


class Checker(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self,
        calls: int | None,
        references: Mapping[str, Callable[..., Any]],
        keep: Callable[[Suspect], None],
    ) -> None:
        super().__init__()
        self._calls, self._references, self._keep = calls or math.inf, references, keep
        self._tolerances = Settings().tolerances()
        self._seen: Counter[Any] = Counter()
        self._failed: set[Any] = set()
        self._numbers: Counter[str] = Counter()
        self._work: dict[Any, StepWork] = {}  # of one call, by operator and shape
        self._unchecked: set[Any] = set()
        self.places = Places()
        self.checked: list[Checked] = []
        self.passed_over = 0  # later calls of an operator and shape
        self.first_nan: Checked | None = None

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, place = kwargs or {}, self.places.current()
        is_idle = function.__name__.startswith(_IDLE) or function.namespace == "profiler"
        if function.is_view or is_idle or torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        with values.unwatched():
            parts = list(self._prepared(function, args, kwargs))
        result = function(*args, **kwargs)
        with values.unwatched(), np.errstate(all="ignore"), keeping_fetched():
            for index, key, is_due, given, before in parts:
                own = result if index is None or result is None else result[index]
                outputs = [values.local(x) for x in kernels.outputs(function, *given, own)]
                is_first_nan = not self.first_nan and _makes_nan(before, outputs)
                if not outputs:
                    continue
                if not (is_due or is_first_nan):
                    self.passed_over += 1
                    continue
                self.checked.append(found := self._check(function, place, given, before, outputs))
                self._weigh_work(key, found, given, outputs)
                self._failed |= {key} if found.check == "wrong" else set()
                is_nan = is_first_nan and any(x.isnan().any() for x in _floats(outputs))
                self.first_nan = found if is_nan else self.first_nan
        return result

    def unchecked_work(self) -> tuple[float, list[str]]:
        """The share of the work that unchecked operators did, and their types, the most first."""
        whole = {key: work.times(self._seen[key]) for key, work in self._work.items()}
        parts = {key: whole[key] for key in self._unchecked if any(whole[key])}
        keys = sorted(parts, key=lambda key: parts[key][::-1], reverse=True)
        kinds = dict.fromkeys(kernels.type_of(function) for function, _ in keys)
        return share_of(parts.values(), whole.values()), list(kinds)

    def _weigh_work(self, key: Any, found: Checked, given: Arguments, outputs: list[Any]) -> None:
        sizes = [x.numel() for x in (*values.tensors_in(given), *outputs) if x.dtype != torch.bool]
        self._work[key] = work_of(found.type, kernels.traits_of(key[0], *given), sizes)
        if found.check == "unchecked":
            self._unchecked.add(key)

    def _prepared(
        self, function: Any, args: Any, kwargs: Any
    ) -> Iterator[tuple[int | None, Any, bool, Arguments, Arguments]]:
        """Each part of the call that may be checked, with its arguments as they are now."""
        for index, given in kernels.parts(function, args, kwargs):
            key = function, _signature(given)
            self._seen[key] += 1
            is_due = self._seen[key] <= self._calls and key not in self._failed
            if is_due or (index is None and not self.first_nan):
                yield index, key, is_due, given, _preserved(function, given)
            else:
                self.passed_over += 1

    def _check(
        self,
        function: Any,
        place: CodePlace,
        given: Arguments,
        before: Arguments,
        outputs: list[Any],
    ) -> Checked:
        kind = kernels.type_of(function)
        stem = ".".join(filter(None, (place.module, "backward" if place.is_backward else "", kind)))
        op = Op(f"{stem}.{self._numbers[stem]}", kind)
        self._numbers[stem] += 1
        # Another library's operator may talk to other ranks, so it is never run twice.
        reference = self._references.get(kind, function if function.namespace == "aten" else None)
        tensors = list(values.tensors_in(given))
        is_plain = all(values.dtype_of(x) and x.layout is torch.strided for x in tensors + outputs)
        if not (reference and is_plain):
            return _ruled(op, place, Evidence(declined=Message("declined.framework")))
        if kernels.traits_of(function, *given) & Trait.RANDOM:
            return _ruled(op, place, Evidence(declined=Message("declined.opaque")))
        arguments = values.with_tensors(before, values.on_host)
        call = CpuCall(function, reference, lambda: arguments)
        actual = [*map(values.on_host, outputs)]
        if translated := torch_npu_ops.TRANSLATIONS.get(kind):
            actual = translated(actual, *arguments[0], **arguments[1])
        try:
            errors = list(self._own_errors(call, arguments, actual))
        except Declined as declined:
            return _ruled(op, place, Evidence(declined=declined.reason))
        is_exact = bool(call.traits & Trait.MOVES) or not _floats(outputs)
        found = _ruled(op, place, _evidence([own for _, own, _ in errors], is_exact))
        if found.check == "wrong":
            wrong = {slot: box for slot, own, box in errors if own.weight.is_wrong}
            layouts = [(str(x.device), x.stride()) for x in tensors]
            tried = function, reference, arguments, layouts, actual, call, wrong
            self._keep(Suspect(found, *tried, self._departure(function, arguments, actual)))
        return found

    def _departure(self, function: Any, arguments: Arguments, actual: list[Any]) -> str | None:
        if not (known := torch_npu_ops.DEPARTURES.get(kernels.type_of(function))):
            return None
        cause, instead = known
        errors = self._own_errors(CpuCall(function, instead, lambda: arguments), arguments, actual)
        return None if any(own.weight.is_wrong for _, own, _ in errors) else cause

    def _own_errors(
        self, call: CpuCall, arguments: Arguments, actual: list[Any]
    ) -> Iterator[tuple[int, OwnError, Box | None]]:
        """For each result: its slot, and the own error and the box of its worst part."""
        inputs = _floats(values.tensors_in(arguments))
        is_wild = not all(map(_is_tame, inputs))
        for slot, (ours, theirs) in enumerate(zip(actual, call.results(), strict=False)):
            known = self._arithmetic(call, [ours, *inputs])._replace(has_wild_inputs=is_wild)
            if ours.shape != theirs.shape:
                if not slot:  # devices differ in what else they return
                    replay = replay_of(call, slot, tuple(ours.shape))
                    yield slot, OwnError(replay, _OTHER_SHAPE, 1.0, known), None
            elif ours.is_complex():
                raise Declined(Message("declined.complex"))
            elif ours.numel() and not call.is_scratch(slot, ours):
                result = View.of(held := call.comparable(ours))
                replay = replay_of(call, slot, result.shape)
                first, *others = replay.parts()  # the first shows the floor, even with no error
                erring = (x for x in others if not np.array_equal(held[x], replay.run(x)))
                parts = ((weight_of(replay, result, x, known), x) for x in (first, *erring))
                weight, box = max(parts, key=lambda part: part[0].floors)
                yield slot, OwnError(replay, weight, 1.0, known), box

    def _arithmetic(self, call: CpuCall, tensors: list[Any]) -> Arithmetic:
        """The arithmetic of the first of `tensors`, which the others went into."""
        dtypes = [dtype for x in tensors if (dtype := values.dtype_of(x))]
        tolerance = self._tolerances[coarsest(map(precision_of, dtypes))]
        return tolerance.arithmetic(dtypes[0], call.traits)._replace(
            flushed=dtypes[0].least_normal if dtypes[0].kind == "float" else 0.0,
            least=FLOAT16.smallest * (dtypes[0] is FLOAT16),
            holds_mask=not call.traits & Trait.MATRIX,
        )


def _evidence(errors: list[OwnError], is_exact: bool) -> Evidence:
    """The evidence of the call's worst result."""
    worst = max(errors, key=lambda own: own.weight.floors, default=None)
    excess = worst.weight.floors / thresholds.FLOORS if worst else 0.0
    floors = [own.floor for own in errors if own.weight.size and not is_exact]
    smallest = thresholds.FLOORS * max(floors) if floors else None
    return Evidence("operator", excess, smallest, own=worst)


def _ruled(op: Op, place: CodePlace, evidence: Evidence) -> Checked:
    ruling = ruling_on(Step(op, Port(op.name, 0), None, (), Trait.NONE), evidence)
    return Checked(op.name, op.type, place, ruling.check, ruling.rule, evidence._replace(own=None))


def _signature(value: Any) -> Any:
    """What may select another kernel. A number such as a learning rate does not."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return value.dtype, value.device, is_dense and (value.shape, value.stride())
    if isinstance(value, dict | list | tuple):
        return tuple(map(_signature, value.items() if isinstance(value, dict) else value))
    return value if isinstance(value, int | str | torch.dtype) else None


def _preserved(function: Any, given: Arguments) -> Arguments:
    changed = {id(tensor) for tensor in kernels.written(function, *given)}
    return values.with_tensors(
        given, lambda x: values.local(x).clone() if id(x) in changed else values.local(x)
    )


def _floats(tensors: Any) -> list[Any]:
    dense = (x for x in tensors if x.layout is torch.strided and values.dtype_of(x))
    return [x for x in dense if x.is_floating_point() and x.itemsize > 1 and x.numel()]


def _is_tame(tensor: Any) -> bool:
    """Whether it holds no NaN and no +inf. Masks hold -inf."""
    return bool(tensor.max() < math.inf)


def _makes_nan(before: Arguments, outputs: list[Any]) -> bool:
    """Whether the call makes a NaN, or the inf from which NaN comes."""
    if all(map(_is_tame, _floats(outputs))):
        return False
    inputs = _floats(values.tensors_in(before))
    has_nan = any(x.isnan().any() for x in _floats(outputs))
    return not any(x.isnan().any() for x in inputs) if has_nan else all(map(_is_tame, inputs))
