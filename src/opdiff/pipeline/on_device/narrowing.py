"""Finding a fault that hides when every tensor is watched, in few builds.

A run with a few tensors exposed says between which of them it lies. Then many cuts of that stretch
are tried in one model, side by side, each fed with the reference's values.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise, takewhile
from typing import NamedTuple, TypeVar

from onnx import GraphProto, ModelProto

from opdiff.core.device_run import Attempt, Purpose
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.frameworks.onnx_cuts import Cut, Cutter, save_model
from opdiff.frameworks.onnx_nodes import reads
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.judging import Standard
from opdiff.pipeline.on_device.subject import CapturedValues
from opdiff.pipeline.on_device.watching import exposed_run

T = TypeVar("T")
# These bound the cost of the search. None decides a verdict.
_MOST_CUTS = 24  # from each end of a stretch, in one model
_MOST_BYTES = 1 << 28  # of their weights and inputs
_LEAST_STRIDE = 12  # nodes between two exposed tensors
_TRIES = 2  # of other tensors to expose, and of cuts to confirm alone
_MOST_REFUSALS = 6  # of several cuts, that are answered by trying fewer at once


class FailingPiece(NamedTuple):
    cut: Cut
    proto: ModelProto
    inputs: Arrays
    outputs: Arrays  # the device's


class Narrowed(NamedTuple):
    probed: Arrays | None  # a few inner tensors, of a run that was still wrong
    smallest: FailingPiece | None


class Narrower:
    def __init__(
        self,
        bench: Bench,
        options: BuildOptions,
        reference: CapturedValues,
        standard: Standard,
        unreliable: Collection[str] = (),
    ) -> None:
        """The results of `unreliable` nodes differ even when the outputs are right."""
        self._bench, self._options, self._reference = bench, options, reference
        self._standard, self._unreliable = standard, unreliable
        self._model = reference.model
        self._cutter = Cutter(self._model, reference.value)
        self._fails: dict[Cut, bool] = {}
        self._refusals = 0

    def narrowed(self, output: str) -> Narrowed:
        """Search behind one wrong output of the model."""
        whole = self._cutter.cone(output)
        probed, stretch = self._probed(whole)
        # Where a small error grew, the stretch is right when it is fed exact values.
        for cut in dict.fromkeys((stretch, self._cutter.cone(stretch.target), whole)):
            if cut.nodes and (suspects := self._shrunk(cut)):
                return Narrowed(probed, next(filter(None, map(self._alone, suspects)), None))
        return Narrowed(probed, None)

    def _probed(self, whole: Cut) -> tuple[Arrays | None, Cut]:
        """A run with a few tensors exposed, and the stretch before the first wrong one."""
        untried = self._results(whole.nodes[:-1])
        stride = max(_LEAST_STRIDE, math.isqrt(len(untried)))
        for _ in range(_TRIES if len(whole.nodes) > _MOST_CUTS else 0):
            windows = (untried[x : x + stride] for x in range(0, len(untried), stride))
            probes = [max(reversed(each), key=self._is_between_kernels) for each in windows]
            untried = [name for name in untried if name not in probes]
            self._bench.announce(Message("run.probing", count=len(probes)))
            attempt = Attempt("probed", len(self._model.nodes), len(probes))
            values = exposed_run(self._bench, self._options, self._reference, probes, attempt)
            if values is None:
                break
            self._bench.note(attempt, is_wrong := self._is_wrong(whole.target, values))
            if is_wrong:
                first = next(x for x in (*probes, whole.target) if self._is_wrong(x, values))
                before = takewhile(first.__ne__, probes)
                cleared = {node for name in before for node in self._cutter.cone(name).nodes}
                return values, self._cutter.cone(first, set(whole.nodes) - cleared)
        return None, whole

    def _is_between_kernels(self, value: str) -> tuple[bool, bool]:
        """Compilers seldom fuse across a tensor that has several readers, or into a product."""
        readers = self._model.consumers[value]
        return len(readers) > 1, any(traits(each.op_type) & Trait.MATRIX for each in readers)

    def _shrunk(self, cut: Cut) -> list[Cut]:
        """The smallest parts of `cut` that should fail alone, the best first."""
        found: list[Cut] = []
        while True:
            heads, tails, is_every_one = self._parts(cut)
            self._try_together([x for x in (*heads, *tails) if x not in self._fails])
            heads, tails = ([x for x in side if self._fails[x]] for side in (heads, tails))
            failing = [min(side, key=_size) for side in (heads, tails) if side]
            if heads and tails:  # one fault lies in all of them
                shared = set(cut.nodes).intersection(*(each.nodes for each in tails))
                both = self._cutter.cone(failing[0].target, shared)
                failing += [both] if both.nodes and self._fails.get(both, True) else []
            failing.sort(key=_size)
            found[:0] = failing
            if not failing or failing[0] == cut or (is_every_one and self._is_chain(failing[0])):
                return list(dict.fromkeys(found))[:_TRIES]
            cut = failing[0]

    def _parts(self, cut: Cut) -> tuple[list[Cut], list[Cut], bool]:
        """Cuts that end sooner; those that start later or lack a branch; whether that is all."""
        cone, nodes, piece = self._cutter.cone, cut.nodes, self._cutter.piece(cut)
        size = piece[0].ByteSize() + sum(x.nbytes for x in piece[1].values()) if piece else 1
        most = max(2, min(_MOST_CUTS, _MOST_BYTES // size))
        inside, places = set(nodes), range(len(nodes))
        heads = [cone(name, inside) for name in _spread(self._results(nodes[:-1]), most)]
        tails = [cone(cut.target, set(nodes[start:])) for start in _spread(places, most)]
        if len(nodes) <= most // 2:
            tails += [cone(cut.target, inside - {name}) for name in nodes[:-1]]
        return heads, list(dict.fromkeys([cut, *tails])), len(nodes) <= most

    def _is_chain(self, cut: Cut) -> bool:
        """Then every smaller cut is part of a head or a tail that was right."""
        nodes = [self._model.by_name[name] for name in cut.nodes]
        return all(not set(a.output).isdisjoint(reads(b)) for a, b in pairwise(nodes))

    def _results(self, nodes: Iterable[str]) -> list[str]:
        """The tensors that these nodes make, and that can tell whether a fault has happened."""
        reliable = (self._model.by_name[name] for name in nodes if name not in self._unreliable)
        values = (x for node in reliable for x in node.output if x in self._model.consumers)
        return list(filter(self._reference.tensor, values))

    def _alone(self, cut: Cut) -> FailingPiece | None:
        ran = self._run({"": cut}, "smallest")
        return FailingPiece(cut, *ran) if ran and self._fails[cut] else None

    def _try_together(self, cuts: Sequence[Cut]) -> None:
        """One cut that the device refuses takes the others with it. Then they go in halves."""
        ran = self._run({f"cut{number}_": cut for number, cut in enumerate(cuts)}, "cuts")
        if not ran and cuts[1:] and self._refusals < _MOST_REFUSALS:
            self._refusals += 1
            self._try_together(cuts[: len(cuts) // 2])
            self._try_together(cuts[len(cuts) // 2 :])

    def _run(
        self, cuts: Mapping[str, Cut], purpose: Purpose
    ) -> tuple[ModelProto, Arrays, Arrays] | None:
        """Run the cuts in one model, each under its prefix, and note which fail."""
        self._fails |= dict.fromkeys(cuts.values(), False)
        pieces = {key: piece for key, cut in cuts.items() if (piece := self._cutter.piece(cut))}
        if not pieces:
            return None
        graphs: dict[str, GraphProto] = {key: graph for key, (graph, _) in pieces.items()}
        inputs = {key + x: y for key, (_, feeds) in pieces.items() for x, y in feeds.items()}
        proto = self._cutter.side_by_side(graphs)
        self._bench.announce(Message("run.cutting", count=len(pieces)))
        attempt = Attempt(purpose, len(proto.graph.node))
        # Saving may take the weights out of a proto, and the smallest is saved again.
        save, names = partial(save_model, deepcopy(proto)), [x + cuts[x].target for x in pieces]
        outputs = self._bench.try_copy(save, names, self._options_for(cuts), inputs, attempt)
        if not outputs:
            return None
        for key in pieces:
            target = cuts[key].target
            self._fails[cuts[key]] = self._is_wrong(target, {target: outputs[key + target]})
        self._bench.note(attempt, any(map(self._fails.get, cuts.values())))
        return proto, inputs, outputs

    def _options_for(self, cuts: Mapping[str, Cut]) -> BuildOptions:
        def renamed(names: Collection[str]) -> tuple[str, ...]:
            return tuple(key + x for key, cut in cuts.items() for x in cut.nodes if x in names)

        return self._options._replace(
            keep_float32=renamed(self._options.keep_float32),
            keep_unquantised=renamed(self._options.keep_unquantised),
        )

    def _is_wrong(self, name: str, values: Arrays) -> bool:
        expected = self._reference.value(name)
        return expected is not None and bool(self._standard.spoiled(name, values[name], expected))


def _size(cut: Cut) -> int:
    return len(cut.nodes)


def _spread(items: Sequence[T], most: int) -> Sequence[T]:
    """At most that many, at even distances from each other and from both ends."""
    if len(items) <= most:
        return items
    return [items[len(items) * number // (most + 1)] for number in range(1, most + 1)]
