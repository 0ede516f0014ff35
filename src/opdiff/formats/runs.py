"""Finding runs on disk and reading them. Only headers are read; tensors stay in their files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run
from opdiff.formats import containers, device_ops, loose, names, statistics_csv, tree
from opdiff.formats import folder as plain

# Folders that describe themselves. Each module has `holds_run(folder, names)` and
# `read_run(folder)`, and is imported only for a folder with an entry that begins as given here.
_INDEXED_KINDS = {
    "manifest": "opdiff_manifest.json",
    "tf_debug_dump": "_tfdbg_device_",
    "msprobe": "dump.json",
}


def read_run(path: PathLike, merge_slices: bool = True) -> Run:
    """The run in a file, in a folder, or in the only run folder below it."""
    path = os.fspath(path)
    if os.path.isfile(path):
        folder, file = os.path.split(path)
        if file.lower().endswith(".json"):
            from opdiff.formats import msprobe

            if msprobe.is_index(Path(path)):
                return replace(msprobe.read_run(Path(folder), file), path=path)
        if tables := list(statistics_csv.list_files(folder, [file])):
            return statistics_csv.read_run(path, tables)
        if advice := containers.other_file(path):
            raise OpdiffError(advice)
        return _read_single(path)
    files, folders = tree.list_folder(path)
    if kind := _indexed_kind(path, files + folders):
        return kind.read_run(Path(path))
    if plain.holds_run(path, files):
        return plain.read_folder(path, files, merge_slices)
    return _read_below(path, files, merge_slices)


def find_runs(root: PathLike, most: int | None = None) -> list[Path]:
    """Every run folder at or below `root`, with numbers in numeric order.

    Folders of files of any names count only if there is no other run, and `root` is not one.
    """
    runs, others = list[Path](), list[Path]()
    for path, files, folders in tree.walk(root):
        if _indexed_kind(path, files + folders):
            folders.clear()  # they are parts of this run
        elif not plain.holds_run(path, files):
            others += [Path(path)] if not runs and plain.holds_loose(files) else []
            continue
        runs.append(Path(path))
        if len(runs) == most:
            break
    return runs or ([] if Path(root) in others else others[:most])


def _indexed_kind(path: str, entries: list[str]) -> ModuleType | None:
    listing = "\0".join(["", *entries])
    for name, mark in _INDEXED_KINDS.items():
        if f"\0{mark}" in listing:
            module = import_module(f"opdiff.formats.{name}")
            if module.holds_run(Path(path), entries):
                return module
    return None


def read_file(path: PathLike) -> OpRecord:
    """One dump or .npy file of any name."""
    return read_records(path)[0]


def read_records(path: PathLike) -> Sequence[OpRecord]:
    """What one file holds: an operator's dump, or tensors by name."""
    if not os.path.isfile(path):
        raise OpdiffError(Message("formats.not_a_file", path=path))
    return _read_single(os.fspath(path)).ops


def _read_single(path: str) -> Run:
    if loose.is_bundle(path):
        return Run(path, list(loose.read_bundle(path, is_alone=True)), is_device=False)
    if raw := loose.read_bin(path):
        return Run(path, [raw], is_device=False)
    file_name = names.real_name(path)
    name = names.parse(file_name)
    if name and name.kind not in ("device", "overflow"):
        file = names.Listed(name.timestamp, path, name)
        return plain.run_of(path, name.kind, plain.read_ops(name.kind, [file], False))
    unnamed = names.FileName("device", file_name.removesuffix(".npy"), 0, stream=0)
    _, op, dump = device_ops.read_op(
        names.Listed((name or unnamed).timestamp, path, name or unnamed)
    )
    if not name and dump and dump.op_name:
        op = op._replace(name=dump.op_name, exact_name=True)
    return Run(path, [op], is_device=dump.container != "npy" if dump else bool(name))


def _read_below(root: str, files: list[str], merge_slices: bool) -> Run:
    runs = find_runs(root)
    if len(runs) > 1:
        raise OpdiffError(
            Message(
                "formats.several_runs", folder=root, count=len(runs), choices=tree.choices(runs)
            )
        )
    if runs:
        return read_run(runs[0], merge_slices)
    if run := plain.read_loose(root, files):
        return run
    raise OpdiffError(Message("formats.no_dumps", folder=root))
