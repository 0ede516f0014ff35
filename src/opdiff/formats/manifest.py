"""A recording: .npy files, and a manifest of their true names and dataflow.

Every later release must open these. Adding a key needs no new version; changing one does.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from opdiff.core import stored_messages
from opdiff.core.dtypes import BY_NAME, DType
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles, OpRecord, Run, Slots
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import calls
from opdiff.formats.documents import checked, read_json
from opdiff.formats.loose import read_npy

NAME = "opdiff_manifest.json"
VERSION = 1


def holds_run(folder: Path, names: Collection[str]) -> bool:
    return NAME in names


def read_run(folder: Path) -> Run:
    path = folder / NAME
    document = read_json(path)
    try:
        version = checked(checked(document, dict, NAME).get("version"), int, "version")
        if version > VERSION:
            raise OpdiffError(Message("manifest.newer", path=path, version=version, most=VERSION))
        return _run(folder, document)
    except DamagedFile as error:
        raise DamagedFile(Message("manifest.damaged", path=path, error=error)) from error


def read_model(folder: Path) -> ModelFiles | None:
    """Without opening any tensor's file."""
    return _model_files(folder, checked(read_json(folder / NAME), dict, NAME).get("model_files"))


def encode(ops: list[dict[str, Any]], **facts: object) -> bytes:
    """One operator a line, so that grep finds a name's files."""
    head = orjson.dumps({"version": VERSION, **facts})[:-1]
    return b'%s,"ops":[\n%s\n]}\n' % (head, b",\n".join(map(orjson.dumps, ops)))


def _run(folder: Path, document: dict[str, Any]) -> Run:
    opened: dict[str, Tensor | Unreadable] = {}  # an input is usually its producer's file
    said = stored_messages.restored({"": checked(document.get("messages", {}), dict, "messages")})[
        ""
    ]
    records, ops = [], {}
    for position, entry in enumerate(checked(document.get("ops"), list, "ops")):
        name = checked(checked(entry, dict, "ops[]").get("name"), str, "ops[].name")
        if name in ops:
            raise DamagedFile(Message("manifest.twice", name=name))
        kind = checked(entry.get("type", ""), str, f"{name}.type")
        inputs, outputs = (
            _slots(folder, checked(entry.get(key, []), list, f"{name}.{key}"), opened, said)
            for key in ("inputs", "outputs")
        )
        parent, source = (
            checked(entry.get(key, ""), str, f"{name}.{key}") or None
            for key in ("parent", "source")
        )
        if inputs or outputs:
            record = OpRecord(name, kind, str(folder), position, inputs, outputs, True)
            records.append(record._replace(parent=parent, source=source))
        producers = checked(entry.get("producers", []), list, f"{name}.producers")
        infos = (TensorInfo(),) * (max(outputs, default=-1) + 1)
        attrs = checked(entry.get("attrs", {}), dict, f"{name}.attrs")
        ops[name] = Op(name, kind, position, tuple(map(_port, producers)), infos, attrs=attrs)
    framework = checked(document.get("framework", ""), str, "framework")
    if framework == calls.FRAMEWORK and not any(record.parent for record in records):
        parents = calls.implied_parents(ops)
        records = [record._replace(parent=parents.get(record.name)) for record in records]
    model = checked(document.get("model", ""), str, "model")
    notes = checked(document.get("notes", []), list, "notes")
    has_dataflow = any(op.inputs for op in ops.values())
    return Run(
        str(folder),
        records,
        is_device=False,
        graph=Graph(model, ops, path=str(folder / NAME)) if has_dataflow else None,
        inputs_from_device=document.get("inputs_from_device") is True,
        notes=tuple(said.get(checked(note, str, "notes"), note) for note in notes),
        model=_model_files(folder, document.get("model_files")),
        framework=framework,
    )


def _model_files(folder: Path, entry: object) -> ModelFiles | None:
    def place(path: str) -> str:
        return os.path.normpath(folder.resolve() / path)

    match entry:
        case None:
            return None
        case {"path": str(path), "weights": str() | None as weights, "checksums": dict(sums)} if (
            sums
        ):
            checksums = {place(file): str(value) for file, value in sums.items()}
            return ModelFiles(place(path), weights and place(weights), checksums)
    raise DamagedFile(Message("manifest.bad_model_files"))


def _port(entry: object) -> Port:
    match entry:
        case [str(op), int(slot)] if slot >= 0:
            return Port(op, slot)
    raise DamagedFile(Message("manifest.producer"))


def _slots(
    folder: Path,
    entries: list[Any],
    opened: dict[str, Tensor | Unreadable],
    said: Mapping[str, str],
) -> Slots:
    slots: dict[int, Tensor | Unreadable] = {}
    for slot, entry in enumerate(entries):
        match entry:
            case None:
                pass
            case {"file": str(file)}:
                if file not in opened:
                    opened[file] = _narrowed(read_npy(folder, file), entry.get("dtype"))
                slots[slot] = opened[file]
            case {"unusable": str(reason)}:
                slots[slot] = Unreadable(
                    said.get(reason, reason), damaged=entry.get("damaged") is True
                )
            case _:
                raise DamagedFile(Message("manifest.tensor"))
    return slots


def _narrowed(stored: Tensor | Unreadable, dtype_name: object) -> Tensor | Unreadable:
    """A type that .npy cannot name is stored widened. Tolerances need the true one."""
    dtype = BY_NAME.get(str(dtype_name))
    if isinstance(stored, Unreadable) or dtype is None or dtype.decoded != stored.dtype.name:
        return stored
    if dtype is stored.dtype:  # so its parts are read from the file
        return stored
    return Tensor(stored.path, 0, dtype, stored.shape, fetch=partial(_encoded, stored, dtype))


def _encoded(stored: Tensor, dtype: DType) -> bytes:
    return dtype.encode(stored.read()).tobytes()
