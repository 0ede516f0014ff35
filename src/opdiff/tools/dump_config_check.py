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
from opdiff.core.messages import Message, sentences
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
        bom = [_fault(Message("dump_config.bom"))] if has_bom else []
        return [*bom, *_check_ini(text, path, graph)]
    return check_json(text, graph)


def _check_ini(text: str, path: Path, graph: Graph | None) -> Iterator[Remark]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string("\n".join(map(str.strip, text.split("\n"))))
    except configparser.Error as error:
        yield _fault(Message("dump_config.not_ini", cause=str(error).splitlines()[0]))
        return
    named = parser.get("ascend_context", "dump_config_file", fallback=None)
    if not named:
        yield _fault(Message("dump_config.no_config_file"))
    elif re.search(r"""["']|\s[#;]""", named):
        yield _fault(Message("dump_config.quoted_path", named=named))
    elif os.path.isfile(target := path.parent / named):
        for is_fault, said in check_json(read_text(target, _FILE_BYTES), graph):
            yield Remark(is_fault, Message("cli.about", name=named, reason=said))
    else:
        yield Remark(not os.path.isabs(named), Message("dump_config.not_here", named=named))


def check_json(text: str, graph: Graph | None) -> list[Remark]:
    findings: list[Remark] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated = (key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        findings.extend(_fault(Message("dump_config.twice", key=key)) for key in repeated)
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=note_repeats)
    except json.JSONDecodeError as error:
        return [
            _fault(
                Message(
                    "dump_config.not_json", lineno=error.lineno, colno=error.colno, msg=error.msg
                )
            )
        ]
    except (RecursionError, ValueError):
        return [_fault(Message("dump_config.too_deep"))]
    keys = document if isinstance(document, dict) else {}
    for key, check in _DIALECTS.items():
        if key in keys:
            return [*findings, *check(keys, graph)]
    return [_fault(sentences(Message("dump_config.no_dump"), nearest("dump", keys)))]


def _check_acl(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    dump = document["dump"]
    if not isinstance(dump, dict):
        yield _fault(Message("dump_config.dump_not_object"))
        return
    yield from _unknown_keys(dump, (*_DUMP_KEYS, *_OTHER_DUMP_KEYS))
    yield from _check_path("dump_path", dump.get("dump_path"))
    mode, switch = dump.get("dump_mode", "output"), dump.get("dump_op_switch", "off")
    if mode not in acl_config.MODES:
        yield _fault(Message("dump_config.mode", mode=mode))
    elif mode != "all":
        yield _advice(Message("dump_config.one_side", mode=mode))
    if switch not in ("on", "off"):
        yield _fault(Message("dump_config.switch", switch=switch))
    if dump.get("dump_data") == "stats":
        yield _fault(Message("dump_config.stats"))
    models = dump.get("dump_list", [])
    if not isinstance(models, list) or not all(isinstance(model, dict) for model in models):
        yield _fault(Message("dump_config.list_not_list"))
        return
    if not models and switch != "on":
        name = graph.name if graph else "NAME"
        yield _fault(Message("dump_config.list_empty", name=name))
    # Of several models, the graph can speak only for its own.
    own = [model for model in models if graph and model.get("model_name") == graph.name]
    for model in models:
        yield from _check_model(model, graph if not own or model in own else None)


def _check_model(model: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield from _unknown_keys(model, ("model_name", "layer", "watcher_nodes"))
    name, layers = model.get("model_name"), model.get("layer")
    right = f'"{graph.name}"' if graph else Message("dump_config.outermost_name")
    if "model_name" not in model:
        yield _advice(Message("dump_config.no_model_name", right=right))
    elif not isinstance(name, str) or not name:
        yield _fault(Message("dump_config.bad_model_name", right=right))
    elif graph and name not in (graph.name, *graph.graph_names):
        yield _fault(Message("dump_config.other_model_name", name=name, right=right))
    elif not graph and re.search(r"[/\\]|\.(om|onnx|pb|json)$", name):
        yield _fault(Message("dump_config.file_as_name", name=name, right=right))
    if "layer" not in model:
        return
    if not isinstance(layers, list) or not all(isinstance(layer, str) for layer in layers):
        yield _fault(Message("dump_config.layer_not_list"))
    elif not layers:
        yield _fault(Message("dump_config.layer_empty"))
    elif graph:
        yield from _check_layers(layers, graph)
    else:
        yield _advice(Message("dump_config.layers_unchecked"))


def _check_layers(layers: list[str], graph: Graph) -> Iterator[Remark]:
    fused = {original: op.name for op in graph.ops.values() for original in op.original_names}
    listed, unknown = set(layers), 0
    for name in dict.fromkeys(layers):
        if op := graph.ops.get(name):
            consumers = graph.consumers[name]
            if op.type in INPUT_TYPES and consumers and listed.isdisjoint(consumers):
                yield _fault(
                    Message("dump_config.needs_consumer", name=name, consumer=consumers[0])
                )
            elif op.type in CONSTANT_TYPES:
                yield _advice(Message("dump_config.constant", name=name, type=op.type))
        elif name in fused:
            yield _fault(Message("dump_config.fused", name=name, op=fused[name]))
        else:
            unknown += 1
            hint = nearest(name, graph.ops) if unknown <= _SUGGESTIONS else ""
            yield _fault(sentences(Message("dump_config.unknown_layer", name=name), hint))


def _check_mindspore(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield _advice(Message("dump_config.mindspore"))
    settings = document["common_dump_settings"]
    if not isinstance(settings, dict):
        yield _fault(Message("dump_config.settings_not_object"))
        return
    path = settings.get("path")
    yield from _check_path("path", path)
    if isinstance(path, str) and path and not path.startswith("/"):
        yield _fault(Message("dump_config.relative_path"))
    if settings.get("dump_mode") == 0 and settings.get("kernels"):
        yield _advice(Message("dump_config.kernels_ignored"))
    if settings.get("saved_data") == "statistic":
        yield _fault(Message("dump_config.statistic"))


def _check_msprobe(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield _advice(Message("dump_config.msprobe"))
    if document["task"] != "tensor":
        yield _fault(Message("dump_config.task", task=document["task"]))


def _check_path(key: str, path: object) -> Iterator[Remark]:
    if not isinstance(path, str) or not path:
        yield _fault(Message("dump_config.no_path", key=key))
    elif len(path) > _PATH_LENGTH:
        yield _fault(Message("dump_config.long_path", key=key, path_length=_PATH_LENGTH))
    elif path.startswith("~") or "$" in path:
        yield _fault(Message("dump_config.unexpanded", key=key, path=path))
    elif key == "dump_path" and not os.path.isdir(path):
        yield _advice(Message("dump_config.no_folder", path=path))


def _unknown_keys(found: Mapping[str, Any], known: tuple[str, ...]) -> Iterator[Remark]:
    for key in found:
        if key not in known:
            # Newer releases add keys, so only a near miss is surely a mistake.
            misspelt = get_close_matches(key.strip().lower(), known, n=1, cutoff=0.85)
            hint = Message("dump_config.misspelt", key=misspelt[0]) if misspelt else ""
            yield Remark(
                bool(misspelt), sentences(Message("dump_config.unknown_key", key=key), hint)
            )


_DIALECTS: dict[str, Callable[[Mapping[str, Any], Graph | None], Iterator[Remark]]] = {
    "dump": _check_acl,
    "common_dump_settings": _check_mindspore,
    "task": _check_msprobe,
}
