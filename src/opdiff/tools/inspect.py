"""`opdiff inspect`: choosing operators, describing their tensors, and reading slices of them."""

import fnmatch
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from opdiff.compat.runs import read_run
from opdiff.core.arguments import listed
from opdiff.core.dtypes import Array
from opdiff.core.errors import DamagedFile, OpdiffError, nearest
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph, Op, TensorInfo
from opdiff.core.layouts import Shape, show
from opdiff.core.messages import Message, sentences
from opdiff.core.run import OpRecord, Run, mangle
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.core.view import View
from opdiff.engine.workers import workers
from opdiff.formats import graphs, runs
from opdiff.pairing.shapes import logical_view, stored_view
from opdiff.tools.value_range import ValueRange, value_range

_WORTH_THREADS = 1 << 16  # elements in an average tensor
Index = tuple[int | slice | None, ...]  # None stands for "..."
_Operator = TypeVar("_Operator", Op, OpRecord)
_SHOWN_ELEMENTS = 1 << 24


class TensorRow(NamedTuple):
    role: str  # "input" or "output"
    slot: int
    dtype: str | None = None
    layout: str | None = None
    stored_shape: Shape | None = None
    shape: Shape | None = None  # logical; None where it is unknown
    source: str | None = None  # an input's producer, or an output's name in the original model
    range: ValueRange | None = None
    values: Array | None = None  # of the chosen slice
    problem: str | None = None
    is_damaged: bool = False


class Operator(NamedTuple):
    name: str
    type: str
    tensors: tuple[TensorRow, ...]
    originals: tuple[str, ...] | None = None  # where a graph states them
    damage: str | None = None


@dataclass(frozen=True)
class Inspection:
    path: str
    total: int  # operators, before any filter
    operators: tuple[Operator, ...]
    model: str | None = None  # the name of a graph's model; None for a run
    notes: tuple[str, ...] = ()


def inspect(
    path: PathLike,
    *,
    names: Sequence[str] = (),
    types: Sequence[str] = (),
    inputs: Sequence[int] = (),
    outputs: Sequence[int] = (),
    values: str | None = None,
    measure: bool = True,
    jobs: int | None = None,
) -> Inspection:
    """Describe the operators and tensors of a dump, a .npy file, a run's folder or a graph.

    `names` and `types` choose operators, and `inputs` and `outputs` their tensors. `values` is a
    slice in NumPy's notation, such as "0,:3" or "...", to read from each tensor.
    """
    path = os.fspath(path)
    names, types = listed(names), listed(types)
    index = None if values is None else parse_index(values)
    wanted = {("input", slot) for slot in inputs} | {("output", slot) for slot in outputs}
    source = _read(path)
    if isinstance(source, Graph):
        if index is not None:
            raise OpdiffError(Message("inspect.graph_values", path=path))
        described = []
        for op in select(path, [*source.ops.values()], names, types):
            rows = (row for row in graph_rows(op) if not wanted or row[:2] in wanted)
            described.append(Operator(op.name, op.type, tuple(rows), op.originals))
        return Inspection(source.path, len(source.ops), tuple(described), source.name)

    chosen = select(path, source.ops, names, types)
    slots = [[slot for slot in slots_of(op) if not wanted or slot[:2] in wanted] for op in chosen]
    flat = [slot for of_op in slots for slot in of_op]
    size = sum(tensor.size for *_, tensor in flat if isinstance(tensor, Tensor))
    with workers(jobs if size > _WORTH_THREADS * len(flat) else 1) as pool:
        results = pool.run(partial(tensor_row, *slot, measure, index) for slot in flat)
        described = [
            Operator(op.name, op.type, tuple(islice(results, len(of_op))), damage=op.damage)
            for op, of_op in zip(chosen, slots, strict=True)
        ]
    return Inspection(source.path, len(source.ops), tuple(described), notes=source.notes)


def _read(path: str) -> Graph | Run:
    if os.path.isfile(path) and path.lower().endswith((".json", ".om", ".txt")):
        return graphs.read_graph(path)
    has_graphs = os.path.isdir(path) and any(map(graphs.is_graph_name, os.listdir(path)))
    if has_graphs and not runs.find_runs(path):
        return graphs.read_graph(path)
    if not os.path.exists(path):
        raise OpdiffError(Message("inspect.missing", path=path))
    return read_run(path)


def select(
    path: str, ops: Sequence[_Operator], names: Sequence[str], types: Sequence[str]
) -> Sequence[_Operator]:
    """Names match as parts or globs, types whole or as globs. Letter case is ignored."""
    if types:
        pattern, known = _pattern(types, ""), {op.type for op in ops}
        if not (ops := [op for op in ops if pattern.match(op.type)]):
            raise OpdiffError(
                sentences(
                    Message("inspect.no_type", path=path, types=types), nearest(types[0], known)
                )
            )
    if names:
        pattern, known = _pattern([*map(mangle, names)], "*"), {op.name for op in ops}
        if not (ops := [op for op in ops if pattern.match(mangle(op.name))]):
            raise OpdiffError(
                sentences(
                    Message("inspect.no_name", path=path, names=names), nearest(names[0], known)
                )
            )
    return ops


def _pattern(texts: Sequence[str], around: str) -> re.Pattern[str]:
    globs = [t if re.search(r"[*?]", t) else f"{around}{t}{around}" for t in texts]
    literal_brackets = (glob.replace("[", "[[]") for glob in globs)
    return re.compile("|".join(map(fnmatch.translate, literal_brackets)), re.IGNORECASE)


def slots_of(op: OpRecord) -> Iterator[tuple[str, int, Tensor | Unreadable]]:
    for role, tensors in (("input", op.inputs), ("output", op.outputs)):
        for slot, tensor in tensors.items():
            yield role, slot, tensor


def graph_rows(op: Op) -> Iterator[TensorRow]:
    inputs = op.input_infos or [TensorInfo()] * len(op.inputs)
    for role, infos in (("input", inputs), ("output", op.outputs)):
        for slot, info in enumerate(infos):
            source = op.inputs[slot] if role == "input" else info.origin
            yield TensorRow(
                role,
                slot,
                info.dtype.name if info.dtype else None,
                info.layout,
                info.shape,
                info.origin_shape,
                str(source) if source else None,
            )


def tensor_row(
    role: str, slot: int, tensor: Tensor | Unreadable, measure: bool, index: Index | None
) -> TensorRow:
    if isinstance(tensor, Unreadable):
        return TensorRow(role, slot, problem=tensor.reason, is_damaged=tensor.damaged)
    logical = logical_view(tensor)
    view = logical or stored_view(tensor)
    row = TensorRow(
        role,
        slot,
        tensor.dtype.name,
        tensor.layout,
        tensor.shape,
        logical.shape if logical else None,
        str(tensor.origin) if tensor.origin else None,
        problem=None if logical else Message("inspect.as_stored"),
    )
    try:
        row = row._replace(range=value_range(view) if measure else None)
        return row if index is None else row._replace(values=read_slice(view, index))
    except DamagedFile as error:
        return row._replace(problem=error.message, is_damaged=True)
    except IndexError as error:
        return row._replace(problem=error.args[0])


def parse_index(text: str) -> Index:
    """NumPy's notation, such as `0,:3,...,-1`."""

    def parse(part: str) -> int | slice | None:
        if ":" not in part:
            return None if part.strip() == "..." else int(part)
        span = slice(*(int(number) if number.strip() else None for number in part.split(":")))
        span.indices(0)  # refuses a step of 0
        return span

    try:
        index = tuple(map(parse, (text.strip(" []") or "...").split(",")))
        if index.count(None) <= 1:
            return index
    except (TypeError, ValueError):
        pass
    raise OpdiffError(Message("inspect.slice", text=text))


def read_slice(view: View, index: Index) -> Array:
    """Reads only the box around the slice. Raises IndexError if the tensor has no such slice."""
    shape = view.shape
    at = index.index(None) if None in index else len(index)
    given = [part for part in index if part is not None]
    parts = [*given[:at], *[slice(None)] * (len(shape) - len(given)), *given[at:]]
    try:
        picks = [range(extent)[part] for extent, part in zip(shape, parts, strict=True)]
    except (IndexError, ValueError):
        raise IndexError(Message("inspect.outside", shape=show(shape))) from None
    spans = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
    kept = [len(pick) for pick in picks if isinstance(pick, range)]
    if not all(spans):
        return np.empty(kept, view.tensor.dtype.decoded)
    starts = tuple(min(span[0], span[-1]) for span in spans)
    extents = tuple(abs(span[-1] - span[0]) + 1 for span in spans)
    if math.prod(extents) > _SHOWN_ELEMENTS:
        raise IndexError(Message("inspect.too_many", shown_elements=_SHOWN_ELEMENTS))
    box = view.read(starts, extents)
    return np.asarray(box[tuple(slice(None, None, span.step) for span in spans)]).reshape(kept)
