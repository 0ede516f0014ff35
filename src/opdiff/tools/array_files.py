"""Saving a tensor as each type of file that `convert` offers, and naming the file."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from opdiff.compat.file_names import fits, safe_name
from opdiff.core import cancel
from opdiff.core.boxes import read_boxes
from opdiff.core.dtypes import Array
from opdiff.core.errors import import_extra
from opdiff.core.files import publishing, reserve
from opdiff.core.tensor import Tensor
from opdiff.core.view import region
from opdiff.formats import names, overflow_records
from opdiff.formats.npy_writing import write_header
from opdiff.tools.relayout import Relayout

_TEXT_ELEMENTS = 1 << 16


class FileType(NamedTuple):
    write: Callable[[Relayout, BinaryIO], None]
    ending: str  # of a tensor as stored
    converted_ending: str
    is_raw: bool = True  # it holds the array's bytes, so its size is known


def save(folder: Path, stem: str, plan: Relayout, file_type: str, is_converted: bool) -> Path:
    kind = TYPES[file_type]
    ending = (kind.converted_ending if is_converted else kind.ending).format(
        x="x".join(map(str, plan.shape)),
        _="_".join(map(str, plan.shape)),
        dtype=plan.source.tensor.dtype.decoded,
        layout=plan.layout,
    )

    def write(file: BinaryIO) -> None:
        if kind.is_raw:
            reserve(file, plan.nbytes)
        kind.write(plan, file)

    return save_with(folder, stem + ending, write)


def save_with(folder: Path, name: str, write: Callable[[BinaryIO], object]) -> Path:
    """`name` may hold a stranger's text. It stays one name, and mapping.csv lists a long one."""
    short = name = safe_name(name)
    encoded = name.encode("utf-8", "replace")
    if len(encoded) >= names.NAME_BYTES or not fits(name, names.NAME_BYTES - 1):
        import uuid

        short = uuid.uuid3(uuid.NAMESPACE_DNS, encoded.decode()).hex + os.path.splitext(name)[1]
    with publishing(folder / short) as draft:
        with draft.open("r+b") as file:
            write(file)
        if short != name:
            names.list_in_mapping(folder, short, name)
    return folder / short


def save_record(tensor: Tensor, slot: int, folder: Path) -> tuple[Path, overflow_records.Record]:
    import json

    record = overflow_records.read(tensor)
    text = json.dumps(record.fields, indent=4).encode()
    name = f"{os.path.basename(tensor.path)}.output.{slot}.json"
    return save_with(folder, name, lambda file: file.write(text)), record


def write_raw(plan: Relayout, file: BinaryIO) -> None:
    target, base = plan.target, file.tell()
    for starts, values in read_boxes(plan.source, target):
        if target.fold:
            file.write(target.pack(values).data)
            continue
        part = region(target.dims, starts, values.shape)
        if not target.is_plain:
            packing = target._replace(shape=values.shape, stored_shape=(-1,), dims=part.dims)
            values = packing.pack(values)
        for start, run in zip(part.runs, values.ravel().reshape(-1, part.run_length), strict=True):
            file.seek(base + (part.first + start) * values.itemsize)
            file.write(run.data)


def _write_npy(plan: Relayout, file: BinaryIO) -> None:
    write_header(file, plan.source.tensor.dtype, plan.shape)
    write_raw(plan, file)


def _whole(plan: Relayout) -> Array:
    write_raw(plan, buffer := io.BytesIO())
    return np.frombuffer(buffer.getbuffer(), plan.source.tensor.dtype.decoded).reshape(plan.shape)


def _write_pt(plan: Relayout, file: BinaryIO) -> None:
    torch = import_extra("torch", "torch")
    torch.save(torch.from_numpy(_whole(plan)), file)


def _write_text(plan: Relayout, file: BinaryIO) -> None:
    """A line for each row of the last axis, in the fewest digits that give the same values."""
    array = _whole(plan)
    file.write(f"# {array.dtype} {list(array.shape)} {plan.layout}\n".encode())
    flat = array.ravel().view(np.uint8) if array.dtype == bool else array.ravel()
    for start in range(0, flat.size, _TEXT_ELEMENTS):
        cancel.check()
        words = flat[start : start + _TEXT_ELEMENTS].astype(str)
        ends_row = np.arange(start + 1, start + 1 + words.size) % array.shape[-1] == 0
        file.write("".join(np.char.add(words, np.where(ends_row, "\n", " ")).tolist()).encode())


TYPES = {
    "npy": FileType(_write_npy, ".npy", ".{x}.npy"),
    "bin": FileType(write_raw, ".{_}.{dtype}.{layout}.bin", ".{_}.{dtype}.{layout}.bin"),
    "msnpy": FileType(_write_npy, ".{layout}.npy", ".{layout}.npy"),
    "pt": FileType(_write_pt, ".pt", ".{x}.pt"),
    "txt": FileType(_write_text, ".txt", ".{x}.txt", is_raw=False),
}
