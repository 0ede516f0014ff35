"""What is wrong with a dump configuration. A device ignores a faulty one almost silently."""

from __future__ import annotations

import configparser
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from opdiff.core import limits
from opdiff.core.errors import nearest
from opdiff.core.files import read_text
from opdiff.core.graph import CONSTANT_TYPES, INPUT_TYPES, Graph
from opdiff.formats import acl_config

_FILE_BYTES = 16 * limits.MIB
_PATH_LENGTH = 512
_SUGGESTIONS = 20  # each costs a pass over the graph's names
_DUMP_KEYS = ("dump_list", "dump_path", "dump_mode", "dump_op_switch")
_OTHER_DUMP_KEYS = (
    "dump_step", "dump_data", "dump_level", "dump_debug", "dump_scene", "dump_stats",
)  # fmt: skip


class Remark(NamedTuple):
    is_fault: bool  # otherwise advice, or something that only the device can settle
    text: str


def _fault(text: str) -> Remark:
    return Remark(True, text)


def _advice(text: str) -> Remark:
    return Remark(False, text)


def check_file(path: Path, graph: Graph | None) -> list[Remark]:
    text = read_text(path, _FILE_BYTES)
    with path.open("rb") as file:
        has_bom = file.read(3) == "\ufeff".encode()
    if re.search(r"^[ \t]*\[[A-Za-z_]+\]", text, re.MULTILINE) and "{" not in text:
        bom = [_fault("It starts with a BOM. Save it as plain UTF-8.")] if has_bom else []
        return [*bom, *_check_ini(text, path, graph)]
    return check_json(text, graph)


def _check_ini(text: str, path: Path, graph: Graph | None) -> Iterator[Remark]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string("\n".join(map(str.strip, text.split("\n"))))
    except configparser.Error as error:
        yield _fault(f"It is not an INI file: {str(error).splitlines()[0]}")
        return
    named = parser.get("ascend_context", "dump_config_file", fallback=None)
    if not named:
        yield _fault("Section [ascend_context] lacks dump_config_file=PATH, so nothing is dumped.")
    elif re.search(r"""["']|\s[#;]""", named):
        yield _fault(f"dump_config_file is {named}. Give the bare path, without quotes or comment.")
    elif os.path.isfile(target := path.parent / named):
        for is_fault, said in check_json(read_text(target, _FILE_BYTES), graph):
            yield Remark(is_fault, f"{named}: {said}")
    else:
        yield Remark(not os.path.isabs(named), f"{named} is not here, so it was not checked.")


def check_json(text: str, graph: Graph | None) -> list[Remark]:
    findings: list[Remark] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated = (key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        findings.extend(
            _fault(f'"{key}" is given twice; only the last counts.') for key in repeated
        )
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=note_repeats)
    except json.JSONDecodeError as error:
        return [
            _fault(
                f"Line {error.lineno}, column {error.colno} is not JSON: {error.msg}. JSON has "
                "no comments, no comma before a closing bracket, and only straight double quotes."
            )
        ]
    except (RecursionError, ValueError):
        return [_fault("It is nested too deeply, or holds too long a number.")]
    keys = document if isinstance(document, dict) else {}
    for key, check in _DIALECTS.items():
        if key in keys:
            return [*findings, *check(keys, graph)]
    return [_fault(f'It has no "dump" object, so nothing is dumped.{nearest("dump", keys)}')]


def _check_acl(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    dump = document["dump"]
    if not isinstance(dump, dict):
        yield _fault('"dump" must be an object.')
        return
    yield from _unknown_keys(dump, (*_DUMP_KEYS, *_OTHER_DUMP_KEYS))
    yield from _check_path("dump_path", dump.get("dump_path"))
    mode, switch = dump.get("dump_mode", "output"), dump.get("dump_op_switch", "off")
    if mode not in acl_config.MODES:
        yield _fault(f'"dump_mode" is {mode!r}. Use "all", "input" or "output".')
    elif mode != "all":
        yield _advice(
            f'Only {mode}s are dumped. With "dump_mode": "all", an operator can be replayed on '
            "its own inputs."
        )
    if switch not in ("on", "off"):
        yield _fault(f'"dump_op_switch" is {switch!r}. Use "on" or "off".')
    if dump.get("dump_data") == "stats":
        yield _fault('"dump_data": "stats" saves statistics, not tensors. Use "tensor".')
    models = dump.get("dump_list", [])
    if not isinstance(models, list) or not all(isinstance(model, dict) for model in models):
        yield _fault('"dump_list" must be a list of objects, as in [{"model_name": "net"}].')
        return
    if not models and switch != "on":
        name = graph.name if graph else "NAME"
        yield _fault(
            '"dump_list" is empty and "dump_op_switch" is off, so nothing is dumped. '
            f'Use "dump_list": [{{"model_name": "{name}"}}].'
        )
    # Of several models, the graph can speak only for its own.
    own = [model for model in models if graph and model.get("model_name") == graph.name]
    for model in models:
        yield from _check_model(model, graph if not own or model in own else None)


def _check_model(model: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield from _unknown_keys(model, ("model_name", "layer", "watcher_nodes"))
    name, layers = model.get("model_name"), model.get("layer")
    right = f'"{graph.name}"' if graph else 'the outermost "name" in the graph JSON'
    if "model_name" not in model:
        yield _advice(f'Older CANN releases skip an entry without "model_name". Give {right}.')
    elif not isinstance(name, str) or not name:
        yield _fault(f'"model_name" must be {right}.')
    elif graph and name not in (graph.name, *graph.graph_names):
        yield _fault(f'"model_name" is "{name}", but the model is called {right}.')
    elif not graph and re.search(r"[/\\]|\.(om|onnx|pb|json)$", name):
        yield _fault(f'"model_name" is "{name}", which looks like a file. Give {right}.')
    if "layer" not in model:
        return
    if not isinstance(layers, list) or not all(isinstance(layer, str) for layer in layers):
        yield _fault('"layer" must be a list of names, as in ["conv1", "pool1"].')
    elif not layers:
        yield _fault('"layer" is empty, so nothing is dumped. Remove it to dump every operator.')
    elif graph:
        yield from _check_layers(layers, graph)
    else:
        yield _advice("The layer names were not checked. Give the compiled graph as well.")


def _check_layers(layers: list[str], graph: Graph) -> Iterator[Remark]:
    fused = {original: op.name for op in graph.ops.values() for original in op.original_names}
    listed, unknown = set(layers), 0
    for name in dict.fromkeys(layers):
        if op := graph.ops.get(name):
            consumers = graph.consumers[name]
            if op.type in INPUT_TYPES and consumers and listed.isdisjoint(consumers):
                yield _fault(f"{name} is dumped only with a consumer. List {consumers[0]} too.")
            elif op.type in CONSTANT_TYPES:
                yield _advice(f"{name} is a {op.type}, which has no dump of its own.")
        elif name in fused:
            yield _fault(f"{name} was compiled into {fused[name]}. List that instead.")
        else:
            unknown += 1
            hint = nearest(name, graph.ops) if unknown <= _SUGGESTIONS else ""
            yield _fault(f"The model has no operator {name!r}.{hint}")


def _check_mindspore(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield _advice(
        "This is MindSpore's own format, for MINDSPORE_DUMP_CONFIG. ACL does not read it."
    )
    settings = document["common_dump_settings"]
    if not isinstance(settings, dict):
        yield _fault('"common_dump_settings" must be an object.')
        return
    path = settings.get("path")
    yield from _check_path("path", path)
    if isinstance(path, str) and path and not path.startswith("/"):
        yield _fault('"path" must be absolute.')
    if settings.get("dump_mode") == 0 and settings.get("kernels"):
        yield _advice('"dump_mode": 0 dumps every operator. To dump only "kernels", use 1.')
    if settings.get("saved_data") == "statistic":
        yield _fault('"saved_data": "statistic" saves no tensors. Use "tensor".')


def _check_msprobe(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield _advice("This is msprobe's format. ACL does not read it.")
    if document["task"] != "tensor":
        yield _fault(f'"task" is {document["task"]!r}, which saves no tensors. Use "tensor".')


def _check_path(key: str, path: object) -> Iterator[Remark]:
    if not isinstance(path, str) or not path:
        yield _fault(f'"{key}" is missing or empty. Give the folder for the dumps.')
    elif len(path) > _PATH_LENGTH:
        yield _fault(f'"{key}" is over {_PATH_LENGTH} characters long.')
    elif path.startswith("~") or "$" in path:
        yield _fault(f'"{key}" is {path}, but nothing expands ~ or $. Spell it out.')
    elif key == "dump_path" and not os.path.isdir(path):
        yield _advice(f"{path} is not a folder here. It must exist on the device before the run.")


def _unknown_keys(found: Mapping[str, Any], known: tuple[str, ...]) -> Iterator[Remark]:
    for key in found:
        if key not in known:
            # Newer releases add keys, so only a near miss is surely a mistake.
            misspelt = get_close_matches(key.strip().lower(), known, n=1, cutoff=0.85)
            hint = f' Did you mean "{misspelt[0]}"?' if misspelt else ""
            yield Remark(bool(misspelt), f'"{key}" is not a key that opdiff knows.{hint}')


_DIALECTS: dict[str, Callable[[Mapping[str, Any], Graph | None], Iterator[Remark]]] = {
    "dump": _check_acl,
    "common_dump_settings": _check_mindspore,
    "task": _check_msprobe,
}
