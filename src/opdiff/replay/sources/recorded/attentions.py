"""Which attention, if any, computed a tensor of the reference. Its values decide among guesses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from opdiff.core import thresholds
from opdiff.core.calls import BETWEEN_CALLS
from opdiff.core.graph import Op, Port
from opdiff.core.layouts import Shape
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats import calls
from opdiff.pairing.ports.mosaics import Patch
from opdiff.pairing.ports.streams import rows_of
from opdiff.replay.protocol import Declined
from opdiff.replay.runners.pytorch.attention import Attention, Operand, Rotation, fits_as_mask
from opdiff.replay.runners.pytorch.formulas import Key, Reader, distance
from opdiff.replay.sources.recorded.choosing import Chooser

# Where a recording does not state a setting, these are tried.
_HEAD_SIZES = (64, 128, 32, 16, 8, 80, 96, 256)
_BASES = (1e4, 1e5, 5e5, 1e6)
_SCALES = ("scaling", "scale")  # the names under which one may be stated
_ROWS, _COLUMNS = 16, 16  # of the result, on which a guess is tried

_Source = tuple[list[Key], Tensor]  # one place of a module: its calls, and the last one's tensor


class Attentions:
    def __init__(self, reference: Run) -> None:
        assert reference.graph
        self._run, self._ops = reference, reference.graph.ops
        self._found: dict[Port, Attention | None] = {}
        self._chooser = Chooser()

    def behind(self, patch: Patch) -> Attention | None:
        """The attention of whose result this is a part."""
        if (port := patch.port) not in self._found and port.op in self._ops:
            self._found[port] = self._searched(self._ops[port.op], patch)
        return self._found.get(port)

    def _searched(self, op: Op, patch: Patch) -> Attention | None:
        """This only chooses. A replay counts once it gives the reference's result, in floors."""
        if not (guesses := list(self._guesses(op, patch))):
            return None
        rows, columns = patch.rows[-_ROWS:], patch.columns[-_COLUMNS:]
        expected, read = rows_of(patch.source, patch.width, rows)[:, columns], Reader.of(self._run)
        limit = thresholds.OWN_ROUNDINGS * max(patch.source.dtype.roundoff, thresholds.FLOAT32_STEP)

        def misfit(guess: Attention) -> float:
            with suppress(Declined):
                return distance(guess.mixed(read, rows, columns), expected) / limit
            return math.inf

        family, one_rounding = calls.family_of(*patch.port), 1 / thresholds.OWN_ROUNDINGS
        return self._chooser.chosen(family, guesses, misfit, one_rounding)

    def _guesses(self, op: Op, patch: Patch) -> Iterator[Attention]:
        leading, width = _token_axes(patch), patch.width
        is_layer = any(port.op == f"{calls.module_of(op.name)}.weight" for port in op.inputs)
        if is_layer or not (leading and calls.is_forward(op.name)):
            return
        batch, home, sources = (1, *leading)[-2], self._home(op), self._sources(op)
        # A mask that was computed from another shows only where the module is given it.
        given = (*self._sources(home), *sources)
        masks = [keys[-1] for keys, x in given if _may_be_mask(x, batch, leading[-1])]
        floats = [x for x in sources if x[1].dtype.kind == "float" and x[0][-1] not in masks]
        tables = next((x for x in itertools.pairwise(floats) if _are_tables(*x, width)), ())
        others = [x for x in floats if x not in tables]
        # A module that holds the projections reads its own input too.
        projections = [x for x in others if self._parent(x[0][-1].op) == op.name] or others
        if any(x.shape[: len(leading) - 1] != leading[:-1] for _, x in projections):
            return
        stated = {name: x for name, x in home.attrs.items() if type(x) in (int, float) and x > 0}
        sizes = [math.ceil(stated["head_dim"])] if "head_dim" in stated else _HEAD_SIZES
        for q, k, v, size in _operands(projections, leading, width, sizes):
            for scale, rotation, mask, is_causal in itertools.product(
                dict.fromkeys([*(stated[x] for x in _SCALES if x in stated), size**-0.5]),
                _rotations(tables, size),
                dict.fromkeys([*masks, None]),
                (True, False),
            ):
                yield Attention(q, k, v, batch, size, scale, rotation, mask, is_causal)

    def _sources(self, op: Op) -> list[_Source]:
        """Through a cache, it reads earlier calls too."""
        found: dict[object, dict[Key, Tensor]] = {}
        for key in (Key(*port) for port in op.inputs if calls.is_forward(port.op)):
            if (tensor := key.tensor(self._run)) and tensor.size:
                family = calls.module_of(key.op), calls.family_of(key.op, key.slot)
                found.setdefault(family, {})[key] = tensor
        ordered = [(sorted(x, key=lambda key: calls.number_of(key.op)), x) for x in found.values()]
        return [(keys, tensors[keys[-1]]) for keys, tensors in ordered]

    def _home(self, op: Op) -> Op:
        """The call whose code it is."""
        is_between = op.type == BETWEEN_CALLS
        return self._ops.get(self._parent(op.name) or "", op) if is_between else op

    def _parent(self, name: str) -> str | None:
        record = self._run.find(name)
        return record.parent if record else None


def _token_axes(patch: Patch) -> Shape:
    """The batch, if there is one, and the sequence. Empty if it holds no rows of floats."""
    shape = patch.source.shape if patch.source.dtype.kind == "float" else ()
    cuts = (n for n in (2, 1) if shape[n:] and math.prod(shape[n:]) == patch.width)
    return shape[: next(cuts, 0)]


def _may_be_mask(x: Tensor, batch: int, length: int) -> bool:
    return fits_as_mask(x.shape, batch, length) and (x.dtype.kind != "float" or len(x.shape) == 4)


def _are_tables(cos: _Source, sin: _Source, width: int) -> bool:
    is_one_call = cos[0][-1].op == sin[0][-1].op and cos[1].shape == sin[1].shape
    return is_one_call and len(cos[1].shape) in (2, 3) and cos[1].shape[-1] < width


def _operands(
    projections: Sequence[_Source], leading: Shape, width: int, sizes: Sequence[int]
) -> Iterator[tuple[Operand, Operand, Operand, int]]:
    """Three projections in any order, or one that holds them in blocks or head by head."""
    counts = [math.prod(x.shape[len(leading) :]) for _, x in projections]
    wholes = [Operand(x[0], n, np.arange(n)) for x, n in zip(projections, counts, strict=True)]
    sizes, tried = [x for x in sizes if not width % x], list[tuple[Sequence[Operand], int]]()
    if len(wholes) == 3:
        tried += itertools.product(itertools.permutations(wholes), sizes)
    for fused, size in itertools.product(wholes if len(wholes) == 1 else (), sizes):
        cuts = [np.split(fused.columns, [width, (width + fused.width) // 2])]
        if fused.width == 3 * width:
            cuts.append([x.ravel() for x in fused.columns.reshape(-1, 3, size).swapaxes(0, 1)])
        tried += [([fused._replace(columns=x) for x in cut], size) for cut in cuts]
    for (q, k, v), size in tried:
        count = len(k.columns)
        fits = count and not (width % count or count % size) and count == len(v.columns)
        if fits and len(q.columns) == width:
            yield q._replace(calls=q.calls[-1:]), k, v, size


def _rotations(tables: Sequence[_Source], size: int) -> Iterator[Rotation | None]:
    yield None
    for is_interleaved in (False, True):
        if tables:
            half, keys = tables[0][1].shape[-1] // 2, [keys for keys, _ in tables]
            for columns in (slice(half), slice(0, None, 2), slice(None)):
                yield Rotation(is_interleaved, 0.0, keys, columns)
        elif not size % 2:
            yield from (Rotation(is_interleaved, base) for base in _BASES)
