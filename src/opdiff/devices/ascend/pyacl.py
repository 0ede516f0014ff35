"""One run of a compiled model through pyACL, in a child process.

Its calls return a status last, which is 0 for success. Handles and addresses are integers.
"""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import numpy as np

from opdiff.core.dtypes import BY_GE_NUMBER, Array
from opdiff.devices.ascend.fitting import Socket
from opdiff.devices.exchange import load_arrays, save_arrays

acl = importlib.import_module("acl")

_GEAR_INPUT = "ascend_mbatch_shape_data"
_TO_DEVICE, _FROM_DEVICE = 1, 2
_ND = 2
# Bytes for an output whose size is known only after the run. The second is for when that fails.
_ROOMS = (64 << 20, 1 << 30)

_session = ExitStack()
_rooms: dict[str, int] = {}  # that were enough, by compiled model


def chip(number: int) -> str:
    _open(number)
    return acl.get_soc_name()


def release() -> None:
    _session.close()


def describe(number: int, path: str) -> tuple[list[Socket], list[Socket]]:
    _open(number)
    with ExitStack() as held:
        model = _LoadedModel(path, held)
        return model.inputs, model.outputs


def execute(
    number: int, path: str, arrays: str, shapes: list[list[int]], config: str | None
) -> float:
    """Replace the inputs' bytes in `arrays` by the outputs, all by number. Returns the seconds."""
    _open(number)
    with ExitStack() as held, ExitStack() as dumping:
        if config:  # only a model that is loaded afterwards is dumped
            _call(acl.mdl.init_dump)
            dumping.callback(acl.mdl.finalize_dump)
            _call(acl.mdl.set_dump, config)
        model = _LoadedModel(path, held)
        model.feed(load_arrays(arrays), shapes)
        seconds = model.execute()
        save_arrays(arrays, {str(socket.number): model.result(socket) for socket in model.outputs})
    return seconds


@cache
def _open(number: int) -> None:
    _call(acl.init)  # with no path, it reads no acl.json of the user's
    _session.callback(acl.finalize)
    _call(acl.rt.set_device, number)
    _session.callback(acl.rt.reset_device, number)
    _session.callback(acl.rt.destroy_context, _call(acl.rt.create_context, number))


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    returned = function(*arguments)
    value, status = returned if isinstance(returned, tuple) else (None, returned)
    if status:
        reason = acl.get_recent_err_msg() or ""
        raise RuntimeError(f"pyACL: {function.__name__} = {status}. {reason}")
    return value


class _LoadedModel:
    """All that it takes from the chip is given back when `held` closes."""

    def __init__(self, path: str, held: ExitStack) -> None:
        self._path, self._held = path, held
        self._id = _call(acl.mdl.load_from_file, path)
        held.callback(acl.mdl.unload, self._id)
        self._desc = self._owned(acl.mdl.create_desc(), acl.mdl.destroy_desc)
        _call(acl.mdl.get_desc, self._desc, self._id)
        self._all_inputs, self.outputs = self._sockets("input"), self._sockets("output")
        self.inputs = [socket for socket in self._all_inputs if socket.name != _GEAR_INPUT]
        self._gear = next((x for x in self._all_inputs if x.name == _GEAR_INPUT), None)
        self._is_ranged = not self._gear and any(
            min(socket.dims, default=0) < 0 for socket in (*self.inputs, *self.outputs)
        )

    def feed(self, contents: dict[str, Array], shapes: Sequence[list[int]]) -> None:
        data = [bytes(contents.get(str(socket.number), b"")) for socket in self._all_inputs]
        sizes = [max(socket.size, len(data[socket.number])) for socket in self._all_inputs]
        self._fed, addresses = self._dataset(sizes)
        for address, size, content in zip(addresses, sizes, data, strict=True):
            if content:
                start = acl.util.bytes_to_ptr(content)
                _call(acl.rt.memcpy, address, size, start, len(content), _TO_DEVICE)
        if self._gear:
            self._choose_gear(self._gear.number, shapes)
        for socket, shape in zip(self.inputs, shapes, strict=True) if self._is_ranged else ():
            desc = acl.create_tensor_desc(socket.dtype, shape, _ND)
            self._owned(desc, acl.destroy_tensor_desc)
            _call(acl.mdl.set_dataset_tensor_desc, self._fed, desc, socket.number)

    def execute(self) -> float:
        if self._is_ranged and self._path not in _rooms:
            with suppress(RuntimeError):
                return self._execute(_ROOMS[0])
        return self._execute(_rooms.get(self._path, _ROOMS[-1]))

    def result(self, socket: Socket) -> Array:
        if self._is_ranged:
            desc = acl.mdl.get_dataset_tensor_desc(self._made, socket.number)
            axes = range(acl.get_tensor_desc_num_dims(desc))
            shape = [_call(acl.get_tensor_desc_dim_v2, desc, axis) for axis in axes]
        else:
            shape = _call(acl.mdl.get_cur_output_dims, self._desc, socket.number)["dims"]
        dtype, count, content = BY_GE_NUMBER[socket.dtype], math.prod(shape), b""
        if size := dtype.nbytes(count):
            host = self._owned(_call(acl.rt.malloc_host, size), acl.rt.free_host)
            _call(acl.rt.memcpy, host, size, self._results[socket.number], size, _FROM_DEVICE)
            content = acl.util.ptr_to_bytes(host, size)
        return dtype.decode(np.frombuffer(content, np.uint8), count).reshape(shape)

    def _execute(self, room: int) -> float:
        unknown = room if self._is_ranged else 0
        self._made, self._results = self._dataset([x.size or unknown for x in self.outputs])
        start = time.perf_counter()
        _call(acl.mdl.execute, self._id, self._fed, self._made)
        _rooms[self._path] = room
        return time.perf_counter() - start

    def _sockets(self, role: str) -> list[Socket]:
        def ask(what: str, *arguments: int) -> Any:
            return getattr(acl.mdl, what.format(role))(self._desc, *arguments)

        return [
            Socket(
                number,
                ask("get_{}_name_by_index", number),
                ask("get_{}_data_type", number),
                list(_call(getattr(acl.mdl, f"get_{role}_dims"), self._desc, number)["dims"]),
                ask("get_{}_size_by_index", number),
            )
            for number in range(ask("get_num_{}s"))
        ]

    def _dataset(self, sizes: Sequence[int]) -> tuple[int, list[int]]:
        dataset, addresses = self._owned(acl.mdl.create_dataset(), acl.mdl.destroy_dataset), []
        for size in sizes:  # it allocates no empty block
            addresses.append(self._owned(_call(acl.rt.malloc, size or 1, 0), acl.rt.free))
            buffer = acl.create_data_buffer(addresses[-1], size)
            _call(acl.mdl.add_dataset_buffer, dataset, self._owned(buffer, acl.destroy_data_buffer))
        return dataset, addresses

    def _choose_gear(self, index: int, shapes: Sequence[Sequence[int]]) -> None:
        where = self._id, self._fed, index
        pairs = zip(self.inputs, shapes, strict=True)
        socket, shape = next(pair for pair in pairs if min(pair[0].dims, default=0) < 0)
        if _call(acl.mdl.get_dynamic_batch, self._desc)["batchCount"]:
            _call(acl.mdl.set_dynamic_batch_size, *where, shape[0])
        elif _call(acl.mdl.get_dynamic_hw, self._desc, -1)["hwCount"]:
            # With AIPP its channels are last, wherever the model has them.
            is_last = socket.dims[-1] == shape[-1] != shape[1]
            _call(acl.mdl.set_dynamic_hw_size, *where, *(shape[1:3] if is_last else shape[2:]))
        else:
            dims = [n for shape in shapes for n in shape]
            gear = {"name": "", "dimCount": len(dims), "dims": dims}
            _call(acl.mdl.set_input_dynamic_dims, *where, gear)

    def _owned(self, handle: int, give_back: Callable[[int], int]) -> int:
        self._held.callback(give_back, handle)
        return handle
