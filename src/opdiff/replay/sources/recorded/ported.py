"""The back end for a port's recording and the reference's model.

The port's values are forced into the model wherever the two have a tensor in common. What the model
computes from them is then put into the port's form.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opdiff.core.dtypes import Array
from opdiff.core.graph import Graph, Op, Port
from opdiff.core.optypes import Trait
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor
from opdiff.pairing.calls.records import tensors
from opdiff.pairing.ports.mosaics import Overlay, Patch
from opdiff.pairing.ports.recast import Recast
from opdiff.replay.program import Program
from opdiff.replay.protocol import Site
from opdiff.replay.rounding import Rounding
from opdiff.replay.runners.pytorch.forced import Report, Step, run_forced
from opdiff.replay.sources.recorded.port_plain import PortPlain
from opdiff.replay.sources.recorded.with_model import WithModel


class PortWithModel(WithModel):
    def __init__(self, model: Any, step: Step, ported: Recast, graph: Graph, scratch: Path) -> None:
        super().__init__(model, step, ported.actual, graph, scratch)
        self._quantised, self._without_model = ported.quantised, PortPlain(ported, graph)
        answers, taken = ported.answers(graph), set[object]()
        self._mosaics = {port: answer.mosaic for port, answer in answers.items()}
        self._copies: set[Port] = set()  # whose counterpart an earlier tensor of ours already has
        for port, mosaic in self._mosaics.items():
            corners = {(x.spot, x.rows[0], x.columns[0]) for x in mosaic.patches}
            if corners <= taken:
                self._copies.add(port)
            taken |= corners
        self._overlay = Overlay((port.op, x.ours, x.mosaic) for port, x in answers.items())
        records = list(map(self._with_our_values, ported.original.ops))
        device = replace(ported.original, ops=records)
        self._run_forced = partial(self._run_in_our_form, model, step, device)

    def traits_of(self, op: Op, slot: int) -> Trait:
        return Trait.NONE if op.name in self._quantised else super().traits_of(op, slot)

    def replays(self, site: Site) -> Iterator[Program]:
        """The model starts before the calls with no counterpart, so it cannot tell those apart."""
        if Port(site.op.name, site.slot) not in self._mosaics:
            yield from self._without_model.replays(site)
            return
        for replay in super().replays(site):
            yield replay._replace(basis="span") if site.has_span else replay

    def _with_our_values(self, record: OpRecord) -> OpRecord:
        inputs, outputs = (
            {k: y for k, x in tensors(slots) if (y := self._overlay.over(record.name, x))}
            for slots in (record.inputs, record.outputs)
        )
        return record._replace(inputs=inputs, outputs=outputs)

    def _run_in_our_form(
        self, model: Any, step: Step, device: Run, rounding: Rounding, report: Report
    ) -> None:
        """Each of our tensors is reported once the model has computed all its parts."""
        waiting: dict[Port, list[Port]] = {}
        for port, mosaic in self._mosaics.items():
            for source in {patch.port for patch in mosaic.patches}:
                waiting.setdefault(source, []).append(port)
        arrived: dict[Port, dict[Port, Tensor]] = {}

        def collect(source: Port, values: Array, traits: Trait) -> None:
            computed = Tensor.of(values.copy())
            for port in waiting.pop(source, ()):
                mosaic, parts = self._mosaics[port], arrived.setdefault(port, {})
                parts[source] = computed
                if all(patch.port in parts for patch in mosaic.patches):
                    source_of = partial(self._source, port, arrived.pop(port))
                    report(port, mosaic.values(source_of), traits)

        run_forced(model, step, device, rounding, collect)

    def _source(self, port: Port, computed: dict[Port, Tensor], patch: Patch) -> Tensor:
        """A copy should equal our earlier tensor, whose own error is not its fault."""
        if port in self._copies:
            return self._overlay.over(patch.spot.op, patch.source) or patch.source
        return computed[patch.port]
