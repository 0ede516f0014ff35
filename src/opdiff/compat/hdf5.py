"""Old PyTorch dumps: one HDF5 file, with datasets at /op/order/{input|output}/name."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from opdiff.core.dtypes import BOOL, BY_NAME
from opdiff.core.errors import DamagedFile, import_extra
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.dump import COPY_AGAIN, shape_fault
from opdiff.formats.tree import numeric_order

_DEVICES = {0: "CPU", 1: "GPU", 10: "NPU"}
_TENSOR, _BOOL = 0, 9  # values of the attributes Type and DataType
_H5PY_ERRORS = (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Hdf5Run(Run):
    """Each call is a record named `op/order`, whose type is `op` and whose timestamp is `order`."""

    device: str = ""  # NPU, GPU or CPU; empty if no tensor says
    # By record name, "input" or "output", and slot.
    datasets: Mapping[tuple[str, str, int], str] = field(default_factory=dict)


def read_run(path: PathLike) -> Hdf5Run:
    h5py = import_extra("h5py", "hdf5")
    path = os.fspath(path)
    found: dict[str, Tensor | Unreadable] = {}
    devices: set[int | None] = set()

    def visit(name: str, node: Any) -> None:  # links to other files are never visited
        if isinstance(node, h5py.Dataset) and _number(node, "Type") in (_TENSOR, None):
            devices.add(device := _number(node, "DeviceType"))
            found[name] = _tensor(path, node, is_strided=device in (0, 1))

    try:
        with h5py.File(path, "r") as file:
            file.visititems(visit)
    except _H5PY_ERRORS as error:
        raise DamagedFile(
            Message("compat.not_hdf5", path=path, error=error, copy_again=COPY_AGAIN)
        ) from error

    calls: dict[tuple[int, str], dict[str, dict[int, Tensor | Unreadable]]] = {}
    datasets = {}
    for name in sorted(map(str, found), key=numeric_order):
        op, order, role, *_ = [*name.split("/"), "", ""]
        if order.isdecimal() and len(order) < 20 and role in ("input", "output") and name in found:
            slots = calls.setdefault((int(order), op), {"input": {}, "output": {}})[role]
            datasets[f"{op}/{int(order)}", role, len(slots)] = f"/{name}"
            slots[len(slots)] = found[name]
    if not calls:
        raise DamagedFile(Message("compat.hdf5_empty", path=path))
    ops = [
        OpRecord(f"{op}/{order}", op, path, order, slots["input"], slots["output"], True)
        for (order, op), slots in sorted(calls.items())
    ]
    device = _DEVICES.get(max((d for d in devices if d in _DEVICES), default=-1), "")
    return Hdf5Run(path, ops, device == "NPU", device=device, datasets=datasets)


def _number(dataset: Any, attribute: str) -> int | None:
    values = np.ravel(dataset.attrs.get(attribute, ()))
    return int(values[0]) if values.size else None


def _tensor(path: str, dataset: Any, is_strided: bool) -> Tensor | Unreadable:
    where = f"{os.path.basename(path)}: {dataset.name}"
    dtype, shape = BY_NAME.get(dataset.dtype.name), dataset.shape
    if dtype is None or shape is None:
        return Unreadable(Message("compat.hdf5_no_numbers", where=where), damaged=False)
    if dataset.external or dataset.is_virtual:
        return Unreadable(Message("compat.hdf5_external", where=where))
    if fault := shape_fault(shape):
        return Unreadable(Message("compat.hdf5_shape", where=where, fault=fault))
    if _number(dataset, "DataType") == _BOOL and dtype.bits == 8:
        dtype = BOOL
    strides = _strides(dataset) if is_strided else None
    offset = dataset.id.get_offset()
    if strides is None and offset is not None and dataset.dtype.isnative:
        return Tensor(path, offset, dtype, shape)
    return Tensor(path, 0, dtype, shape, fetch=partial(_fetch, path, dataset.name, strides))


def _strides(dataset: Any) -> tuple[int, ...] | None:
    """A CPU or GPU tensor is saved as its storage lay. None where that is its logical order."""
    shape = dataset.shape
    strides = tuple(map(int, np.ravel(dataset.attrs.get("Stride", ()))))
    dense = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if len(strides) != len(shape) or strides == dense or min(strides) < 0:
        return None
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return strides if dataset.size and last < dataset.size else None


def _fetch(path: str, name: str, strides: tuple[int, ...] | None) -> bytes:
    try:
        with import_extra("h5py", "hdf5").File(path, "r") as file:
            array = np.asarray(file[name][()])
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        if strides:  # unlike as_strided, this checks its bounds
            steps = [stride * array.itemsize for stride in strides]
            array = np.ndarray(array.shape, array.dtype, array.data, strides=steps)
        return array.tobytes()
    except _H5PY_ERRORS as error:
        raise DamagedFile(
            Message(
                "compat.hdf5_unreadable", path=path, name=name, error=error, copy_again=COPY_AGAIN
            )
        ) from error
