"""A folder of dumps or arrays, as one run."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from opdiff.core.compact import NO_SLOTS, make, with_slot
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord, Run, mangle
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import device_ops, loose, names, statistics_csv, tree, unused
from opdiff.formats.containers import read_dump
from opdiff.formats.names import FileName, Kind, Listed

# Where a folder mixes kinds, that with the most operators is the run. Ties go to the first.
_KINDS: tuple[Kind, ...] = ("device", "mindspore", "simulator", "quant", "reference")
_BY_TIME = attrgetter("timestamp")


def holds_run(folder: str, files: Sequence[str]) -> bool:
    parsed = map(names.parse, files)
    if any(name and name.kind in _KINDS for name in parsed):
        return True
    if any(statistics_csv.list_files(folder, files)):
        return True
    if names.MAPPING not in files:
        return False
    listed, lost = list_files(folder, files)
    return bool(lost) or any(file.name.kind in _KINDS for file in listed)


def holds_loose(files: Iterable[str]) -> bool:
    return any(name[0] != "." and name.lower().endswith(loose.SUFFIXES) for name in files)


def find_dumps(root: PathLike) -> str | None:
    """A folder at or below `root` that holds tensors that are no plain reference."""
    for folder, files, _ in tree.walk(root):
        if any(name and name.kind != "reference" for name in map(names.parse, files)):
            return folder
    return None


def list_files(folder: str, files: Iterable[str]) -> tuple[list[Listed], list[OpRecord]]:
    """The files whose names say what they hold, and damage for those whose names are lost."""
    prefix = os.path.join(folder, "")
    listed, strays, lost = [], [], []
    for file in files:
        if name := names.parse(file):
            listed.append(make(Listed, (name.timestamp, prefix + file, name)))
        else:
            strays.append(file)
    cause: str = Message("formats.name_not_mapped", mapping=names.MAPPING)
    try:
        mapping = names.read_mapping(folder)
    except OpdiffError as error:
        mapping, cause = {}, error.message
    for file in sorted(strays):
        if name := names.parse(mapping.get(file, "")):
            listed.append(Listed(name.timestamp, prefix + file, name))
        elif names.looks_hashed(file) and not mapping.get(file, "").endswith(".csv"):
            damage = Message("formats.hashed_name", file=file, cause=cause)
            lost.append(OpRecord(file, "", prefix + file, 0, {}, {}, damage=damage))
    return sorted(listed), lost


def read_folder(folder: str, files: Sequence[str], merge_slices: bool) -> Run:
    listed, lost = list_files(folder, files)
    counts = Counter(map(attrgetter("name.kind"), listed))
    may_have_tables = not counts["device"] and len(listed) < len(files)
    if may_have_tables and (tables := list(statistics_csv.list_files(folder, files))):
        return statistics_csv.read_run(folder, tables)
    kinds = [kind for kind in _KINDS if counts[kind]] or ["device"]
    kind = kinds[0]
    if len(kinds) > 1:
        kind = max(kinds, key=lambda k: len({f.name.op for f in listed if f.name.kind == k}))
    notes: list[str] = [
        Message(
            "formats.left_out",
            folder=folder,
            kind=Message(f"file_kind.{other}"),
            count=counts[other],
        )
        for other in kinds
        if other != kind
    ]
    if counts["overflow"]:
        notes.append(Message("formats.overflow_records", folder=folder))
    chosen = [file for file in listed if file.name.kind == kind]
    ops = read_ops(kind, chosen, merge_slices)
    notes += unused.notes(files, listed, chosen, ops)
    return run_of(folder, kind, [*lost, *ops], tuple(notes))


def read_loose(folder: str, files: Sequence[str]) -> Run | None:
    """Files of any names. Each tensor is the output of an operator of that name."""
    ops: dict[str, OpRecord] = {}
    visible = sorted((name for name in files if name[0] != "."), key=tree.numeric_order)
    # These two give way to other files of the same name.
    for file in sorted(visible, key=lambda name: name.lower().endswith((".npz", ".bin"))):
        path, found = os.path.join(folder, file), list[OpRecord]()
        if file.lower().endswith(".npy"):
            found += _array_ops([Listed(0, path, FileName("reference", file[:-4], 0))])
        elif loose.is_bundle(path):
            found += loose.read_bundle(path, is_alone=False, taken=ops)
        elif (raw := loose.read_bin(path)) and raw.name not in ops:
            found.append(raw)
        for op in found:
            if (known := ops.setdefault(op.name, op)) is not op:
                raise OpdiffError(
                    Message("loose.twice", first=known.path, second=path, name=op.name)
                )
    return run_of(folder, "reference", list(_told_apart(ops))) if ops else None


def read_ops(kind: Kind, files: list[Listed], merge_slices: bool) -> list[OpRecord]:
    """`files` are of one kind, oldest first."""
    ops = device_ops.read_ops(files, merge_slices) if kind == "device" else _array_ops(files)
    return sorted(ops, key=_BY_TIME)


def run_of(path: str, kind: Kind, ops: list[OpRecord], notes: tuple[str, ...] = ()) -> Run:
    is_device = kind in ("device", "mindspore")
    return Run(path, ops, is_device, is_quantised=kind == "quant", notes=notes)


def _array_ops(files: list[Listed]) -> Iterable[OpRecord]:
    """Operators from files of one tensor each."""
    newest = {(file.name.op, file.name.is_input, file.name.slot): file for file in files}
    ops: dict[str, OpRecord] = {}
    for timestamp, path, name in sorted(newest.values(), key=attrgetter("name.slot")):
        try:
            tensor = read_dump(path).outputs.get(0) or Unreadable(
                Message("formats.no_output", path=path)
            )
        except DamagedFile as error:
            tensor = Unreadable(error.message)
        if name.layout != "ND" and isinstance(tensor, Tensor):
            tensor = tensor._replace(layout=name.layout)
        op = ops.get(name.op)
        inputs, outputs = (op.inputs, op.outputs) if op else (NO_SLOTS, NO_SLOTS)
        if name.is_input:
            inputs = with_slot(inputs, name.slot, tensor)
        else:
            outputs = with_slot(outputs, name.slot, tensor)
        ops[name.op] = (
            op._replace(inputs=inputs, outputs=outputs)
            if op
            else OpRecord(name.op, name.type, path, timestamp, inputs, outputs)
        )
    return _told_apart(ops)


def _told_apart(ops: dict[str, OpRecord]) -> Iterable[OpRecord]:
    """Beside "a_b", the name "a.b" cannot be a spelling of the same operator."""
    dotted = [name for name in ops if "." in name or " " in name]
    spellings = Counter(map(mangle, dotted))
    for dotted_name in dotted:
        if mangle(dotted_name) in ops or spellings[mangle(dotted_name)] > 1:
            ops[dotted_name] = ops[dotted_name]._replace(exact_name=True)
    return ops.values()
