"""The model's inputs and outputs, fitted to those of its compiled form."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdiff.core.dtypes import BY_GE_NUMBER, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.tensor import Unreadable
from opdiff.devices.protocol import Arrays
from opdiff.formats.loose import read_npy


class Socket(NamedTuple):
    """An input or output of a compiled model."""

    number: int
    name: str
    dtype: int  # GE's number for it
    dims: list[int]  # negative where dynamic
    size: int  # in bytes; 0 if unknown


class Pictures:
    """The raw pixels that AIPP takes. Each file stands for one value of a model's input."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._seen = files, dict[int, Array]()

    def pixels(self, index: int, seen: Array, socket: Socket, path: Path) -> Array:
        if index >= len(self._files):
            raise OpdiffError(Message("ascend.needs_pixels", name=socket.name, path=path))
        file = self._files[index]
        if not np.array_equal(self._seen.setdefault(index, seen), seen, equal_nan=True):
            raise OpdiffError(Message("ascend.one_picture", file=file))
        pixels = _read(file)
        least = socket.size if min(socket.dims) >= 0 else 1
        if pixels.dtype != np.uint8 or not least <= pixels.size <= socket.size:
            raise OpdiffError(
                Message(
                    "ascend.other_pixels", file=file, size=socket.size, name=socket.name, path=path
                )
            )
        return pixels


def _read(file: Path) -> Array:
    if file.suffix.lower() != ".npy":
        return np.fromfile(file, np.uint8)
    if isinstance(tensor := read_npy(file.parent, file.name), Unreadable):
        raise OpdiffError(tensor.reason)
    return tensor.read()


def places(names: Sequence[str], sockets: Sequence[Socket], path: Path) -> dict[str, Socket]:
    """By name if all are found so, and else in order. ATC names an output `NODE:SLOT:NAME`."""

    def named(name: str) -> list[Socket]:
        pattern = rf"(.+:[0-9]+:)?{re.escape(name.removesuffix(':0'))}(:0)?"
        return [socket for socket in sockets if re.fullmatch(pattern, socket.name)]

    if len(names) != len(sockets):
        compiled = [socket.name for socket in sockets]
        raise OpdiffError(Message("ascend.other_model", names=names, compiled=compiled, path=path))
    found = [*map(named, names)]
    is_named = all(len(each) == 1 for each in found)
    return dict(zip(names, [each[0] for each in found] if is_named else sockets, strict=True))


def fed(
    inputs: Arrays, sockets: Sequence[Socket], pictures: Pictures, path: Path
) -> tuple[dict[str, Array], list[Shape]]:
    """The bytes that each socket takes, by its number; and the shapes, in the sockets' order."""
    contents, shapes, pictured = {}, [], 0
    for name, socket in sorted(places([*inputs], sockets, path).items(), key=lambda x: x[1]):
        array, dtype = inputs[name], BY_GE_NUMBER[socket.dtype]
        shapes.append(array.shape)
        if dtype.name == "uint8" and array.dtype.kind == "f":
            array, pictured = pictures.pixels(pictured, array, socket, path), pictured + 1
        elif not _fits(array.shape, socket.dims):
            raise OpdiffError(
                Message(
                    "ascend.other_shape", name=name, shape=array.shape, dims=socket.dims, path=path
                )
            )
        contents[str(socket.number)] = dtype.encode(array)
    return contents, shapes


def _fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    """ATC may add axes of size 1. A single -2 stands for any shape."""
    if min(dims, default=0) >= 0:
        return [n for n in shape if n != 1] == [n for n in dims if n != 1]
    pairs = zip(shape, dims, strict=False)
    return dims == [-2] or (len(shape) == len(dims) and all(d in (n, -1) for n, d in pairs))
