"""The measured rows, arranged along the dataflow."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from operator import is_
from typing import NamedTuple

from opdiff.core.compact import make
from opdiff.core.dtypes import FLOAT16, FLOAT32, Array
from opdiff.core.graph import OUTPUT_TYPE, Op, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.precision import TF32, coarsest, precision_of
from opdiff.core.run import Run
from opdiff.core.stats import Stats
from opdiff.diagnosis.tolerance.bits import fits
from opdiff.diagnosis.tolerance.code_noise import CodeNoise
from opdiff.diagnosis.tolerance.levels import Levels, own_allowance
from opdiff.diagnosis.tolerance.masks import Masks
from opdiff.diagnosis.tolerance.rows import RowJudge
from opdiff.diagnosis.tolerance.settings import Settings, Tolerance
from opdiff.diagnosis.training import step_results
from opdiff.formats.calls import place_of
from opdiff.metrics.jobs import Outcome
from opdiff.pairing.plan import Plan, Row
from opdiff.pairing.summarised import has_values

WIDE = 32  # inputs, from which what is known of them is worth keeping for the next reader
_SHARED_SPAN = 32  # undumped operators that are listed again, for a later reader
_NARROW_FLOATS = ("float16", "bfloat16")


class Reading(NamedTuple):
    """A row that was measured and judged."""

    number: int
    row: Row
    stats: Stats  # without an attention mask's values, where those are harmless
    levels: Levels
    divergence: str | None
    tolerance: Tolerance
    is_float: bool

    @property
    def op(self) -> str:
        """The operator that made the tensor, if that is known."""
        row = self.row
        return row.port.op if row.port else row.op

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.row.actual
        return self.row.actual.shape

    def sides(self) -> tuple[Array, Array]:
        """All the actual values, and the reference's."""
        assert self.row.actual and self.row.reference
        return self.row.actual.read(), self.row.reference.read()


class Upstream(NamedTuple):
    """The nearest measured tensors that an operator's result depends on."""

    readings: tuple[Reading, ...]
    span: tuple[str, ...]  # the unmeasured operators in between


class Flow:
    def __init__(self, plan: Plan, outcomes: Sequence[Outcome], settings: Settings) -> None:
        self.plan, self.graph, self.outcomes = plan, plan.graph, outcomes
        self.tolerances, self.masks = settings.tolerances(), Masks(plan)
        self.rows = list(map(self._confirmed, plan.rows, outcomes))
        self.by_row: list[Reading | None] = [None] * len(self.rows)
        self.inputs: dict[str, dict[int, int]] = {}  # operator, slot -> row number
        self.witness: dict[Port, int] = {}  # the row that best shows each output
        self._stored_precisions: dict[str, str] = {}
        self._upstreams: dict[str, Upstream] = {}
        self._wide_gaps: dict[tuple[int | str, ...], Upstream] = {}  # by what was read from them
        self._first_readers: dict[str, Upstream] = {}  # of each undumped operator
        judged = RowJudge(plan, self.tolerances, CodeNoise(plan, settings), self.masks).judged
        for number, (row, outcome) in enumerate(zip(self.rows, outcomes, strict=True)):
            if row.actual is None:
                continue
            if outcome.stats and not row.skip:
                made = self.reading(row.port) if outcome.is_copy and row.port else None
                facts = judged(row, outcome.stats)
                if made and all(map(is_, made[2:], facts)):  # a true copy tells nothing new
                    self.by_row[number] = made
                else:
                    self.by_row[number] = make(Reading, (number, row, *facts))
            if row.direction == "input":
                self.inputs.setdefault(row.op, {})[row.slot] = number
            if row.port and not outcome.damage:
                known = self.witness.setdefault(row.port, number)
                if row.direction == "output" and (not row.skip or not self.by_row[known]):
                    self.witness[row.port] = number
        self.readings = {number: each for number, each in enumerate(self.by_row) if each}

    def _confirmed(self, row: Row, outcome: Outcome) -> Row:
        """The row, less what the tensor's bytes have disproved."""
        if row.actual is None:
            return row
        if outcome.damage:
            return row._replace(skip="damaged", reason=outcome.damage)
        if self.plan.edges_guessed and row.direction == "input" and not outcome.is_copy:
            if row.reference is None or row.paired_by_origin:
                reason = Message("finding.unknown_producer")
                return row._replace(port=None, skip="internal", reason=reason, reference=None)
            return row._replace(port=None)
        if not (outcome.stats or row.skip or has_values(row)):
            return row._replace(skip="unsupported", reason=Message("summaries.nothing_shared"))
        if outcome.stats and outcome.stats.is_void:
            return row._replace(skip="unsupported", reason=Message("judge.only_nan"))
        return row

    def computes(self, op: Op) -> bool:
        is_given = op.name in self.plan.constants or traits(op.type) & Trait.INPUT
        # A backward call that sent no gradient, or the likes of Send, which order the streams.
        is_unlinked = not (op.inputs or self.plan.edges_guessed)
        is_idle = not (op.outputs or op.name in self.ports) and (is_unlinked or place_of(op.name))
        return not (is_given or is_idle) and op.type != OUTPUT_TYPE

    def stored_precision(self, port: Port) -> str:
        """The coarsest of the types that one operator reads and writes, or was seen to use."""
        if port.op not in self._stored_precisions:
            self._stored_precisions[port.op] = self._stated_precision(self.graph.ops[port.op])
        view, stated = self.rows[self.witness[port]].actual, self._stored_precisions[port.op]
        return coarsest([stated, precision_of(view.tensor.dtype)]) if view else stated

    def _stated_precision(self, op: Op) -> str:
        numbers = (self.input_row(op, slot) for slot in self.input_slots(op))
        views = (self.rows[number].actual for number in numbers if number is not None)
        dtypes = [view.tensor.dtype for view in views if view]
        dtypes += [info.dtype for info in op.outputs if info.dtype]
        plan = self.plan
        unstated = "int8" if op.name in plan.quantised else plan.inferred.get(op.name, "exact")
        return coarsest([*map(precision_of, dtypes), unstated])

    def own_tolerance(self, port: Port) -> Tolerance:
        """The tolerance for the arithmetic inside one operator.

        Where a fusion or a gap can hide a narrow type, the coarsest upstream counts.
        Quantisation is never hidden, and loosens only the operators that it touches.
        """
        if finer := self.finer_tolerance(port):
            return finer
        row = self.rows[self.witness[port]]
        if row.precision in _NARROW_FLOATS:
            return self.tolerances[row.precision]
        upstream = "float16" if row.precision in ("int8", "float8") else row.precision
        return self.tolerances[coarsest([upstream, self.stored_precision(port)])]

    def finer_tolerance(self, port: Port) -> Tolerance | None:
        """That of an operator that plainly computes in a wider type than some before it did."""
        if not ((reading := self.reading(port)) and reading.is_float):
            return None
        view, upstream, op = reading.row.actual, reading.row.precision, self.graph.ops[port.op]
        assert view
        if upstream in (view.tensor.dtype.name, TF32) or upstream == self.stored_precision(port):
            return None
        is_many = len(set(op.original_names)) > 1 or op.is_multiop or place_of(op.name)
        is_unseen = self.upstream(op).span or self.has_unknown_inputs(op) or not op.inputs
        if is_many or is_unseen or reading.stats.summarised:
            return None
        if view.tensor.dtype is FLOAT32 and fits(view, reading.stats, FLOAT16):
            return None  # it was widened only to be saved
        return self.tolerances[self.stored_precision(port)]

    @cached_property
    def widest_tolerance(self) -> Tolerance:
        """The tolerance of the coarsest float type that the run uses anywhere."""
        used = {row.precision for row in self.rows} - {"int8", "float8"}
        return self.tolerances[coarsest(used)]

    @cached_property
    def input_allowance(self) -> Levels:
        """The error that a model input may have: its rounding to any float type of the run."""
        return own_allowance(2 * self.widest_tolerance.step)  # each of the two sides may be rounded

    @cached_property
    def position(self) -> dict[str, int]:
        return {op.name: place for place, op in enumerate(self.graph.order)}

    @cached_property
    def ports(self) -> Mapping[str, Sequence[Port]]:
        """Each operator's outputs that some dump shows."""
        found: dict[str, list[Port]] = {}
        for port in self.witness:
            found.setdefault(port.op, []).append(port)
        return found

    def reading(self, port: Port) -> Reading | None:
        number = self.witness.get(port)
        return None if number is None else self.by_row[number]

    def port_for(self, number: int) -> Port:
        """A name by which a row can be probed. A reader's copy of a tensor gets one of its own."""
        row = self.rows[number]
        if row.port and self.witness.get(row.port) == number:
            return row.port
        port = Port(row.op, -1 - row.slot)
        self.witness[port] = number
        return port

    def input_row(self, op: Op, slot: int) -> int | None:
        """The row of the operator's own copy of an input or, failing that, of its producer's."""
        number = self.inputs.get(op.name, {}).get(slot)
        if number is None and slot < len(op.inputs):
            return self.witness.get(op.inputs[slot])
        return number

    def input_slots(self, op: Op) -> range:
        dumped = self.inputs.get(op.name)
        return range(len(op.inputs) if dumped is None else max(len(op.inputs), max(dumped) + 1))

    def upstream(self, op: Op) -> Upstream:
        if op.name in self._upstreams:
            return self._upstreams[op.name]
        sources = self._sources(op)
        if len(sources) <= WIDE and str not in map(type, sources):  # as nearly always
            return make(Upstream, (tuple(map(self.by_row.__getitem__, sources)), ()))  # type: ignore[arg-type]
        found = self._upstreams[op.name] = self._wide_gaps.get(sources) or self._walked_back(op)
        if len(found.readings) > WIDE and len(found.span) <= _SHARED_SPAN:
            self._wide_gaps[sources] = found
        for name in found.span:
            self._first_readers.setdefault(name, found)
        return found

    def _sources(self, op: Op) -> tuple[int | str, ...]:
        """The rows of its measured inputs, and the names of the operators that made the others."""
        found: dict[int | str, None] = {}
        for slot in self.input_slots(op):
            number = self.input_row(op, slot)
            if number is not None and self.by_row[number]:
                found[number] = None
            elif slot < len(op.inputs) and not self._is_disproved(number):
                name = op.inputs[slot].op
                if name in self.graph.ops and name not in self.plan.constants:
                    found[name] = None
        return tuple(found)

    def _walked_back(self, op: Op) -> Upstream:
        """Walk back through a gap. In a long one, an earlier reader's answer is used again."""
        readings: dict[int, Reading] = {}
        pending, seen, shared = [op], {op.name}, 0
        for member in pending:
            for source in self._sources(member):
                if isinstance(source, int):
                    readings[source] = self.readings[source]
                    continue
                if source in seen:
                    continue
                seen.add(source)
                earlier = self._first_readers.get(source)
                shared += earlier is not None
                if earlier and shared > _SHARED_SPAN:
                    worst = heapq.nlargest(_SHARED_SPAN, earlier.readings, key=lambda x: x.levels)
                    readings |= {each.number: each for each in worst}
                else:
                    pending.append(self.graph.ops[source])
        span = sorted((x.name for x in pending[1:]), key=self.position.__getitem__)
        return Upstream(tuple(readings.values()), tuple(span))

    def _is_disproved(self, number: int | None) -> bool:
        return number is not None and self.rows[number].port is None

    def has_unknown_inputs(self, op: Op) -> bool:
        """Whether its inputs are not all known. With no graph, any earlier result may be one."""
        if not self.plan.edges_guessed or traits(op.type) & Trait.INPUT:
            return False
        numbers = self.inputs.get(op.name, {}).values()
        return not numbers or not all(number in self.readings for number in numbers)

    def descendants(self, names: Iterable[str]) -> set[str]:
        """These operators, and all that their results can reach."""
        pending, reached = list(names), set()
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                pending += self.followers(name)
        return reached

    def is_measured(self, name: str) -> bool:
        return name in self.ports and all(map(self.reading, self.ports[name]))

    def diverging_ops(self) -> list[str]:
        return [x.op for x in self.readings.values() if x.divergence and x.op in self.graph.ops]

    def unseen(self, reference: Run) -> list[str]:
        """Operators that the reference has, and from which no compared tensor follows."""
        missing = [
            op
            for op in self.graph.order
            if op.name not in self.ports and self.computes(op)
            if any(map(reference.find, (op.name, *op.original_names)))
        ]
        if missing and not self.plan.edges_guessed:
            seen = self.ancestors(port.op for port in self.witness if self.reading(port))
            missing = [op for op in missing if op.name not in seen]
        return [op.name for op in missing]

    def followers(self, name: str) -> list[str]:
        """The operators that read its result. With no graph, that is whatever runs next."""
        if not self.plan.edges_guessed:
            return self.graph.consumers[name]
        after = self.position[name] + 1
        return [op.name for op in self.graph.order[after : after + 1]]

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """These operators and all that they depend on. With no graph, all that ran earlier."""
        if not self.plan.edges_guessed:
            return self.graph.ancestors(names)
        last = max(map(self.position.__getitem__, names), default=-1)
        return {op.name for op in self.graph.order[: last + 1]}

    @cached_property
    def last_readings(self) -> list[Reading]:
        """The model's outputs, and wherever else the dump ends."""
        if any(place_of(port.op) for port in self.plan.outputs):  # a recording lists its results
            return step_results([*filter(None, map(self.reading, self.plan.outputs))], self.graph)
        constants, shown = self.plan.constants, self.witness.items()
        measured = [p for p, number in shown if self.by_row[number] and p.op not in constants]
        ops = [self.graph.ops[port.op] for port in measured]
        if self.plan.edges_guessed:
            last = max(ops, key=lambda op: self.position[op.name], default=None)
            ends = [port for port in measured if last and port.op == last.name]
            # In a bare folder, any tensor may be a result.
            bare = (port for port, op in zip(measured, ops, strict=True) if not op.type)
            ends += [x for x in bare if (reading := self.reading(x)) and reading.divergence]
        else:
            distinct = {op.name: op for op in ops}.values()
            feeding = self.ancestors(name for op in distinct for name, _ in op.inputs)
            ends = [port for port in measured if port.op not in feeding]
        return list(filter(None, map(self.reading, dict.fromkeys((*self.plan.outputs, *ends)))))
