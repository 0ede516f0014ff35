"""Where a narrow dtype breaks a model, and which few nodes mend it by staying in float32."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import DType
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits_of_any
from opdiff.core.quality import OutputKind
from opdiff.diagnosis.outputs.of_samples import sampled_outputs
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.fusion import VIEW
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.trace import Trace
from opdiff.remedies.fewest import fewest

Judge = Callable[[Emulator], bool]
_MOST_RUNS = 200  # after which the set is still confirmed, but may be larger than it need be
_RESULT = Message("emulation.result")
_CONSTANT = Message("emulation.constant")
_INPUT = Message("emulation.input")


class Prediction(NamedTuple):
    broken: dict[str, str]  # the outputs that diverge, and why
    out_of_range: dict[str, str]  # by node, whether or not it does harm
    keep: tuple[str, ...]  # nodes that restore every output. Empty if none are needed, or none do
    runs: int


def predict(
    emulator: Emulator, agrees: Judge | None = None, kinds: Mapping[str, OutputKind] | None = None
) -> Prediction:
    """Find the broken outputs and their cure. `agrees` has the last word where a tie can occur."""
    for name, expected in emulator.expected.items():
        if np.isnan(expected).any():
            raise OpdiffError(
                Message("emulation.nan_in_float32", path=emulator.model.path, name=name)
            )
    search = _PrecisionSearch(emulator, _MOST_RUNS, agrees, kinds)
    broken = search.broken([])
    keep = search.mend([]) if broken else ()
    by_node = {k.originals[-1].name: why for k, why in search.hazards}
    return Prediction(broken, by_node, keep, search.runs)


def mend(emulator: Emulator, suspects: Collection[str], most_runs: int) -> tuple[str, ...]:
    """The suspects, and what more it takes to restore the outputs. Empty if those are right."""
    search = _PrecisionSearch(emulator, most_runs)
    return search.mend(suspects) if search.broken([]) else ()


def nodes_by_type(emulator: Emulator) -> dict[str, list[str]]:
    """By the type of their compiled operator."""
    found: dict[str, list[str]] = {}
    for kernel in emulator.kernels:
        found.setdefault(kernel.type, []).extend(_nodes([kernel]))
    return found


class _PrecisionSearch:
    def __init__(
        self,
        emulator: Emulator,
        most_runs: int,
        agrees: Judge | None = None,
        kinds: Mapping[str, OutputKind] | None = None,
    ) -> None:
        self.kinds = kinds or {}
        self.emulator, self.runs, self.most_runs = emulator, 0, most_runs
        trace, wide = emulator.device.trace, set(emulator.keep)
        self.kernels = [
            x for x in emulator.kernels if x.type != VIEW and wide.isdisjoint(_nodes([x]))
        ]
        whys = (
            next(out_of_range(x.inputs, x.outputs, trace, emulator.precision), "")
            for x in self.kernels
        )
        self.hazards = [(k, why) for k, why in zip(self.kernels, whys, strict=True) if why]
        self.agrees = agrees if any(_can_tie(x, trace) for x in emulator.kernels) else None
        self.given: Sequence[str] = ()

    def mend(self, given: Collection[str]) -> tuple[str, ...]:
        self.given = tuple(given)
        if given and not self.broken([]):
            return tuple(given)
        suspects = [kernel for kernel, _ in self.hazards]
        enough = (x for x in (suspects, self.kernels) if x and not self.broken(x))
        kept, left = next(enough, []), max(self.most_runs - self.runs, 0)
        more = _nodes(fewest(kept, lambda x: not self.broken(x), left))
        return tuple(dict.fromkeys((*given, *more))) if more else ()

    def broken(self, kept: Sequence[Kernel]) -> dict[str, str]:
        self.runs += 1
        expected, precision = self.emulator.expected, self.emulator.precision
        emulator = self.emulator.keeping({*self.emulator.keep, *self.given, *_nodes(kept)})
        results, model = emulator.run().outputs, emulator.model
        found = sampled_outputs(model, [results], [expected], precision.name, self.kinds).broken
        return {} if found and self.agrees and self.agrees(emulator) else found


def _can_tie(kernel: Kernel, trace: Trace) -> bool:
    chooses = traits_of_any(node.op_type for node in kernel.originals) & Trait.CHOOSES
    return bool(chooses) and any(trace[name].dtype.kind == "f" for name in kernel.inputs)


def _nodes(kernels: Sequence[Kernel]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.name for kernel in kernels for node in kernel.originals))


def out_of_range(
    inputs: Sequence[str], outputs: Sequence[str], trace: Trace, precision: DType
) -> Iterator[str]:
    """Why `precision` cannot hold some of an operator's values."""
    for name in (*outputs, *inputs):
        role = _RESULT if name in outputs else _CONSTANT if trace.is_constant(name) else _INPUT
        value = trace[name]
        if precision.largest < value.peak < np.inf:
            yield Message(
                "emulation.too_large",
                role=role,
                peak=value.peak,
                precision=precision,
                largest=precision.largest,
            )
        elif 0 < value.rms < precision.least_normal:
            yield Message(
                "emulation.too_small",
                role=role,
                rms=value.rms,
                precision=precision,
                least=precision.least_normal,
            )
