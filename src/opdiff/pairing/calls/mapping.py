"""What the user says about names: `--rename`, and msprobe's mapping files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opdiff.core.calls import parsed_name
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import OpRecord
from opdiff.formats.name_map import NameMap, read_name_map
from opdiff.pairing.calls import paths
from opdiff.pairing.calls.records import call_of, recorded_module
from opdiff.pairing.renaming import renamer


def as_told(
    records: Sequence[OpRecord], options: Options
) -> tuple[Sequence[OpRecord], Mapping[str, str], list[str]]:
    """The records under the reference's paths, the calls that are paired by name, and notes."""
    if not (options.rename or options.name_map):
        return records, {}, []
    table = read_name_map(options.name_map) if options.name_map else NameMap({}, {}, {})
    rename, modules = renamer(options.rename), paths.modules(records)

    def path_of(record: OpRecord) -> str:
        own = paths.path_of(record)
        if (name := rename(record.name)) != record.name:
            return recorded_module(name) or parsed_name(name)[0] or own
        if module := parsed_name(table.calls.get(record.name, ""))[0]:
            return module
        return _by_parts(own, record.type, table.parts) or _by_classes(own, modules, table.children)

    told = [
        x if call_of(x).module is not None else _function(x, rename(x.name))
        for x in paths.with_paths(records, path_of)
    ]
    is_used = any(x.name in table.calls for x in records) or told != list(records)
    return told, table.calls, [] if is_used else [Message("renaming.no_effect")]


def _function(record: OpRecord, name: str) -> OpRecord:
    return record if name == record.name else record._replace(type=parsed_name(name)[1])


def _by_parts(path: str, kind: str, parts: Mapping[str, str]) -> str | None:
    """A whole `path.Class`, or else the first place of each listed part."""
    name = before = f"{path}.{kind}"
    if name in parts:
        return parts[name].rpartition(".")[0]
    for old, new in parts.items():
        name = name.replace(old, new, 1)
    return None if name == before else name.rpartition(".")[0]


def _by_classes(
    path: str, modules: paths.Modules, children: Mapping[str, Mapping[str, str]]
) -> str:
    """A child's name can have several parts. msprobe calls the model itself TopLayer."""
    words, found, at, names = path.split("."), [], 0, children.get("TopLayer", {})
    while at < len(words):
        ends = range(len(words), at, -1)
        end = next((end for end in ends if ".".join(words[at:end]) in names), at + 1)
        found.append(names.get(child := ".".join(words[at:end]), child))
        parent, at = modules.get(".".join(words[:end])), end
        names = children.get(parent.type, {}) if parent else {}
    return ".".join(found)
