"""The equivalent graphs of a node, cheapest first, and the model that has them in place."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.frameworks.onnx_nodes import bodies, outside_values, reads
from opdiff.remedies.equivalents import formulas, measured, scaling, standard, windows
from opdiff.remedies.equivalents.likeness import is_alike
from opdiff.remedies.equivalents.sketch import Inapplicable, Sketch, require
from opdiff.remedies.equivalents.specimen import Specimen

_POOLS = ("AveragePool", "MaxPool")
_WINDOWS = (*_POOLS, "Conv", "LpPool")
_LONGER = (0, 1, 2, 5)  # what each trial adds to the length of the dynamic axes


class Means(NamedTuple):
    name: str  # its words are in catalogue/equivalent.json
    # It returns what stands for the node's outputs or, if it replaces more nodes, for each value.
    write: Callable[[Sketch], str | Sequence[str] | Mapping[str, str]]
    types: Collection[str] = ()  # that it is for; empty for any
    is_exact: bool = True  # or only the model's outputs stay the same


# These avoid the operator, or the settings that runtimes misread. So they are worth offering even
# where no device can try them.
WITHOUT_TRIAL = (
    Means("formula", formulas.formula, formulas.FORMULAS),
    Means("stated_pads", windows.stated_pads, ("Conv", "MaxPool", "LpPool")),
    Means("separate_pad", windows.separate_pad, _WINDOWS),
    Means("cropped", windows.cropped_transpose, ("ConvTranspose",)),
    Means("function_body", standard.function_body),
    Means("matrices", measured.axis_matrices),
    Means("index_map", measured.index_map),
    Means("sliced_windows", windows.sliced_windows, _POOLS),
)
FOR_KERNELS = (
    *WITHOUT_TRIAL,
    Means("matrix", measured.one_matrix),
    Means("next_version", standard.next_version),
    Means("stated", standard.stated),
    Means("axis_last", formulas.axis_last),
    Means("fenced", formulas.fenced),
)
# For values that a narrow type cannot hold.
FOR_RANGES = (
    Means("scaled", scaling.scaled),
    Means("split_factor", scaling.split_factor, ("Mul", "Div")),
    Means("clipped", scaling.clipped_constants, is_exact=False),
    WITHOUT_TRIAL[0],
)


class Rewrite(NamedTuple):
    means: str
    replaced: tuple[str, ...]  # nodes
    nodes: Sequence[NodeProto]
    constants: Mapping[str, Array]
    shape: str  # of the input that it holds for, as "?,?,7,9"; empty if it holds for any

    @property
    def digest(self) -> str:
        """Its name in another process too."""
        parts = [x.SerializeToString() for x in self.nodes]
        parts += [x.tobytes() for x in self.constants.values()]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    @property
    def words(self) -> str:
        how = Message(f"equivalent.by_{self.means}")
        said = Message("equivalent.replaced", nodes=self.replaced, how=how, count=len(self.nodes))
        return sentences(said, self.shape and Message("equivalent.one_shape", shape=self.shape))


def equivalents(specimen: Specimen, name: str, table: Sequence[Means]) -> Iterator[Rewrite]:
    """The graphs that equal this node on the reference: for the sample, and for other inputs."""
    node = specimen.model.by_name[name]
    if bodies(node) or not node.input or specimen.fixed.issuperset(reads(node)):
        return
    for means in table:
        if not means.types or (node.op_type in means.types and not node.domain):
            # The reference refuses a graph that is not valid for this node.
            with suppress(Inapplicable, OpdiffError):
                yield _checked(Sketch(specimen, node), means)


def rewritten(model: OnnxModel, rewrites: Iterable[Rewrite]) -> OnnxModel:
    """A copy with these graphs in place. All else stays, but for weights that nothing reads now."""
    proto, rewrites = ModelProto(), list(rewrites)
    proto.CopyFrom(model.proto)
    graph, gone = proto.graph, {name for each in rewrites for name in each.replaced}
    nodes = [node for node in model.nodes if node.name not in gone]
    nodes += [node for each in rewrites for node in each.nodes]
    used = {x for node in nodes for x in reads(node)} | {
        x.name for x in (*graph.input, *graph.output)
    }
    made = {x for node in nodes for x in node.output}
    lost = {x for name in gone for x in (*reads(model.by_name[name]), *model.by_name[name].output)}
    for stored in (graph.initializer, graph.value_info):
        for index in reversed(range(len(stored))):
            if (name := stored[index].name) in lost and name not in used and name not in made:
                del stored[index]
    constants = (x for each in rewrites for x in each.constants.items() if x[0] in used)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants)
    proto.ir_version = max(proto.ir_version, 4)  # before it, each weight had to be an input too
    graph.ClearField("node")
    graph.node.extend(nodes)
    ordered = OnnxModel(proto, model.path).nodes
    graph.ClearField("node")
    graph.node.extend(ordered)
    return OnnxModel(proto, model.path)


def _checked(sketch: Sketch, means: Means) -> Rewrite:
    require(all(isinstance(sketch.specimen.value(x), np.ndarray) for x in reads(sketch.node)))
    with np.errstate(all="ignore"):
        written, outputs = means.write(sketch), list(filter(None, sketch.node.output))
        if not isinstance(written, Mapping):
            values = [written] if isinstance(written, str) else written
            require(len(values) == len(outputs))
            written = dict(zip(outputs, values, strict=True))
        for output, value in written.items():
            sketch.give(value, output)
        require((not means.is_exact or _holds(sketch, list(written))) and _is_harmless(sketch))
    extents = [x if axis in sketch.pinned else "?" for axis, x in enumerate(sketch.input.shape)]
    shape = ",".join(map(str, extents)) if sketch.pinned else ""
    replaced = tuple(node.name for node in sketch.replaced)
    return Rewrite(means.name, replaced, sketch.nodes, sketch.constants, shape)


def _holds(sketch: Sketch, outputs: list[str]) -> bool:
    """Whether both graphs give the same: for the sample, other values and other dynamic lengths."""
    specimen, rng = sketch.specimen, np.random.default_rng(0)
    sample = {name: specimen.value(name) for name in outside_values(sketch.replaced)}
    others = (
        {
            k: v if k in specimen.fixed else _other(v, specimen.extents(k), more, rng)
            for k, v in sample.items()
        }
        for more in _LONGER
        if not more or not all(specimen.extents(sketch.x))
    )
    for feeds in (sample, *others):
        try:
            theirs = specimen.model.run(sketch.replaced, feeds, outputs)
        except OpdiffError:  # the node itself does not take such inputs
            require(feeds is not sample)
            continue
        ours = specimen.model.run(sketch.nodes, {**feeds, **sketch.constants}, outputs)
        if not all(is_alike(ours[name], theirs[name]) for name in outputs):
            return False
    return True


def _other(
    like: Array, extents: Sequence[int | None], more: int, rng: np.random.Generator
) -> Array:
    """The sample's values in other places, half of them with noise. The rest keep their ties."""
    if not like.size:
        return like
    shape = [fixed or ours + more for fixed, ours in zip(extents, like.shape, strict=True)]
    drawn = like.ravel()[rng.integers(like.size, size=shape)]
    if like.dtype.kind == "f":
        drawn = drawn * np.where(rng.random(shape) < 0.5, 1, rng.uniform(-1.5, 1.5, shape))
    return np.asarray(drawn, like.dtype)


def _is_harmless(sketch: Sketch) -> bool:
    """Whether the model's outputs are the same for the sample. A Log can make much of little."""
    specimen, model = sketch.specimen, sketch.specimen.model
    replaced, later = {node.name for node in sketch.replaced}, []
    changed = {name for node in sketch.replaced for name in node.output}
    for node in model.nodes:
        if node.name not in replaced and not changed.isdisjoint(reads(node)):
            later.append(node)
            changed.update(node.output)
    if not (outputs := [name for name in model.outputs if name in changed]):
        return True

    def results(nodes: Sequence[NodeProto]) -> Mapping[str, Array]:
        given = (name for name in outside_values(nodes) if name not in sketch.constants)
        return model.run(nodes, {x: specimen.value(x) for x in given} | sketch.constants, outputs)

    ours, theirs = (results([*first, *later]) for first in (sketch.nodes, sketch.replaced))
    return all(is_alike(ours[name], theirs[name]) for name in outputs)
