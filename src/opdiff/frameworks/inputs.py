"""A model's inputs, from files or from a device's dump, as arrays that fit what it declares."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import layouts
from opdiff.core.dtypes import Array
from opdiff.core.errors import LayoutError, OpdiffError, nearest
from opdiff.core.files import PathLike
from opdiff.core.graph import INPUT_TYPES, Graph, Op, TensorInfo
from opdiff.core.layouts import Shape, show, squeezed
from opdiff.core.messages import Message, sentences
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.loose import is_raw, read_npy

Extents = tuple[int | str, ...]  # a dynamic extent is a string
Given = Mapping[str, PathLike | Array]  # the name "" stands for a model's only input

TENSOR_SUFFIXES = (".npy", ".bin", ".raw", ".dat")
_CARRIERS = frozenset({"Cast", "TransData", "Identity"})


class Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Extents | None  # None: any rank


class Gathered(NamedTuple):
    arrays: dict[str, Array]
    from_device: bool  # whether any came from the device's dump


def gather(
    declared: Sequence[Input],
    given: Given | None = None,
    run: Run | None = None,
    graph: Graph | None = None,
    shapes: Mapping[str, Shape] | None = None,
) -> Gathered:
    """An array for each declared input. What `given` lacks is taken from the device's `run`.

    `shapes` settle the dynamic extents of raw files.
    """
    sources = {_true_name(name, declared): source for name, source in (given or {}).items()}
    settled = {_true_name(name, declared): shape for name, shape in (shapes or {}).items()}
    arrays = {}
    for each in declared:
        wanted = Input(each.name, each.dtype, settled.get(each.name, each.shape))
        source = sources.get(each.name)
        if isinstance(source, np.ndarray):
            arrays[each.name] = _fitted(source, wanted, Message("frameworks.the_array"))
        elif source is not None:
            arrays[each.name] = _fitted(_read_file(Path(source), wanted), wanted, str(source))
        elif run is not None:
            arrays[each.name] = _from_device(wanted, run, graph, is_only=len(declared) == 1)
        else:
            raise OpdiffError(
                Message("frameworks.input_needed", wanted=_described(wanted), name=each.name)
            )
    return Gathered(arrays, len(sources) < len(arrays))


def _true_name(name: str, declared: Sequence[Input]) -> str:
    known = [each.name for each in declared]
    if not name and len(known) == 1:
        return known[0]
    for spelling in (name, name.removesuffix(":0")):
        if spelling in known:
            return spelling
    listed = "; ".join(map(_described, declared)) or Message("frameworks.none")
    inputs = Message("frameworks.inputs", inputs=listed)
    if not name:
        raise OpdiffError(sentences(Message("frameworks.name_inputs"), inputs))
    unknown = Message("frameworks.no_such_input", name=name)
    raise OpdiffError(sentences(unknown, nearest(name, known), inputs))


def _described(wanted: Input) -> str:
    extents = "" if wanted.shape is None else f" [{','.join(map(str, wanted.shape))}]"
    return f"{wanted.name}, {wanted.dtype.name}{extents}"


def _read_file(path: Path, wanted: Input) -> Array:
    try:
        with path.open("rb") as file:
            is_npy = file.read(6) == b"\x93NUMPY"
        if is_npy or path.suffix.lower() == ".npy":
            return _readable(read_npy(path.parent, path.name)).read()
        if path.suffix.lower() not in (*TENSOR_SUFFIXES, ""):
            raise OpdiffError(Message("frameworks.input_not_tensor", path=path))
        shape = _raw_shape(path, wanted)
        return np.fromfile(path, wanted.dtype, math.prod(shape)).reshape(shape)
    except OSError as error:
        raise OpdiffError(Message("core.unreadable", path=path, cause=error.strerror)) from error


def _raw_shape(path: Path, wanted: Input) -> Shape:
    fixed = [extent for extent in wanted.shape or () if isinstance(extent, int)]
    if wanted.shape is None or len(wanted.shape) - len(fixed) > 1:
        raise OpdiffError(
            Message(
                "frameworks.raw_shape_open", path=path, wanted=_described(wanted), name=wanted.name
            )
        )
    size, unit = path.stat().st_size, math.prod(fixed) * wanted.dtype.itemsize
    is_static = len(fixed) == len(wanted.shape)
    if not size or not unit or size % unit or (is_static and size != unit):
        needed = f"{unit:,}" if is_static else Message("frameworks.multiple", unit=unit)
        raise OpdiffError(
            Message(
                "frameworks.raw_size",
                path=path,
                size=size,
                wanted=_described(wanted),
                needed=needed,
            )
        )
    return tuple(extent if isinstance(extent, int) else size // unit for extent in wanted.shape)


def _fitted(array: Array, wanted: Input, origin: str) -> Array:
    shape = array.shape if wanted.shape is None else _fitting_shape(array.shape, wanted.shape)
    if shape is None:
        raise OpdiffError(
            Message(
                "frameworks.input_shape",
                origin=origin,
                shape=show(array.shape),
                wanted=_described(wanted),
            )
        )
    if (cast := _cast(array, wanted.dtype)) is None:
        raise OpdiffError(
            Message(
                "frameworks.input_dtype",
                origin=origin,
                dtype=array.dtype.name,
                wanted=_described(wanted),
            )
        )
    return cast.reshape(shape)


def _cast(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Floats may round. None if the values would change more than that."""
    if array.dtype.kind in "OSU" or (array.dtype.kind == "c" and dtype.kind != "c"):
        return array.astype(object) if dtype.kind == "O" else None
    with np.errstate(all="ignore"):
        cast = np.asarray(array, dtype, order="C")
    if dtype.kind in "iubO":
        return cast if np.array_equal(cast, array) else None
    return cast if cast is array or np.array_equal(np.isfinite(cast), np.isfinite(array)) else None


def _fitting_shape(shape: Shape, declared: Extents) -> Shape | None:
    """Axes of size 1 may come and go, as devices pad shapes to rank 4. Nothing is transposed."""
    spare = len(shape) - len(declared)
    readings = [shape, (1,) * -spare + shape] if spare <= 0 else [shape[:-spare], shape[spare:]]
    if all(isinstance(extent, int) for extent in declared):
        readings.append(tuple(map(int, declared)))
    for reading in readings:
        alike = len(reading) == len(declared) and squeezed(reading) == squeezed(shape)
        if alike and all(
            isinstance(d, str) or d == n for d, n in zip(declared, reading, strict=True)
        ):
            return reading
    return None


def _from_device(wanted: Input, run: Run, graph: Graph | None, is_only: bool) -> Array:
    if (record := run.find(wanted.name)) and is_raw(record):
        return _fitted(_read_file(Path(record.path), wanted), wanted, record.path)
    copies = [copy for copy in _copies(wanted.name, run, graph, is_only) if copy[0] is not None]
    if not copies:
        advice = "" if graph else Message("frameworks.give_graph")
        raise OpdiffError(
            Message("frameworks.input_not_dumped", path=run.path, name=wanted.name, advice=advice)
        )
    found, info = next((copy for copy in copies if isinstance(copy[0], Tensor)), copies[0])
    tensor = _readable(found)
    origin = os.path.basename(tensor.path)
    if tensor.dtype.kind == "int" and wanted.dtype.kind == "f":
        raise OpdiffError(
            Message(
                "frameworks.input_before_aipp",
                origin=origin,
                dtype=tensor.dtype,
                wanted=_described(wanted),
            )
        )
    stated = wanted.shape and all(isinstance(extent, int) for extent in wanted.shape)
    for shape in (info.origin_shape, wanted.shape if stated else None):
        if tensor.origin_shape is None and shape and tensor.layout in layouts.TILED:
            extents = tuple(map(int, shape))
            tensor = tensor._replace(origin_shape=extents if min(extents) >= 0 else None)
    try:
        values = tensor._replace(origin_layout=tensor.origin_layout or info.origin_layout).read()
    except LayoutError as error:
        raise OpdiffError(
            Message("frameworks.input_layout", origin=origin, error=error, name=wanted.name)
        ) from error
    return _fitted(values, wanted, origin)


def _copies(
    name: str, run: Run, graph: Graph | None, is_only: bool
) -> Iterator[tuple[Tensor | Unreadable | None, TensorInfo]]:
    """Each place where the device may have dumped an input, the least converted first."""
    entry = _entry(name, graph, is_only) if graph else None
    if graph is None or entry is None:
        typed = [op for op in run.ops if op.type == "Data"]
        record = run.find(name) or (typed[0] if is_only and len(typed) == 1 else None)
        yield (record.outputs.get(0) if record else None), TensorInfo()
        return
    # With AIPP the device is fed pixels, and what the model sees is that operator's output.
    aipp = [graph.ops[op] for op in graph.consumers[entry.name] if graph.ops[op].type == "Aipp"]
    carriers, seen = aipp[:1] or [entry], set()
    for op in carriers:
        info = op.outputs[0] if op.outputs else TensorInfo()
        if record := run.find(op.name):
            yield record.outputs.get(0), info
        for consumer in (graph.ops[each] for each in graph.consumers[op.name]):
            if record := run.find(consumer.name):
                slot = [port.op for port in consumer.inputs].index(op.name)
                yield record.inputs.get(slot), info
            if consumer.type in _CARRIERS and consumer.name not in seen and _keeps(consumer, info):
                seen.add(consumer.name)
                carriers.append(consumer)


def _keeps(carrier: Op, before: TensorInfo) -> bool:
    """Rounding to float16 is what the device computes on. A cast to another kind loses values."""
    after = carrier.outputs[0].dtype if carrier.outputs else None
    return carrier.type != "Cast" or bool(
        before.dtype and after and before.dtype.kind == after.kind
    )


def _entry(name: str, graph: Graph, is_only: bool) -> Op | None:
    entries = [op for op in graph.ops.values() if op.type in INPUT_TYPES - {"AippData"}]
    named = [op for op in entries if name == op.name or name in op.original_names]
    return next(iter(named or (entries if is_only and len(entries) == 1 else ())), None)


def _readable(tensor: Tensor | Unreadable | None) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise OpdiffError(tensor.reason if tensor else Message("frameworks.input_missing"))
    return tensor
