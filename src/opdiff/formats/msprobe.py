"""msprobe's dumps: dump.json has each call's statistics, and may name .pt or .npy files."""

import json
import re
from collections.abc import Collection, Iterator
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from opdiff.core import limits
from opdiff.core.calls import CallRecord, Scalar, parsed_name
from opdiff.core.dtypes import BY_NAME, DType
from opdiff.core.errors import DamagedFile
from opdiff.core.files import read_text
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.npu_conventions import NPU_CONVENTIONS
from opdiff.core.run import OpRecord, Run
from opdiff.core.summaries import Summary, no_values
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import msprobe_structure as structure
from opdiff.formats.documents import checked
from opdiff.formats.dump import shape_fault
from opdiff.formats.loose import read_npy, stray
from opdiff.formats.msprobe_order import is_reordered

INDEX, _TENSORS = "dump.json", "dump_tensor_data"
_SCALARS = (bool, int, float, str)
_HEAD = re.compile(rb'"dump_data_dir"|"data"\s*:\s*\{\s*"[^"]+\.(?:forward|backward|parameters)')
_NO_KEYWORDS: dict[int, str] = {}  # shared, as a dump may have a million calls
_HEAD_BYTES = 1 << 13
_SEED_OUTPUTS = {
    kind.partition(".")[2]: row.seed_outputs
    for kind, row in NPU_CONVENTIONS.items()
    if row.seed_outputs
}


def holds_run(folder: Path, names: Collection[str]) -> bool:
    if INDEX not in names:
        return False
    return _TENSORS in names or structure.CONSTRUCT in names or is_index(folder / INDEX)


def is_index(path: Path) -> bool:
    """A dump configuration is often called dump.json too."""
    try:
        with path.open("rb") as file:
            return _HEAD.search(file.read(_HEAD_BYTES)) is not None
    except OSError:
        return False


def read_run(folder: Path, index: str = INDEX) -> Run:
    path = folder / index
    text = read_text(path, limits.GRAPH_BYTES)
    try:
        # Not orjson: statistics can be NaN or Infinity.
        document = json.loads(text, object_hook=partial(_leaf, str(path), folder / _TENSORS))
        del text
        calls = checked(
            checked(document, dict, Message("msprobe.the_file")).get("data"), dict, "data"
        )
        parents, sources = structure.parents(folder), structure.sources(folder)
        records = [
            _record(str(folder), place, name, call, parents.get(name), sources.get(name))
            for place, (name, call) in enumerate(calls.items())
        ]
    except (ValueError, TypeError, OverflowError, RecursionError, DamagedFile) as error:
        raise DamagedFile(Message("msprobe.damaged", path=path, error=error)) from error
    is_sorted = next(iter(document)) == "data" and len(calls) > 2 and list(calls) == sorted(calls)
    if is_sorted or is_reordered(records, calls):
        raise DamagedFile(Message("msprobe.reordered", path=path))
    framework = "mindspore" if document.get("framework") == "mindspore" else "pytorch"
    records = list(_without_seeds(records))
    return Run(str(folder), structure.with_backward_parents(records), False, framework=framework)


def _record(
    path: str, place: int, name: str, entry: object, parent: str | None, source: str | None
) -> OpRecord:
    parts = checked(entry, dict, name)
    module, kind, phase = parsed_name(name)
    inputs: list[object] = []
    outputs: list[object] = []
    arguments: dict[str, Scalar] = {}
    keywords: dict[int, str] = {}
    first_weight = None
    _flatten(parts if phase == "parameters_grad" else parts.get("output", ()), outputs)
    if phase != "parameters_grad":
        given = parts.get("input_args") or parts.get("input") or []
        named = checked(parts.get("input_kwargs") or {}, dict, "input_kwargs")
        for key, value in (*enumerate(given), *sorted(named.items())):
            first = len(inputs)
            _flatten(value, inputs)
            if type(key) is str and isinstance(value, Tensor):
                keywords[first] = key
            if isinstance(value, _SCALARS):
                arguments[str(key)] = value
        if weights := parts.get("parameters"):
            first_weight = len(inputs)
            _flatten(weights, inputs)
    call = CallRecord(module, phase, arguments, first_weight, (), keywords or _NO_KEYWORDS)
    slots = _slots(inputs), _slots(outputs)
    return OpRecord(name, kind, path, place, *slots, True, call=call, parent=parent, source=source)


def _without_seeds(records: list[OpRecord]) -> Iterator[OpRecord]:
    """Leaves out dropout's seed and offset, which differ between identical runs.

    They go from the call that made them, and from the modules that return its results.
    """
    slots: tuple[int, ...] = ()
    made = None
    for record in records:
        if record.type in _SEED_OUTPUTS and record.call and record.call.phase == "forward":
            slots, made = _SEED_OUTPUTS[record.type], _summaries(record)
        if made and _summaries(record) == made:
            kept = {slot: x for slot, x in record.outputs.items() if slot not in slots}
            record = record._replace(outputs=kept)
        yield record


def _summaries(record: OpRecord) -> list[Summary | None]:
    return [x.summary for x in record.outputs.values() if isinstance(x, Tensor)]


def _flatten(value: object, leaves: list[object]) -> None:
    if type(value) is list:
        for item in value:
            _flatten(item, leaves)
    elif type(value) is dict:
        for key in sorted(value):  # gradients are listed as they arrive, which varies
            _flatten(value[key], leaves)
    else:
        leaves.append(value)


def _slots(leaves: list[object]) -> dict[int, Tensor | Unreadable]:
    """Numbers and None take a slot too, so that slots match the numbers in file names."""
    return {slot: x for slot, x in enumerate(leaves) if isinstance(x, (Tensor, Unreadable))}


def _leaf(path: str, files: Path, entry: dict[str, Any]) -> object:
    """Each JSON object passes here. One that describes a value is replaced by that value."""
    kind = entry.get("type")
    if type(kind) is not str:
        return entry
    if "shape" not in entry:
        _figure(value := entry.get("value"))
        return value if isinstance(value, _SCALARS) and kind != "torch.device" else None
    get = entry.get
    top, low, mean, norm, checksum = get("Max"), get("Min"), get("Mean"), get("Norm"), get("md5")
    if not type(top) is type(low) is type(mean) is type(norm) is float:
        top, low, mean, norm = map(_figure, (top, low, mean, norm))
    summary = Summary(top, low, mean, norm, checksum if type(checksum) is str else None)
    dtype, shape = _dtype(str(get("dtype"))), _shape(*entry["shape"])
    if dtype is None:
        return Unreadable(Message("msprobe.unknown_dtype", dtype=get("dtype")), damaged=False)
    if isinstance(shape, Unreadable):
        return shape
    if type(file := get("data_name")) is str and file.endswith((".pt", ".npy")):
        saved = _saved(files, file, dtype, shape)
        return saved._replace(summary=summary) if isinstance(saved, Tensor) else saved
    if 0 in shape:  # it has no statistics, and needs none
        return Tensor(path, 0, dtype, shape, fetch=no_values, summary=Summary(0.0, 0.0, 0.0, 0.0))
    if summary.max is None and not summary.checksum:
        return Unreadable(Message("msprobe.not_saved"), damaged=False)
    return Tensor(path, 0, dtype, shape, fetch=no_values, summary=summary)


def _figure(value: object) -> float | None:
    """Raises OverflowError for an integer that no tensor can hold."""
    return float(value) if isinstance(value, (int, float)) else None


@cache
def _dtype(name: str) -> DType | None:
    dtype = BY_NAME.get(name.removeprefix("torch.").lower())
    return dtype if dtype and dtype.bits >= 8 and dtype.kind != "opaque" else None


@lru_cache(maxsize=4096, typed=True)
def _shape(*extents: int) -> Shape | Unreadable:
    for extent in extents:
        checked(extent, int, Message("msprobe.an_extent"))
    if fault := shape_fault(extents):
        return Unreadable(Message("msprobe.bad_shape", fault=fault, index=INDEX))
    return extents


def _saved(folder: Path, file: str, dtype: DType, shape: Shape) -> Tensor | Unreadable:
    if file.endswith(".npy"):
        return read_npy(folder, file)
    from opdiff.formats.torch_file import read_tensor  # zipfile is slow to import

    return stray(folder, file) or read_tensor(str(folder / file), dtype, shape)
