"""Dynamic batch sizes: ATC compiles one copy of the model for each, under a Case."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import INT32, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.messages import Message
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.device import Executed
from opdiff.emulation.storage import Buffer
from opdiff.emulation.subgraphs import divided, stated, subgraph


def _integers(*shape: int) -> TensorInfo:
    return TensorInfo(INT32, "ND", shape, None, "ND", shape)


_MOST_GEARS = 100  # ATC's limit
_SUFFIX = "_ascend_mbatch_batch_{}"
_SIZES, _CASE = "ascend_mbatch_shape_const", "ascend_mbatch_shape_case"
_SIZE = Op("ascend_mbatch_shape_data", "Data", outputs=(_integers(1),))
_CHOICE = Op(
    "ascend_mbatch_shape_mapindex",
    "MapIndex",
    inputs=(Port(_SIZE.name, 0), Port(_SIZES, 0)),
    outputs=(_integers(),),
)


class Gears(NamedTuple):
    sizes: tuple[int, ...] = ()  # smallest first. Empty for a model of one shape
    running: int = 0  # the gear that fits the inputs

    @staticmethod
    def of(sizes: Collection[int], inputs: Mapping[str, Array], subgraphs: int) -> "Gears":
        """The batch is the first axis of the first input."""
        if subgraphs < 0 or (subgraphs and sizes):
            raise OpdiffError(Message("nesting.subgraphs", subgraphs=subgraphs))
        if not sizes:
            return Gears()
        ordered = tuple(sorted(set(sizes)))
        if ordered[0] < 1 or not 2 <= len(ordered) <= _MOST_GEARS:
            raise OpdiffError(Message("nesting.gears", gears=ordered, most=_MOST_GEARS))
        batch = next((len(array) for array in inputs.values() if array.ndim), 0)
        if batch not in ordered:
            raise OpdiffError(Message("nesting.no_gear", gears=ordered, batch=batch))
        return Gears(ordered, ordered.index(batch))

    def suffix(self, gear: int) -> str:
        return _SUFFIX.format(gear) if self.sizes else ""

    def resized(self, inputs: Mapping[str, Array], gear: int) -> dict[str, Array]:
        """The inputs, with their samples repeated or cut to the batch size of `gear`."""
        batch, size = self.sizes[self.running], self.sizes[gear]
        return {
            name: np.resize(x, (size, *x.shape[1:])) if x.shape[:1] == (batch,) else x
            for name, x in inputs.items()
        }

    def choosing(self) -> list[Executed]:
        """What runs before the gear: an input that the model lacks, and the search for it."""
        if not self.sizes:
            return []
        size, sizes, gear = (
            Buffer(np.array(values, np.int32), _integers(*np.shape(values)))
            for values in ([self.sizes[self.running]], self.sizes, self.running)
        )
        choice = _CHOICE._replace(input_infos=(size.info, sizes.info))
        return [
            Executed(Instruction(_SIZE), [], [size]),
            Executed(Instruction(choice), [size, sizes], [gear]),
        ]


def geared(graphs: Sequence[Graph]) -> Graph:
    """One copy for each batch size, smallest first. The root has the shapes of the largest."""
    names = tuple(f"Batch_{k}" for k in range(len(graphs)))
    inner: list[Op] = []
    for k, graph in enumerate(graphs):
        inputs, body, sink = divided(graph)
        suffix = _SUFFIX.format(k)
        entries = {Port(op.name, 0): op.name + suffix for op in inputs}
        inner += subgraph(names[k], graph, body, entries, sink.inputs, first_slot=1)
    sizes = Op(_SIZES, "Const", outputs=(_integers(len(graphs)),))
    case = Op(
        _CASE,
        "Case",
        inputs=(Port(_CHOICE.name, 0), *entries),
        outputs=sink.input_infos,
        input_infos=(*_CHOICE.outputs, *stated(graph, [*entries])),
        subgraphs=names,
    )
    results = tuple(Port(_CASE, slot) for slot in range(len(sink.inputs)))
    root = [*inputs, _SIZE, sizes, _CHOICE, case, sink._replace(inputs=results)]
    return Graph(graph.name, {op.name: op for op in (*root, *inner)})
