"""Single files of tensors: those that an index points to, and those of any name in a folder."""

import os
from collections.abc import Container, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.containers import read_dump
from opdiff.formats.dump import damaged

# Files that can hold several tensors. Each module has `read_tensors(path)`.
_BUNDLES = {
    ".pt": "torch_file",
    ".pth": "torch_file",
    ".safetensors": "safetensors_file",
    ".npz": "npz",
}
SUFFIXES = (".npy", ".bin", *_BUNDLES)


def is_bundle(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _BUNDLES and os.path.isfile(path)


def read_bundle(path: str, is_alone: bool, taken: Container[str] = ()) -> Iterator[OpRecord]:
    """An only tensor is named after its file. Others get their keys, behind it in a folder.

    Runtimes save the model's own names in an .npz file, so its keys stand alone unless `taken`.
    """
    stem, suffix = os.path.splitext(file := os.path.basename(path))
    try:
        tensors = import_module(f"opdiff.formats.{_BUNDLES[suffix.lower()]}").read_tensors(path)
        if not tensors:
            raise DamagedFile(Message("loose.no_tensor"))
    except OSError as error:
        tensors = {"": Unreadable(Message("core.unreadable", path=path, cause=error.strerror))}
    except DamagedFile as error:
        tensors = {"": Unreadable(damaged(file, error.message))}
    for key, tensor in tensors.items():
        name = stem if len(tensors) == 1 else key if is_alone else f"{stem}.{key}"
        if suffix.lower() == ".npz" and key and key not in taken and [*tensors] != ["arr_0"]:
            name = key
        yield OpRecord(name, "", path, 0, {}, {0: tensor})


def read_bin(path: str) -> OpRecord | None:
    """A .bin file with no header. It has no shape until it is paired."""
    if not path.lower().endswith(".bin") or not os.path.isfile(path):
        return None
    with suppress(DamagedFile):
        dump = read_dump(path)
        if any(isinstance(x, Tensor) for x in (*dump.inputs.values(), *dump.outputs.values())):
            return None
    raw = Unreadable(Message("loose.no_shape", path=path), damaged=False)
    return OpRecord(os.path.basename(path)[:-4], "", path, 0, {}, {0: raw})


def is_raw(record: OpRecord) -> bool:
    held = record.outputs.get(0)
    return isinstance(held, Unreadable) and getattr(held.reason, "code", "") == "loose.no_shape"


def is_loose(run: Run) -> bool:
    """Whether its files say nothing but a name: no type, no slot and no time."""
    return not (run.is_device or run.graph or run.framework) and all(
        not (x.timestamp or x.type or x.inputs) and [*x.outputs] == [0] for x in run.ops
    )


def stray(folder: Path, file: str) -> Unreadable | None:
    """An index may come from a stranger, so it can name only files in its own folder."""
    if any(character in file for character in "/\\\0") or Path(file).name != file:
        return Unreadable(Message("formats.not_in_folder", folder=folder, file=file))
    return None


def read_npy(folder: Path, file: str) -> Tensor | Unreadable:
    if refusal := stray(folder, file):
        return refusal
    try:
        dump = read_dump(str(folder / file))
    except DamagedFile as error:
        return Unreadable(error.message)
    return (
        dump.outputs[0]
        if dump.container == "npy"
        else Unreadable(Message("formats.not_npy", file=file))
    )
