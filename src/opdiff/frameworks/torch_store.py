"""Saving PyTorch tensors, so that equal ones share a file."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Hashable
from typing import Any

import torch

from opdiff.core.dtypes import Array, DType
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.formats.recording import Entry, Recording, unusable
from opdiff.frameworks import torch_values as values

_GLANCE = 1 << 10  # bytes that tell most tensors apart
_CHUNK = 1 << 18  # bytes


class Store:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._files: dict[Hashable, Entry] = {}
        self._lock = threading.Lock()  # autograd has a thread for each device

    def save(self, name: str, slot: int, tensor: Any) -> Entry:
        """Written at once, before anything changes it in place."""
        if (content := _content(tensor)) is None:
            return unusable(Message("frameworks.not_plain_tensor", name=name))
        with self._lock:
            if (key := self._key(*content)) not in self._files:
                self._files[key] = self._recording.save_bytes(name, slot, *content)
        return self._files[key]

    def find(self, tensor: Any) -> Entry | None:
        content = _content(tensor)
        return self._files.get(self._key(*content)) if content else None

    def _key(self, dtype: DType, shape: Shape, raw: Array) -> Hashable:
        """Hashing every byte would take most of the time, so it is the last resort."""
        glance = dtype, shape, raw[:: len(raw) // _GLANCE | 1].tobytes()
        is_widened = dtype.kind == "float" and dtype.bits <= 8  # its file holds other bytes
        first = self._files.get(glance)
        if not is_widened and (first is None or self._holds(first, raw)):
            return glance
        return dtype, shape, None, hashlib.sha256(raw.data).digest()

    def _holds(self, entry: Entry, raw: Array) -> bool:
        with (self._recording.folder / entry["file"]).open("rb") as stream:
            stream.seek(-len(raw), os.SEEK_END)
            chunks = (raw[start : start + _CHUNK] for start in range(0, len(raw), _CHUNK))
            return all(stream.read(len(x)).startswith(x.data) for x in chunks)


def _content(tensor: Any) -> tuple[DType, Shape, Array] | None:
    with values.unwatched():
        tensor = values.local(tensor)
        if (dtype := values.dtype_of(tensor)) is None:
            return None
        flat = values.on_host(tensor).reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return dtype, tuple(tensor.shape), values.as_array(flat.view(torch.uint8))
