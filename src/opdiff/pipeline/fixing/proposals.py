"""The mends that fit a diagnosis, cheapest first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.dtypes import BY_NAME, FLOAT16
from opdiff.core.errors import OpdiffError
from opdiff.core.optypes import Trait, traits
from opdiff.emulation.prediction import out_of_range
from opdiff.emulation.trace import Trace
from opdiff.frameworks.onnx_nodes import reads
from opdiff.pipeline.fixing.candidates import Mends, Part
from opdiff.pipeline.fixing.rehearsal import Rehearsal
from opdiff.pipeline.fixing.trials import Blamed, Trials

_MOST_NODES = 8  # of one culprit, whose equivalent graphs are tried
_HEADROOM = 8  # a value so near the limit may pass it for another sample, or be clipped
_NEAR = 8  # nodes around the culprits, which are kept in float32 before any others


class Proposal(NamedTuple):
    part: Part
    items: tuple[str, ...]
    # What it is meant to clear. Without any, it counts only if the outputs become right.
    culprits: Sequence[Blamed] = ()


class Proposer:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._workshop = trials, trials.workshop
        self._model, precision = trials.workshop.original.model, trials.standard.precision
        self._supports = supports = trials.bench.device.supports
        self._is_narrow = precision not in ("exact", "float32", "float64")
        self._can_widen = self._is_narrow and "keep_float32" in supports
        self._can_skip = precision == "int8" and "keep_unquantised" in supports
        self._range = BY_NAME["bfloat16"] if precision == "bfloat16" else FLOAT16

    def costliest(self, mends: Mends, aim: float) -> list[str]:
        """More nodes to keep in float32, if rounding spoils the reference as it does the device.

        A device may round more than the rehearsal does, so a list that was not enough doubles.
        """
        error = self._trials.score(mends).error
        if not (self._can_widen and error):
            return []
        rehearsal = self._rehearsal(mends)
        if not (found := rehearsal.like(error)):
            return []
        nodes = rehearsal.nodes_to_keep(found, aim, len(mends.keep_float32) or 1)
        return self._workshop.originals(nodes, mends)

    def is_explained(self, culprit: Blamed, rehearsed: Mends) -> bool:
        """Whether the narrow type is its cause. A clipped constant looks like a wrong kernel."""
        kept = set(culprit.nodes).intersection(rehearsed.keep_float32)
        return culprit.is_rounding or bool(kept and kept.intersection(self._surveyed[1]))

    def proposals(
        self, mends: Mends, blamed: Sequence[Blamed], is_right: bool
    ) -> Iterator[Proposal]:
        """Where the outputs are right, only wrong kernels are left: other inputs may show them."""
        for fault in (each for each in blamed if not each.is_rounding):
            yield from self._options_for(fault, mends)
            yield from self._graphs_for(fault, "rewritten", mends)
        if is_right:
            return
        rounding = [each for each in blamed if each.is_rounding]
        if self._is_narrow:
            yield from self._for_precision(mends, rounding)
        if "passes_off" in self._supports:
            yield Proposal("passes_off", self._trials.passes(mends))
        for each in rounding:
            yield from self._graphs_for(each, "rescaled", mends)
            yield from self._graphs_for(each, "rewritten", mends)

    def _options_for(self, fault: Blamed, mends: Mends) -> Iterator[Proposal]:
        if fault.flag and "arguments" in self._supports:
            yield Proposal("arguments", (fault.flag,), [fault])
        if "passes_off" in self._supports:
            yield Proposal("passes_off", self._trials.passes(mends), [fault])
        if self._can_widen:  # a constant that was clipped looks like a wrong kernel
            yield from self._likely_lists(fault.nodes)
            yield Proposal("keep_float32", tuple(fault.nodes), [fault])

    def _graphs_for(self, culprit: Blamed, part: Part, mends: Mends) -> Iterator[Proposal]:
        for node in culprit.nodes[:_MOST_NODES]:
            for key in self._workshop.graphs_for(node, part, mends):
                yield Proposal(part, (key,), [culprit])

    def _for_precision(self, mends: Mends, rounding: Sequence[Blamed]) -> Iterator[Proposal]:
        """In each list the least likely come first, since the first are the first to be dropped."""
        suspects = [name for each in rounding for name in each.nodes]
        if self._can_skip:
            layers = [x.name for x in self._model.nodes if traits(x.op_type) & Trait.MATRIX]
            yield Proposal("keep_unquantised", _ranked(layers, suspects), rounding)
        floats, hazards = self._surveyed
        if self._can_widen:
            yield from self._likely_lists(suspects)
            rehearsal, around = self._rehearsal(mends), self._around(suspects)
            whole = rehearsal.whole()
            costly = rehearsal.nodes_to_keep(whole, min(whole.error, 1) / thresholds.CLEARLY)
            ranking = [*around[:_NEAR], *reversed(costly), *hazards, *around]
            yield Proposal("keep_float32", _ranked(floats, ranking), rounding)
        together = mends
        for node in hazards:  # one diagnosis for each would take many builds
            keys = islice(self._workshop.graphs_for(node, "rescaled", together), 1)
            together = together.adding("rescaled", keys)
        yield Proposal("rescaled", together.rescaled, rounding)

    def _rehearsal(self, mends: Mends) -> Rehearsal:
        trials, workshop = self._trials, self._workshop
        worst, kept = trials.exercises[trials.score(mends).worst], workshop.options(mends)
        return Rehearsal(workshop.subject(mends).model, worst, self._range, kept.keep_float32)

    def _likely_lists(self, suspects: Sequence[str]) -> Iterator[Proposal]:
        """Each costs one build, and no diagnosis."""
        near = self._around(suspects)[:_NEAR]
        for names in (suspects, near, [*suspects, *self._surveyed[1], *near]):
            yield Proposal("keep_float32", tuple(reversed(dict.fromkeys(names))))

    def _around(self, suspects: Sequence[str]) -> list[str]:
        """These nodes and the float nodes that they are joined to, the nearest first."""
        model, found, seen = self._model, list(dict.fromkeys(suspects)), set(suspects)
        for name in found:
            node = model.by_name[name]
            before = (model.producers[x].op for x in reads(node) if x in model.producers)
            after = (each.name for x in node.output for each in model.consumers.get(x, ()))
            found += (new := [x for x in dict.fromkeys((*before, *after)) if x not in seen])
            seen.update(new)
        floats = set(self._surveyed[0])
        return [name for name in found if name in floats]

    @cached_property
    def _surveyed(self) -> tuple[list[str], list[str]]:
        """The nodes that compute in floats, and those of them that meet extreme values."""
        nodes = [node for node in self._model.nodes if node.op_type != "Constant"]
        with suppress(OpdiffError):  # it holds values that are no numbers
            trace, floats, hazards = Trace(self._model, self._workshop.sample), [], []
            for node in nodes:
                values = [x for x in (*reads(node), *node.output) if x and x not in trace.sequences]
                if any(trace[name].dtype.kind == "f" for name in values):
                    floats.append(node.name)
                    is_large = _HEADROOM * max(trace[x].peak for x in values) > self._range.largest
                    if is_large or any(out_of_range(values, (), trace, self._range)):
                        hazards.append(node.name)
            return floats, hazards
        return [node.name for node in nodes], []


def _ranked(names: Sequence[str], likeliest: Sequence[str]) -> tuple[str, ...]:
    places = {name: place for place, name in enumerate(reversed(likeliest))}
    return tuple(sorted(names, key=lambda name: places.get(name, -1)))
