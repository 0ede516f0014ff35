"""Compiled against eager: whether they differ, and in which module."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from opdiff.core import thresholds
from opdiff.core.calls import unwrapped
from opdiff.core.precision import coarsest, precision_of
from opdiff.core.setup import Compilation, Miscompiled
from opdiff.diagnosis.tolerance.settings import Settings, Tolerance
from opdiff.formats.calls import ROOT
from opdiff.frameworks import torch_compiled
from opdiff.frameworks import torch_values as values
from opdiff.frameworks.torch_compiled import Bypassed, CompiledCall
from opdiff.frameworks.torch_intercept import KeptCall, eagerly, undisturbed


class _BothWays(NamedTuple):
    errors: tuple[float, float]  # of the outputs, and of the gradients
    tolerance: Tolerance


def tried_both_ways(bypassed: Bypassed, model: Any = None) -> Compilation:
    """Runs each compiled call that was bypassed. Modules are named as parts of `model`."""
    tried, faults = 0, []
    for each in filter(None, bypassed.calls.values()):
        root = each.root if model is None else model
        try:
            with undisturbed(each.call.module):
                if _is_repeatable(each.call):
                    faults += _faults(
                        each, {x: name for name, x in root.named_modules(prefix=ROOT)}
                    )
                    tried += 1
        except Exception:  # the user's code, or the compiler; the run itself must not be lost
            continue
    return Compilation(tried, len(bypassed.calls) - tried, tuple(faults))


def _is_repeatable(call: KeptCall) -> bool:
    """A compiler draws other random numbers, so a call that draws any proves nothing."""
    with eagerly():
        first, second = ([x.detach() for x in values.tensors_in(call.again())] for _ in range(2))
    return _error(first, second) <= _tolerance(call, first).step


def _faults(compiled: CompiledCall, names: dict[Any, str]) -> list[Miscompiled]:
    call, backend = compiled.call, compiled.backend
    whole = torch_compiled.compiled_alone(call.module, backend) if compiled.is_enclosed else None
    found = _both_ways(call, whole or call.module)
    side = next((n for n, x in enumerate(found.errors) if x > found.tolerance.error), None)
    if side is None:
        return []
    call, error = _innermost(call, found.errors[side], side, backend)
    name = unwrapped(names.get(call.module, ROOT))
    kind = type(getattr(call.module, "_orig_mod", call.module)).__name__
    return [Miscompiled(name, kind, error if error < math.inf else None, bool(side))]


def _innermost(call: KeptCall, error: float, side: int, backend: Any) -> tuple[KeptCall, float]:
    """The first part that is wrong when it is compiled alone, or else the call itself."""
    with suppress(Exception):  # a part that cannot be compiled alone does not clear the whole
        for part in torch_compiled.calls_within(call):
            found = _both_ways(part, torch_compiled.compiled_alone(part.module, backend))
            if found.errors[side] > thresholds.OWN_ROUNDINGS * found.tolerance.step:
                return _innermost(part, found.errors[side], side, backend)
    return call, error


def _both_ways(call: KeptCall, compiled: Callable[..., Any]) -> _BothWays:
    with eagerly():
        outputs, gradients = torch_compiled.results_of(call, call.module)
    with torch_compiled.insisting():
        ours = torch_compiled.results_of(call, compiled)
    each = (
        _error([x], [y]) for x, y in zip(ours[0], outputs, strict=True) if y.is_floating_point()
    )
    # One weight's gradient can be all rounding, so they are judged together.
    return _BothWays(
        (max(each, default=0.0), _error(ours[1], gradients)), _tolerance(call, outputs)
    )


def _tolerance(call: KeptCall, outputs: Sequence[Any]) -> Tolerance:
    tensors = [*outputs, *call.module.parameters(), torch.empty(0, dtype=call.autocast)]
    dtypes = filter(None, map(values.dtype_of, tensors))
    return Settings().tolerances()[coarsest(map(precision_of, dtypes))]


def _error(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    error = size = 0.0
    for x, y in zip(ours, theirs, strict=True):
        x, y = (values.on_host(each).float() for each in (x, y))
        if x.shape != y.shape or not torch.equal(x.isfinite(), is_finite := y.isfinite()):
            return math.inf
        error += float((x - y).where(is_finite, 0).norm()) ** 2
        size += float(y.where(is_finite, 0).norm()) ** 2
    return math.sqrt(error / size) if size else math.inf if error else 0.0
