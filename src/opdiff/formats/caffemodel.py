"""Caffe's weights: each layer's blobs."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.errors import DamagedFile
from opdiff.core.files import check_size
from opdiff.core.messages import Message


@cache
def _net() -> Any:
    from opdiff.formats.messages import build

    schema = {
        "Net": "old_layers:2:OldLayer* layers:100:Layer*",
        "OldLayer": "name:4:bytes blobs:6:Blob*",
        "Layer": "name:1:bytes blobs:7:Blob*",
        # Packed numbers are read as bytes, which is many times faster.
        "Blob": """num:1:int32 channels:2:int32 height:3:int32 width:4:int32 floats:5:bytes
            shape:7:Shape doubles:8:bytes""",
        "Shape": "dim:1:int64*",
    }
    return build(schema, "proto2")["Net"]


def read_blobs(path: Path) -> dict[str, list[Array]]:
    """By layer, in float32."""
    from google.protobuf.message import DecodeError

    check_size(path, limits.GRAPH_BYTES)
    try:
        net = _net().FromString(path.read_bytes())
        return {
            layer.name.decode("utf-8", "surrogateescape"): list(map(_array, layer.blobs))
            for layer in (*net.old_layers, *net.layers)
        }
    except (DecodeError, ValueError) as error:
        raise DamagedFile(Message("networks.bad_caffemodel", path=path)) from error


def encode(layers: dict[str, Sequence[Array]]) -> bytes:
    net = _net()()
    for name, blobs in layers.items():
        layer = net.layers.add(name=name.encode())
        for blob in blobs:
            layer.blobs.add(floats=np.asarray(blob, "<f4").tobytes(), shape={"dim": blob.shape})
    return bytes(net.SerializeToString())


def _array(blob: Any) -> Array:
    values = (
        np.frombuffer(blob.doubles, "<f8") if blob.doubles else np.frombuffer(blob.floats, "<f4")
    )
    old = (blob.num, blob.channels, blob.height, blob.width)
    shape = old if any(old) else tuple(blob.shape.dim) or (1,)
    if math.prod(shape) != values.size:
        raise ValueError(shape)
    return values.astype(np.float32, copy=False).reshape(shape)
