"""Aligned calls to operators and rows. A dump has no edges: equal summaries suggest them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress

from opdiff.core import limits
from opdiff.core.calls import BETWEEN_CALLS, SCREENED, mirrored
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Op, Port
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.core.precision import PRECISIONS
from opdiff.core.result import Direction, Skip
from opdiff.core.run import OpRecord, Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.metrics.copies import same_bytes
from opdiff.pairing.calls.alignment import Alignment
from opdiff.pairing.calls.records import call_of, sizes, split_inputs
from opdiff.pairing.calls.tensors import is_ambiguous, matched, view_of, views
from opdiff.pairing.operators import UNKNOWN
from opdiff.pairing.plan import Row
from opdiff.pairing.upstream import coarseness

Stored = Tensor | Unreadable
Links = dict[int, tuple[Port, Stored, Stored]]  # by input slot: its producer, and both sides


class Dataflow:
    def __init__(self, alignment: Alignment, zero_sums: Collection[Port]) -> None:
        self.ops: dict[str, Op] = {}
        self.rows: list[Row] = []
        self.first_rows: dict[str, int] = {}
        self.records: dict[str, OpRecord] = {x.name: x for x in alignment.ours}
        self.weights: set[str] = set()
        self.guesses: dict[str, None] = {}
        self._twins, self._zero_sums = alignment.twins, zero_sums
        self._is_by_values = alignment.doubts is not None  # so modules' slots answer each other
        self._made: dict[object, tuple[Port, Tensor, Tensor]] = {}
        self._links: dict[str, Links] = {}  # of the calls that have begun
        self._within: dict[str | None, list[Port]] = {}  # what each open call's children gave
        self._unpaired: list[Port] = []  # since the last result that was compared
        self._uninitialised: set[object] = set()
        self._screened: set[object] = set()  # the results of calls that were left out
        self._level = 0

    def add(self, record: OpRecord) -> None:
        """Call this in the order in which the calls ended."""
        self._begin(record, 0)
        name, call, twin = record.name, call_of(record), self._twins.get(record.name)
        links, within = self._links[name], self._within.pop(name, [])
        inputs = [links[k][0] if k in links else UNKNOWN for k in range(max(links, default=-1) + 1)]
        forward = call.phase == "backward" and mirrored(name, "backward", "forward")
        if forward and forward in self.records and forward in self.ops:
            inputs += [Port(forward, slot) for slot in self.records[forward].outputs]
            inputs += self.ops[forward].inputs
        elif call.phase == "parameters_grad":
            inputs += [port for port, _, _ in self._links.get(record.parent or "", {}).values()]
        self._add_op(name, record.type, (*inputs, *within), twin and twin.name)
        if twin and any(isinstance(x, Tensor) and x.has_values for x in record.outputs.values()):
            for slot, (port, ours, theirs) in links.items():
                self._add_row(name, "input", slot, port, ours, theirs, twin.name)
        self._add_outputs(record, twin, bool(within))
        if record.parent:
            self._within.setdefault(record.parent, []).extend(Port(name, k) for k in record.outputs)
        if len(self.rows) == self.first_rows[name]:
            self.rows.append(Row(name, None, 0, skip="internal", reason=Message("calls.no_result")))

    def leave_out(self, record: OpRecord) -> None:
        """In place of `add`, for a call that was found sound. Its twin has as many results."""
        theirs = self._twins[record.name].outputs.values()
        self._screened.update(map(_identity, record.outputs.values(), theirs))

    def add_absent(self, record: OpRecord) -> str:
        """A call that only the reference made. Returns its name here."""
        name = record.name
        while name in self.records or name in self.ops:
            name += "'"
        self._add_op(name, record.type, (), record.name)
        reason = Message("pairing.only_in_reference")
        self.rows.append(Row(name, None, 0, skip="not_dumped", reason=reason))
        return name

    def _begin(self, record: OpRecord, depth: int) -> None:
        """An input that no call gave gets an operator, for the code that computed it."""
        if record.name in self._links:
            return
        links = self._links[record.name] = {}
        if (parent := self.records.get(record.parent or "")) and depth < limits.NESTING:
            self._begin(parent, depth + 1)
        if not (twin := self._twins.get(record.name)):
            return
        (given, weights), (expected, expected_weights) = split_inputs(record), split_inputs(twin)
        if not self._is_ported(record) and is_ambiguous(given, expected):
            given = {}
        elif traits(record.type) & Trait.FILLS and call_of(record).phase == "forward":
            given = dict(list(given.items())[1:])
            expected = dict(list(expected.items())[1:])
        if new := self._link(given, expected, links):
            kind = BETWEEN_CALLS if self.ops else "Data"
            self._add_source(self._code_before(record), kind, record, twin, new, links)
        if weights and (new := self._link(weights, expected_weights, links)):
            name = self._free(f"{record.name.rpartition('.forward')[0]}.parameters")
            self.weights.add(name)
            self._add_source(name, "Variable", record, twin, new, links)

    def _link(self, ours: Slots, theirs: Slots, links: Links) -> dict[int, tuple[Stored, Stored]]:
        """Adds the inputs that were seen before to `links`, and returns the others."""
        new = {}
        for slot, other in matched(ours, theirs).items():
            tensor = ours[slot]
            made = self._made.get(identity := _identity(tensor, other))
            if made and _is_copy(tensor, made[1]) and _is_copy(other, made[2]):
                links[slot] = made[0], tensor, other
            elif identity not in self._uninitialised:
                new[slot] = tensor, other
        return new

    def _add_source(
        self,
        name: str,
        kind: str,
        reader: OpRecord,
        twin: OpRecord,
        tensors: dict[int, tuple[Stored, Stored]],
        links: Links,
    ) -> None:
        is_code = kind == BETWEEN_CALLS
        self._add_op(name, kind, self._unpaired if is_code else (), None)
        screened = [slot for slot, pair in tensors.items() if _identity(*pair) in self._screened]
        attrs = {"reader": reader.name, SCREENED: screened}
        self.ops[name] = self.ops[name]._replace(attrs=attrs)
        parent = reader.parent if is_code else reader.name
        self.records[name] = reader._replace(name=name, type=kind, parent=parent)
        for slot, (ours, theirs) in tensors.items():
            links[slot] = (port := Port(name, slot)), ours, theirs
            self._add_row(name, "output", slot, port, ours, theirs, twin.name)
            if parent and is_code:
                self._within.setdefault(parent, []).append(port)

    def _add_outputs(self, record: OpRecord, twin: OpRecord | None, has_children: bool) -> None:
        name, expected = record.name, twin.outputs if twin else {}
        answers = matched(record.outputs, expected) or expected  # if only of other sizes
        is_ported = self._is_ported(record)
        are_unlike = twin and not is_ported and _why_unlike(record, twin, has_children)
        for slot, tensor in record.outputs.items():
            port, other = Port(name, slot), answers.get(slot)
            unlike = Message("excuse.zero_sum") if port in self._zero_sums else are_unlike or None
            if is_ported and not other and isinstance(tensor, Tensor):
                unlike = Message("ports.no_counterpart")
            if twin and other and not unlike:
                self._add_row(name, "output", slot, port, tensor, other, twin.name)
                continue
            view = view_of(tensor) if isinstance(tensor, Tensor) else None
            skip: Skip = "internal" if unlike else "no_reference"
            reason = Message("calls.no_such_result") if twin else Message("calls.no_twin")
            self.rows.append(
                Row(name, "output", slot, port, view, None, None, skip, unlike or reason)
            )
            if not twin or is_ported:
                self._unpaired.append(port)
            elif traits(record.type) & Trait.EMPTY and other:
                self._uninitialised.add(_identity(tensor, other))

    def _add_row(
        self,
        name: str,
        direction: Direction,
        slot: int,
        port: Port,
        ours: Stored,
        theirs: Stored,
        twin: str,
    ) -> None:
        if isinstance(ours, Unreadable) or isinstance(theirs, Unreadable):
            reason, damaged = next(x for x in (ours, theirs) if isinstance(x, Unreadable))
            skip: Skip = "damaged" if damaged else "unsupported"
            self.rows.append(Row(name, direction, slot, port, skip=skip, reason=reason))
            return
        origin = Port(twin, slot)
        if ours.shape != theirs.shape and ours.size != theirs.size:
            shapes = show(ours.shape), show(theirs.shape)
            reason = Message("pairing.shapes_differ", shape=shapes[0], reference=shapes[1])
            sides = view_of(ours), view_of(theirs)
            self.rows.append(
                Row(name, direction, slot, port, *sides, origin, "shape_mismatch", reason)
            )
            return
        view, other, guess = views(ours, theirs)
        if guess:
            self.guesses[guess] = None
        self._level = max(self._level, coarseness(ours.dtype), coarseness(theirs.dtype))
        precision = PRECISIONS[self._level]
        self.rows.append(Row(name, direction, slot, port, view, other, origin, None, "", precision))
        if direction == "output":
            self._made[_identity(ours, theirs)] = port, ours, theirs
            self._unpaired = []

    def _add_op(self, name: str, kind: str, inputs: Iterable[Port], twin: str | None) -> None:
        originals = (twin,) if twin else None
        self.ops[name] = Op(name, kind, len(self.ops), tuple(inputs), originals=originals)
        self.first_rows[name] = len(self.rows)

    def _is_ported(self, record: OpRecord) -> bool:
        return self._is_by_values and call_of(record).module is not None

    def _code_before(self, record: OpRecord) -> str:
        if not record.parent:
            return self._free(f"before.{record.name}")
        module = call_of(record).module
        own = module.rpartition(".")[2] if module else record.name.rpartition(".")[0]
        return self._free(f"{record.parent}.before.{own}")

    def _free(self, name: str) -> str:
        return f"{name}.{len(self.ops)}" if name in self.records or name in self.ops else name


def _why_unlike(record: OpRecord, twin: OpRecord, has_children: bool) -> str | None:
    """Why the results of two calls that are paired still need not be the same."""
    if traits(record.type) & Trait.EMPTY:
        return Message("calls.uninitialised")
    module, phase = call_of(record)[:2]
    if phase == "forward":  # such as a layer that leaves its last addition to the next
        is_unlike = has_children and is_ambiguous(record.outputs, twin.outputs)
    else:  # a function's are those of its last autograd node, whichever that is
        is_inner = phase == "backward" and (module is None or not twin.outputs)
        is_unlike = is_inner and sizes(record.outputs) != sizes(twin.outputs)
    return Message("calls.other_results") if is_unlike else None


def _identity(ours: Stored, theirs: Stored) -> object:
    """A recording has no summaries, but there equal tensors share a file."""
    if isinstance(ours, Unreadable) or isinstance(theirs, Unreadable):
        return None
    return ours.summary or ours.path, theirs.summary or theirs.path


def _is_copy(tensor: Stored, made: Tensor) -> bool:
    """Values in another order have the same summary."""
    if not (isinstance(tensor, Tensor) and tensor.has_values and made.has_values):
        return True
    with suppress(OpdiffError):
        if (tensor.shape, tensor.dtype) == (made.shape, made.dtype):
            return tensor is made or same_bytes(made, [tensor])[0]
    return False
