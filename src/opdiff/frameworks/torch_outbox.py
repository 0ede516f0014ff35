"""Small tensors that wait on their device, to be fetched all at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, NewType

import numpy as np
import torch

from opdiff.core.dtypes import Array
from opdiff.frameworks import torch_values as values

Ticket = NewType("Ticket", int)
# Thousands of objects that live for a step would make Python search all its heap for garbage.
_MOST_LOOSE = 128


class _Parcel(NamedTuple):
    tickets: list[Ticket]
    sizes: list[int]
    tensor: Any


class Outbox:
    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._loose: dict[object, dict[Ticket, Any]] = {}  # those that can be joined
        self._parcels: list[_Parcel] = []

    def put(self, tensor: Any) -> Ticket:
        """A number or a row, which nothing will change."""
        ticket, kind = Ticket(len(self._arrays)), (tensor.device, tensor.dtype, tensor.ndim)
        self._arrays.append(None)
        loose = self._loose.setdefault(kind, {})
        loose[ticket] = tensor
        if len(loose) == _MOST_LOOSE:
            self._join(self._loose.pop(kind))
        return ticket

    def __getitem__(self, ticket: Ticket) -> Array:
        """A row, once it was fetched."""
        return self._arrays[ticket]

    def _join(self, loose: dict[Ticket, Any]) -> None:
        tensors = list(loose.values())
        joined = torch.cat(tensors) if tensors[0].ndim else torch.stack(tensors)
        self._parcels.append(_Parcel(list(loose), [x.numel() for x in tensors], joined.float()))

    @staticmethod
    def fetch(boxes: Iterable[Outbox]) -> None:
        """The one wait for the device."""
        by_device: dict[Any, list[tuple[Outbox, _Parcel]]] = {}
        with values.unwatched():
            for box in boxes:
                while box._loose:
                    box._join(box._loose.popitem()[1])
                while box._parcels:
                    parcel = box._parcels.pop()
                    by_device.setdefault(parcel.tensor.device, []).append((box, parcel))
            for parcels in by_device.values():
                whole = values.as_array(torch.cat([parcel.tensor for _, parcel in parcels]))
                whole, start = whole.astype(np.float64), 0
                for box, parcel in parcels:
                    for ticket, size in zip(parcel.tickets, parcel.sizes, strict=True):
                        box._arrays[ticket] = whole[start : (start := start + size)]
