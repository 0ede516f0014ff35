"""The rules of acl.json's "dump" object. The runtime rejects a file that breaks one."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from opdiff.core.errors import nearest
from opdiff.core.graph import CONSTANT_TYPES, INPUT_TYPES, Graph
from opdiff.core.messages import Message, sentences
from opdiff.formats import acl_config

Settings = Mapping[str, Any]

_PATH_BYTES = 512
_BLACKLIST_LENGTH = 100
_SUGGESTIONS = 20  # each costs a pass over the graph's names
_CRASHES = ("aic_err_brief_dump", "aic_err_norm_dump", "aic_err_detail_dump", "lite_exception")
_CHOICES = {
    "dump_mode": acl_config.MODES,
    "dump_op_switch": ("on", "off"),
    "dump_debug": ("on", "off"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("op", "kernel", "all"),
    "dump_scene": (*_CRASHES, "watcher"),
    "dump_kernel_data": ("all", "printf", "tensor", "assert", "timestamp"),  # joined by commas
    "dump_stats": ("Max", "Min", "Avg", "Nan", "Negative Inf", "Positive Inf", "L2norm"),  # a list
}
_DEFAULTS = {"dump_mode": "output", "dump_data": "tensor", "dump_level": "all"}
_BLACKLISTS = ("optype_blacklist", "opname_blacklist")


class _Objects(NamedTuple):
    """A list of objects with these keys."""

    kinds: Mapping[str, Any]


# What each key holds: a string, a list of strings, or a list of objects.
_ENTRY = {
    "model_name": str,
    "layer": list,
    "watcher_nodes": list,
    "opname_range": _Objects({"begin": str, "end": str}),
    **dict.fromkeys(_BLACKLISTS, _Objects({"name": str, "pos": list})),
}
_DUMP = {
    **dict.fromkeys((*_CHOICES, "dump_path", "dump_step"), str),
    "dump_stats": list,
    "dump_list": _Objects(_ENTRY),
}


class Remark(NamedTuple):
    is_fault: bool  # otherwise advice, or something that only the device can settle
    text: str


def fault(text: str) -> Remark:
    return Remark(True, text)


def advice(text: str) -> Remark:
    return Remark(False, text)


def check_acl(document: Settings, graph: Graph | None) -> Iterator[Remark]:
    if not isinstance(document["dump"], dict):
        yield fault(Message("dump_config.dump_not_object"))
        return
    yield from _unknown_keys(document["dump"], _DUMP)
    dump = _DEFAULTS | document["dump"]
    # The rules below are stated in terms of values that can be read.
    if mistakes := [*_wrong_kinds(dump, _DUMP)] or [*_wrong_choices(dump)]:
        yield from map(fault, mistakes)
        return
    switches = [key for key in ("dump_debug", "dump_op_switch") if dump.get(key) == "on"]
    purposes = [*switches, *({"dump_scene"} & dump.keys())]
    if len(purposes) > 1:
        yield fault(Message("dump_config.exclusive", keys=purposes))
    if dump.get("dump_scene") in _CRASHES:
        yield advice(Message("dump_config.crashes_only"))
        return
    yield from check_path("dump_path", dump.get("dump_path"))
    if "dump_debug" in switches:
        yield advice(Message("dump_config.overflow_only"))
    else:
        yield from _check_operator_dump(dump, graph)


def _check_operator_dump(dump: Settings, graph: Graph | None) -> Iterator[Remark]:
    if dump.get("dump_step") and not acl_config.steps_are_valid(dump["dump_step"]):
        yield fault(
            Message("dump_config.steps", steps=dump["dump_step"], most=acl_config.MOST_STEPS)
        )
    if "dump_stats" in dump:
        yield from _needs(dump, "dump_stats", "dump_data", "stats")
        yield from _filled(dump, "dump_stats")
    if dump["dump_data"] == "stats":
        yield advice(Message("dump_config.stats"))
    if dump.get("dump_scene") == "watcher":
        yield from _needs(dump, "dump_scene", "dump_mode", "output")
    elif dump["dump_mode"] != "all":
        yield advice(Message("dump_config.one_side", mode=dump["dump_mode"]))
    entries = dump.get("dump_list", [])
    if not entries and dump.get("dump_op_switch") != "on":
        yield fault(Message("dump_config.list_empty", name=graph.name if graph else "NAME"))
    # Of several models, the graph can speak only for its own.
    has_own = any(graph and entry.get("model_name") == graph.name for entry in entries)
    for entry in entries:
        is_other = has_own and graph and entry.get("model_name", graph.name) != graph.name
        yield from _check_filters(entry, dump)
        yield from _check_model(entry, dump, None if is_other else graph)


def _check_filters(entry: Settings, dump: Settings) -> Iterator[Remark]:
    for key in filter(entry.get, (*_BLACKLISTS, "opname_range")):
        yield from _needs(dump, key, "dump_level", "op")
        if key in _BLACKLISTS and len(entry[key]) > _BLACKLIST_LENGTH:
            yield fault(Message("dump_config.long_list", key=key, most=_BLACKLIST_LENGTH))
    for ends in entry.get("opname_range", ()):
        yield from _filled(ends, "begin", "end")
    if entry.get("opname_range"):
        yield from _filled(entry, "model_name")
    if dump.get("dump_scene") == "watcher":
        yield from _filled(entry, "watcher_nodes")
    elif entry.get("watcher_nodes"):
        yield from _needs(dump, "watcher_nodes", "dump_scene", "watcher")


def _check_model(entry: Settings, dump: Settings, graph: Graph | None) -> Iterator[Remark]:
    name, layers = entry.get("model_name"), entry.get("layer")
    right = f'"{graph.name}"' if graph else Message("dump_config.outermost_name")
    is_read = dump.get("dump_op_switch") != "on"  # single operators belong to no model
    if dump.get("dump_scene") == "watcher":
        if name is not None:
            yield fault(Message("dump_config.watched_model"))
    elif name is None:
        yield advice(Message("dump_config.no_model_name", right=right))
    elif not name:
        yield Remark(is_read, Message("dump_config.bad_model_name", right=right))
    elif graph and name not in (graph.name, *graph.graph_names):
        yield fault(Message("dump_config.other_model_name", name=name, right=right))
    elif not graph and re.search(r"[/\\]|\.(om|onnx|pb|json)$", name):
        yield fault(Message("dump_config.file_as_name", name=name, right=right))
    if layers == []:
        yield Remark(is_read, Message("dump_config.layer_empty"))
    elif layers and graph:
        yield from _check_layers([*layers, *entry.get("watcher_nodes", ())], graph)
    elif layers:
        yield advice(Message("dump_config.layers_unchecked"))


def _check_layers(layers: list[str], graph: Graph) -> Iterator[Remark]:
    """The runtime looks for each in an operator's own name, and in its original names."""
    found = defaultdict(list)
    for op in graph.ops.values():
        for name in {op.name, *op.original_names}:
            found[name].append(op)
    listed, unknown = {op.name for name in layers for op in found.get(name, ())}, 0
    for name in dict.fromkeys(layers):
        if name not in found:
            unknown += 1
            hint = nearest(name, found) if unknown <= _SUGGESTIONS else ""
            yield fault(sentences(Message("dump_config.unknown_layer", name=name), hint))
        elif not any(map(acl_config.runs_on_device, found[name])):
            op = found[name][0]
            consumers = graph.consumers[op.name]
            if op.type in INPUT_TYPES and consumers and listed.isdisjoint(consumers):
                yield fault(Message("dump_config.needs_consumer", name=name, consumer=consumers[0]))
            elif op.type in CONSTANT_TYPES:
                yield advice(Message("dump_config.constant", name=name, type=op.type))


def check_path(key: str, path: object) -> Iterator[Remark]:
    if not isinstance(path, str) or not path:
        yield fault(Message("dump_config.no_path", key=key))
    elif len(path.encode(errors="replace")) > _PATH_BYTES:
        yield fault(Message("dump_config.long_path", key=key, path_length=_PATH_BYTES))
    elif (path.startswith("~") or "$" in path) and not os.path.isdir(path):
        yield fault(Message("dump_config.unexpanded", key=key, path=path))
    elif key == "dump_path" and not re.match(r"\d+(\.\d+){3}:.", path):  # a folder on another host
        if not os.path.isabs(path):
            yield advice(Message("dump_config.from_process", key=key, path=path))
        if not os.path.isdir(path):
            yield advice(Message("dump_config.no_folder", path=path))


def _needs(dump: Settings, key: str, other: str, value: str) -> Iterator[Remark]:
    if dump.get(other) != value:
        yield fault(Message("dump_config.needs", key=key, other=other, value=value))


def _filled(settings: Settings, *keys: str) -> Iterator[Remark]:
    for key in keys:
        if not settings.get(key):
            yield fault(Message("dump_config.unfilled", key=key))


def _wrong_kinds(settings: Settings, kinds: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        kind = kinds.get(key)
        if kind is str and not isinstance(value, str):
            choices = _CHOICES.get(key)
            yield _no_choice(key, value) if choices else Message("dump_config.not_text", key=key)
        elif kind is list and not _is_list_of(str, value):
            yield Message("dump_config.not_names", key=key)
        elif isinstance(kind, _Objects) and not _is_list_of(dict, value):
            yield Message("dump_config.not_objects", key=key, inner=next(iter(kind.kinds)))
        elif isinstance(kind, _Objects):
            for each in value:
                yield from _wrong_kinds(each, kind.kinds)


def _wrong_choices(dump: Settings) -> Iterator[str]:
    for key in (key for key in dump if key in _CHOICES):
        given = dump[key].split(",") if key == "dump_kernel_data" else dump[key]
        for value in [given] if isinstance(given, str) else given:
            if value not in _CHOICES[key]:
                yield _no_choice(key, value)


def _no_choice(key: str, value: object) -> str:
    choices = [f'"{choice}"' for choice in _CHOICES[key]]
    return Message("dump_config.no_choice", key=key, value=repr(value), choices=choices)


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, kind) for each in value)


def _unknown_keys(settings: Settings, kinds: Mapping[str, Any]) -> Iterator[Remark]:
    for key, value in settings.items():
        if key not in kinds:
            yield _unknown_key(key, kinds)
        elif isinstance(kinds[key], _Objects) and _is_list_of(dict, value):
            for each in value:
                yield from _unknown_keys(each, kinds[key].kinds)


def _unknown_key(key: str, known: Collection[str]) -> Remark:
    # Newer releases add keys, so only a near miss is surely a mistake.
    misspelt = get_close_matches(key.strip().lower(), known, n=1, cutoff=0.85)
    hint = Message("dump_config.misspelt", key=misspelt[0]) if misspelt else ""
    return Remark(bool(misspelt), sentences(Message("dump_config.unknown_key", key=key), hint))
