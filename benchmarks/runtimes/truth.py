"""Whether a runtime's outputs are wrong, and at which nodes, found with none of opdiff's code.

The reference is this environment's onnxruntime, with its optimiser off.
"""

from contextlib import suppress
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from benchmarks.runtimes import runners
from benchmarks.runtimes.workers import Refused

# An output's RMS error, relative to its RMS. All runtimes compute in float32. Between the two, a
# run is neither: a fast approximation of exp lies there.
RIGHT, WRONG = 1e-4, 1e-2
LONGEST_FUSION = 8  # in nodes, one after another


def error_of(actual, expected):
    """Infinite for another shape, and where only one of them is finite."""
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or (np.isfinite(actual) != finite).any():
        return float("inf")
    actual, expected = (x[finite].astype(np.float64) for x in (actual, expected))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


class Reference:
    """A model, and each of its tensors as it should be."""

    def __init__(self, path, inputs):
        self.path, self.inputs = path, inputs

    @cached_property
    def model(self):
        return onnx.load(self.path)

    @cached_property
    def values(self):
        exposed = onnx.load(self.path)
        names = [name for node in exposed.graph.node for name in node.output if name]
        del exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        results = runners.onnxruntime(exposed.SerializeToString(), self.inputs, names, None, False)
        return self.inputs | dict(zip(names, results, strict=True))

    @cached_property
    def makers(self):
        """The place in the graph of the node that makes each tensor."""
        return {x: at for at, node in enumerate(self.model.graph.node) for x in node.output if x}

    def worst_error(self, outputs):
        return max(error_of(array, self.values[name]) for name, array in outputs.items())

    def ancestry(self, last, depth=None):
        """The node `last`, and those up to `depth` steps before it."""
        nodes, found, front = self.model.graph.node, {last}, {last}
        for _ in range(len(nodes) if depth is None else depth):
            front = {self.makers[x] for at in front for x in nodes[at].input if x in self.makers}
            front -= found
            found |= front
        return found

    def part(self, places):
        """A model of these nodes, with the last one's outputs."""
        graph = self.model.graph
        nodes = [graph.node[at] for at in sorted(places)]
        read = {x for node in nodes for x in node.input}
        made = {x for node in nodes for x in node.output}
        part = helper.make_graph(
            nodes,
            "part",
            [self._declared(x) for x in sorted(read - made) if x in self.values],
            [self._declared(x) for x in nodes[-1].output if x],
            [weight for weight in graph.initializer if weight.name in read],
        )
        versions = {"opset_imports": self.model.opset_import, "ir_version": self.model.ir_version}
        return helper.make_model(part, **versions)

    def _declared(self, name):
        array = self.values[name]
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, dtype, array.shape)


def facts(reference, worker):
    try:
        outputs = worker(reference.path, reference.inputs)
    except Refused as refusal:
        return {"state": "refused", "why": str(refusal)[-300:]}
    error = reference.worst_error(outputs)
    if error < WRONG:
        return {"state": "right" if error <= RIGHT else "unclear", "error": error}
    worst = max(outputs, key=lambda name: error_of(outputs[name], reference.values[name]))
    guilty = [reference.model.graph.node[at] for at in _guilty(reference, worker, worst)]
    names, types = [node.name for node in guilty], [node.op_type for node in guilty]
    return {"state": "wrong", "error": error, "guilty": names, "types": types}


def _guilty(reference, worker, output):
    """The first node at which the model, cut short there, is wrong.

    If that node is right by itself, then with it the fewest nodes before it that make it wrong.
    """

    def is_wrong(places):
        with suppress(Refused):
            return reference.worst_error(worker(reference.part(places), reference.values)) > RIGHT
        return False

    last = reference.makers[output]
    unknown = reference.ancestry(last) - {last}
    while unknown:
        middle = sorted(unknown)[len(unknown) // 2]
        if is_wrong(before := reference.ancestry(middle)):
            last, unknown = middle, (unknown & before) - {middle}
        else:
            unknown -= before
    parts = (reference.ancestry(last, depth) for depth in range(LONGEST_FUSION))
    return sorted(next(filter(is_wrong, parts), {last}))
