"""The constants of an ONNX model, however they are stored."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message as ProtoMessage
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from opdiff.core.dtypes import UINT8, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.frameworks.onnx_file import Place

_LISTED = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def array_of(stored: Any) -> Array:
    """The value of an initializer, dense or sparse, or of a Constant node."""
    if isinstance(stored, NodeProto):
        key, stored = stored.attribute[0].name, helper.get_attribute_value(stored.attribute[0])
        if key not in ("value", "sparse_value"):
            return np.array(stored, _LISTED.get(key, "O"))
    if isinstance(stored, TensorProto):
        return numpy_helper.to_array(stored)
    values, places = array_of(stored.values), array_of(stored.indices)
    dense = np.zeros(tuple(stored.dims), values.dtype)
    flat = np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim == 2 else places
    dense.flat[flat] = values
    return dense


def array_at(tensor: TensorProto, place: Place) -> Array:
    """The value of an initializer whose bytes were left in a file."""
    raw = Tensor(str(place.path), place.offset, UINT8, (place.length,)).stored()
    if tensor.data_type == TensorProto.FLOAT:  # with no copy
        return raw.view("<f4").reshape(tuple(tensor.dims))
    return array_of(TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw)))


def load_external(proto: ModelProto, model: Path, is_outline: bool) -> dict[str, Place]:
    """Bring in the weights that lie beside `model`. An outline's initializers are only found."""
    places = {}
    for number, tensor in enumerate(stored_tensors(proto)):
        if tensor.data_location == TensorProto.EXTERNAL:
            if is_outline and number < len(proto.graph.initializer):
                places[tensor.name] = _load(tensor, model, is_read=False)
            else:
                _load(tensor, model, is_read=True)
    return places


def stored_tensors(proto: ModelProto) -> Iterator[TensorProto]:
    """Every tensor that can be run, the graph's initializers first.

    If one were missed, onnx and onnxruntime would look for its file in the current folder.
    """
    yield from _in_graph(proto.graph)
    for function in proto.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(each for node in function.node for each in node.attribute)


def _in_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _in_attributes(each for node in graph.node for each in node.attribute)


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        for field, value in attribute.ListFields():
            if not field.message_type:
                continue
            for each in [value] if isinstance(value, ProtoMessage) else value:
                if isinstance(each, TensorProto):
                    yield each
                elif isinstance(each, SparseTensorProto):
                    yield from (each.values, each.indices)
                elif isinstance(each, GraphProto):
                    yield from _in_graph(each)


def _load(tensor: TensorProto, model: Path, is_read: bool) -> Place:
    # onnx's own loader refuses links, and a model hub's cache holds nothing else.
    entry = {pair.key: pair.value for pair in tensor.external_data}
    source = model.parent / entry.get("location", "")
    try:
        folders = (model.parent.resolve(), model.resolve().parent)
        if not any(map(source.resolve().is_relative_to, folders)):
            raise ValueError(Message("frameworks.weights_outside"))
        if not source.is_file():
            raise ValueError(Message("frameworks.weights_absent"))
        offset, size = int(entry.get("offset", 0)), source.stat().st_size
        length = int(entry.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(Message("frameworks.weights_short"))
        with source.open("rb") as stream:
            if is_read:
                stream.seek(offset)
                tensor.raw_data = stream.read(length)
    except (OSError, ValueError) as error:
        raise OpdiffError(
            Message(
                "frameworks.weights_unreadable",
                model=model,
                name=tensor.name,
                source=source,
                error=error,
            )
        ) from error
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
    return Place(source, offset, length)
