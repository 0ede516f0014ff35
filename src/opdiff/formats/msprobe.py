"""msprobe's tensor dumps: dump.json lists each call's tensors, and .pt or .npy files hold them."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from opdiff.core.dtypes import BY_NAME
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import read_text
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.documents import checked
from opdiff.formats.dump import shape_fault
from opdiff.formats.loose import read_npy, stray

_INDEX, _TENSORS = "dump.json", "dump_tensor_data"
_A_SHAPE, _AN_EXTENT = Message("msprobe.a_shape"), Message("msprobe.an_extent")
_INPUT_KEYS = ("input", "input_args", "input_kwargs", "parameters")


def holds_run(folder: Path, names: Collection[str]) -> bool:
    # A dump configuration is often called dump.json too.
    return _INDEX in names and (_TENSORS in names or "construct.json" in names)


def read_run(folder: Path) -> Run:
    path = folder / _INDEX
    text = read_text(path)
    try:
        # Not orjson: the statistics beside each tensor can be NaN or Infinity.
        document = checked(json.loads(text), dict, Message("msprobe.the_file"))
        calls = checked(document.get("data"), dict, "data").items()
        records = [_record(folder, place, *call) for place, call in enumerate(calls)]
    except (ValueError, RecursionError, DamagedFile) as error:
        raise DamagedFile(Message("msprobe.damaged", path=path, error=error)) from error
    if document.get("task") == "statistics" and not (folder / _TENSORS).is_dir():
        raise OpdiffError(Message("msprobe.statistics", path=path))
    return Run(str(folder), [op for op in records if op.inputs or op.outputs], is_device=False)


def _record(folder: Path, place: int, name: str, call: object) -> OpRecord:
    parts = checked(call, dict, name)
    if "parameters_grad" in name.split("."):
        inputs, outputs = [], parts
    else:
        inputs = [parts[key] for key in _INPUT_KEYS if key in parts]
        outputs = parts.get("output", [])
    # Module.PATH.TYPE.forward.0, or Functional.TYPE.0.forward
    kind = "".join(name.split(".")[-3:-2])
    slots = (_slots(folder / _TENSORS, side) for side in (inputs, outputs))
    return OpRecord(name, kind, str(folder), place, next(slots), next(slots), exact_name=True)


def _slots(folder: Path, values: object) -> Slots:
    """Numbers and None take a slot too, so that slots match the numbers in file names."""
    return {
        slot: _tensor(folder, leaf)
        for slot, leaf in enumerate(_leaves(values))
        if isinstance(leaf, dict) and "shape" in leaf
    }


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, dict) and not isinstance(value.get("type"), str):
        for key in sorted(value):  # gradients are listed as they arrive, which varies
            yield from _leaves(value[key])
    else:
        yield value


def _tensor(folder: Path, entry: dict[str, Any]) -> Tensor | Unreadable:
    file = entry.get("data_name")
    if not isinstance(file, str) or not file.endswith((".pt", ".npy")):
        return Unreadable(Message("msprobe.not_saved"), damaged=False)
    if file.endswith(".npy"):
        return read_npy(folder, file)
    dtype = BY_NAME.get(str(entry.get("dtype")).removeprefix("torch."))
    if dtype is None or dtype.bits < 8 or dtype.kind == "opaque":
        return Unreadable(
            Message("msprobe.unknown_dtype", file=file, dtype=entry.get("dtype")), damaged=False
        )
    shape = tuple(checked(n, int, _AN_EXTENT) for n in checked(entry["shape"], list, _A_SHAPE))
    if fault := shape_fault(shape):
        return Unreadable(Message("msprobe.bad_shape", file=file, fault=fault, index=_INDEX))
    from opdiff.formats.torch_file import read_tensor  # zipfile is slow to import

    return stray(folder, file) or read_tensor(str(folder / file), dtype, shape)
