"""A port's attention, replayed as the reference computes it, from the port's own projections.

The reference's tensors give the form: the sequences, their mask and their positions. The port's
values are laid over them, so the error that it gathered before counts for nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.calls import rank_of
from opdiff.core.dtypes import FLOAT32, Array
from opdiff.core.graph import Graph
from opdiff.core.optypes import Trait
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.pairing.ports.mosaics import Mosaic, Overlay, Patch, computed
from opdiff.pairing.ports.recast import Recast
from opdiff.pairing.ports.streams import Spot
from opdiff.replay.checks import require
from opdiff.replay.program import Program
from opdiff.replay.runners.pytorch.attention import Attention, Operand
from opdiff.replay.runners.pytorch.formulas import Formula, Key, Reader, by_rows, misfit_of
from opdiff.replay.sources.recorded.attentions import Attentions


class _AttendedParts(NamedTuple):
    """A tensor of ours, as parts of what the reference's attentions compute."""

    mosaic: Mosaic
    attentions: Sequence[Attention]  # one for each patch
    rotated: Sequence[Operand] = ()  # the same, if it is their queries or keys and not their result

    def block(self, read: Reader, rows: Array, columns: Array) -> Array:
        found = np.empty((len(rows), len(columns)), np.float32)
        for n, (patch, each) in enumerate(zip(self.mosaic.patches, self.attentions, strict=True)):
            held = patch.at_column + np.arange(len(patch.columns))
            _, at_rows, own_rows = np.intersect1d(rows, patch.at_rows, True, True)
            _, at_columns, own_columns = np.intersect1d(columns, held, True, True)
            if len(at_rows) and len(at_columns):
                compute = partial(each.rotated, self.rotated[n]) if self.rotated else each.mixed
                part = compute(read, patch.rows[own_rows], patch.columns[own_columns])
                found[np.ix_(at_rows, at_columns)] = part
        require(not np.isnan(found).any())  # it needs values that the port never showed
        return found


class PortAttention:
    def __init__(self, ported: Recast, graph: Graph) -> None:
        self._ported, self._graph, self._answers = ported, graph, ported.answers(graph)
        # The last copy before the attention prevails, as that is the one which it read.
        self._laid = [(x.op, y.ours, y.mosaic) for x, y in reversed(self._answers.items())]
        self._overlay = Overlay(self._laid)
        self._parts: dict[Key, _AttendedParts] = {}
        self._readers: dict[Key, Key] = {}  # of rotated queries or keys: the attention's result
        self._families: dict[object, list[Key]] = {}  # of those
        attentions, seen = Attentions(ported.original), set[str]()
        for port, (ours, mosaic, *_) in self._answers.items():
            if calls.is_forward(port.op) and ours.path not in seen:
                seen.add(ours.path)
                found = list(filter(None, map(attentions.behind, mosaic.patches)))
                if len(found) == len(mosaic.patches):
                    self._parts[Key(*port)] = _AttendedParts(mosaic, found)
                    self._add_rotated(Key(*port))

    def programs(self, key: Key) -> Iterator[Program]:
        """For an attention's result, or for the rotated queries or keys before it."""
        if key in self._parts:
            yield (program := self._program(key, self._parts[key], self._overlay))
            if key in self._readers and (self._fits_elsewhere(key) or self._explains_result(key)):
                yield program._replace(is_guess=False)  # the reference has no tensor to confirm it

    def _fits_elsewhere(self, key: Key) -> bool:
        """Whether the same tensor is rotated as the reference rotates, in another layer."""
        peers = self._families[calls.family_of(key.op, key.slot), calls.number_of(key.op)]
        nearest = min(self._misfit(x, self._parts[x]) for x in (peers[0], peers[-1]))
        return thresholds.CLEARLY * nearest < self._misfit(key, self._parts[key])

    def _explains_result(self, key: Key) -> bool:
        """Whether the attention's result follows from it as it is, and not as it should be."""
        parts = self._parts[result := self._readers[key]]
        unturned = parts._replace(attentions=[x._replace(rotation=None) for x in parts.attentions])
        from_own = self._misfit(result, unturned, self._with_rotated)
        return from_own < thresholds.BETTER * self._misfit(result, parts)

    def _add_rotated(self, result: Key) -> None:
        """A tensor before it that has no counterpart may be its queries or its keys."""
        guesses, pending = list(_rotated(self._parts[result])), [result.op]
        for name in pending:
            for key in (Key(*port) for port in self._graph.ops[name].inputs):
                is_open = key not in self._readers and key[:2] not in self._answers
                is_near = calls.is_forward(key.op) and rank_of(key.op) == rank_of(name)
                tensor = key.tensor(self._ported.actual) if is_open and is_near else None
                if tensor and (fitting := [*filter(None, (_as(x, tensor) for x in guesses))]):
                    best = min(fitting, key=partial(self._misfit, key)) if fitting[1:] else None
                    self._parts[key], self._readers[key] = best or fitting[0], result
                    family = calls.family_of(key.op, key.slot), calls.number_of(key.op)
                    self._families.setdefault(family, []).append(key)
                    pending.append(key.op)

    @cached_property
    def _with_rotated(self) -> Overlay:
        """With our rotated tensors in the place of the reference's projections."""
        laid = []
        for key in self._readers:
            (mosaic, _, operands), patches = self._parts[key], []
            for patch, ((*_, last), width, columns) in zip(mosaic.patches, operands, strict=True):
                source = Spot(last.op, "outputs", last.slot), _tensor(last, self._ported.original)
                patches.append(
                    Patch(*source, width, patch.rows, columns[patch.columns], patch.at_rows, 0)
                )
            ours = _tensor(key, self._ported.actual)
            laid.append((key.op, ours, mosaic._replace(patches=tuple(patches))))
        return Overlay([*laid, *self._laid])

    def _misfit(self, key: Key, parts: _AttendedParts, overlay: Overlay | None = None) -> float:
        program, result = (
            self._program(key, parts, overlay or self._overlay),
            key.view(self._ported.actual),
        )
        assert result
        return misfit_of(program, result)

    def _program(self, key: Key, parts: _AttendedParts, overlay: Overlay) -> Program:
        original, (shape, width, _) = self._ported.original, parts.mosaic
        keys = list(dict.fromkeys(x for each in parts.attentions for x in each.inputs))
        projections = {x for each in parts.attentions for x in each.projections}
        held: dict[str, dict[int, Tensor]] = {}
        for each in keys:
            base = _tensor(each, original)
            base = _blank(base) if each in projections else base
            laid = overlay.over(each.op, base, rank_of(key.op))
            held.setdefault(each.op, {})[each.slot] = laid or base
        records = [OpRecord(op, "", "", 0, {}, outputs, True) for op, outputs in held.items()]
        attrs = {} if parts.rotated else {"scale": parts.attentions[0].scale}
        formula = Formula(
            by_rows(shape, width, parts.block), keys, Trait.MATRIX, "Attention", attrs
        )
        return formula.program(key, shape, replace(original, ops=records), original)


def _rotated(result: _AttendedParts) -> Iterator[_AttendedParts]:
    """The queries and the keys, which have the rows of the result and its heads."""
    (_, _, patches), attentions, _ = result
    if all(x.rotation for x in attentions) and not any(x.at_column for x in patches):
        for operands, columns in (
            ([x.queries for x in attentions], patches[0].columns),
            ([x.keys for x in attentions], attentions[0].key_columns(patches[0].columns)),
        ):
            shape = sum(len(x.rows) for x in patches), len(columns)
            cut = tuple(x._replace(columns=columns) for x in patches)
            yield _AttendedParts(Mosaic(shape, len(columns), cut), attentions, operands)


def _as(parts: _AttendedParts, tensor: Tensor) -> _AttendedParts | None:
    """In the shape of that tensor, if its last axes hold a row."""
    mosaic, shape = parts.mosaic, tensor.shape
    has_rows = mosaic.width in (math.prod(shape[n:]) for n in range(len(shape)))
    fits = has_rows and tensor.size == math.prod(mosaic.shape) and tensor.dtype.kind == "float"
    return parts._replace(mosaic=mosaic._replace(shape=shape)) if fits else None


def _blank(like: Tensor) -> Tensor:
    return computed(like._replace(dtype=FLOAT32), like.shape, partial(np.full, like.shape, np.nan))


def _tensor(key: Key, run: Run) -> Tensor:
    found = key.tensor(run)
    assert found
    return found
