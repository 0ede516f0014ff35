"""Where a narrow dtype breaks a model, and which few nodes mend it by staying in float32."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import DType
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.diagnosis.results import judge_arrays
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.fusion import VIEW
from opdiff.emulation.operators import Kernel
from opdiff.emulation.trace import Trace

_MOST_RUNS = 200  # after which the set is still confirmed, but may be larger than it need be
_RESULT = Message("emulation.result")
_CONSTANT = Message("emulation.constant")
_INPUT = Message("emulation.input")


class Prediction(NamedTuple):
    broken: dict[str, str]  # the outputs that diverge, and why
    out_of_range: dict[str, str]  # by node, whether or not it does harm
    keep: tuple[str, ...]  # nodes that restore every output. Empty if none are needed, or none do
    runs: int


def predict(emulator: Emulator) -> Prediction:
    for name, expected in emulator.expected.items():
        if np.isnan(expected).any():
            raise OpdiffError(
                Message("emulation.nan_in_float32", path=emulator.model.path, name=name)
            )
    trace = emulator.device.trace
    kernels = [kernel for kernel in emulator.kernels if kernel.type != VIEW]
    hazards = {
        k.name: why for k in kernels if (why := next(_hazards(k, trace, emulator.precision), ""))
    }
    search = _Search(emulator)
    broken = search.broken([])
    kept: list[Kernel] = []
    if broken:
        suspects = [kernel for kernel in kernels if kernel.name in hazards]
        enough = (each for each in (suspects, kernels) if each and not search.broken(each))
        kept = search.shrink(next(enough, []))
    by_node = {k.originals[-1].name: hazards[k.name] for k in kernels if k.name in hazards}
    return Prediction(broken, by_node, _nodes(kept), search.runs)


class _Search:
    def __init__(self, emulator: Emulator) -> None:
        self.emulator, self.runs = emulator, 0

    def broken(self, kept: Sequence[Kernel]) -> dict[str, str]:
        self.runs += 1
        expected, precision = self.emulator.expected, self.emulator.precision
        outputs = self.emulator.keeping(set(_nodes(kept))).run().outputs
        reasons = {
            name: judge_arrays(actual, expected[name], precision)
            if actual.shape == expected[name].shape
            else Message("emulation.shape_changes")
            for name, actual in outputs.items()
        }
        return {name: reason for name, reason in reasons.items() if reason}

    def shrink(self, kept: list[Kernel]) -> list[Kernel]:
        """Drop halves, then quarters and so on, wherever the outputs hold without them."""
        size = len(kept)
        while size > 1:
            size, start = (min(size, len(kept)) + 1) // 2, 0
            while start < len(kept) and self.runs < _MOST_RUNS:
                rest = kept[:start] + kept[start + size :]
                if rest and not self.broken(rest):
                    kept = rest
                else:
                    start += size
        return kept


def _nodes(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for kernel in kernels for node in kernel.originals))


def _hazards(kernel: Kernel, trace: Trace, precision: DType) -> Iterator[str]:
    least_normal = precision.smallest / (2 * precision.roundoff)
    for name in (*kernel.outputs, *kernel.inputs):
        role = (
            _RESULT if name in kernel.outputs else _CONSTANT if trace.is_constant(name) else _INPUT
        )
        value = trace[name]
        if precision.largest < value.peak < np.inf:
            yield Message(
                "emulation.too_large",
                role=role,
                peak=value.peak,
                precision=precision,
                largest=precision.largest,
            )
        elif 0 < value.rms < least_normal:
            yield Message(
                "emulation.too_small",
                role=role,
                rms=value.rms,
                precision=precision,
                least=least_normal,
            )
