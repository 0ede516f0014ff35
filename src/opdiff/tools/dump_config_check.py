"""What is wrong with a dump configuration. A device ignores a faulty one almost silently."""

from __future__ import annotations

import configparser
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from opdiff.core import limits
from opdiff.core.errors import nearest
from opdiff.core.files import read_text
from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.tools.dump_config_acl import Remark, advice, check_acl, check_path, fault

_FILE_BYTES = 16 * limits.MIB


def check_file(path: Path, graph: Graph | None) -> list[Remark]:
    text = read_text(path, _FILE_BYTES)
    with path.open("rb") as file:
        has_bom = file.read(3) == "\ufeff".encode()
    if re.search(r"^[ \t]*\[[A-Za-z_]+\]", text, re.MULTILINE) and "{" not in text:
        bom = [fault(Message("dump_config.bom"))] if has_bom else []
        return [*bom, *_check_ini(text, path, graph)]
    return check_json(text, graph)


def _check_ini(text: str, path: Path, graph: Graph | None) -> Iterator[Remark]:
    parser = configparser.ConfigParser(interpolation=None, strict=False, allow_no_value=True)
    try:
        parser.read_string("\n".join(map(str.strip, text.split("\n"))))
    except configparser.Error as error:
        yield fault(Message("dump_config.not_ini", cause=str(error).splitlines()[0]))
        return
    named = parser.get("ascend_context", "dump_config_file", fallback=None)
    if not named:
        yield fault(Message("dump_config.no_config_file"))
        return
    # The runtime starts from its own folder, which is most likely the INI file's or this one.
    target = next(filter(os.path.isfile, (path.parent / named, Path(named))), None)
    if target:
        if not os.path.isabs(named):
            yield advice(Message("dump_config.from_process", key="dump_config_file", path=named))
        for is_fault, said in check_json(read_text(target, _FILE_BYTES), graph):
            yield Remark(is_fault, Message("cli.about", name=named, reason=said))
    elif re.search(r"""["']|\s[#;]""", named):
        yield fault(Message("dump_config.quoted_path", named=named))
    elif named.startswith("~") or "$" in named:
        yield fault(Message("dump_config.unexpanded", key="dump_config_file", path=named))
    else:
        yield Remark(not os.path.isabs(named), Message("dump_config.not_here", named=named))


def check_json(text: str, graph: Graph | None) -> list[Remark]:
    findings: list[Remark] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated = (key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        findings.extend(fault(Message("dump_config.twice", key=key)) for key in repeated)
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=note_repeats)
    except json.JSONDecodeError as error:
        return [
            fault(
                Message(
                    "dump_config.not_json", lineno=error.lineno, colno=error.colno, msg=error.msg
                )
            )
        ]
    except (RecursionError, ValueError):
        return [fault(Message("dump_config.too_deep"))]
    keys = document if isinstance(document, dict) else {}
    for key, check in _DIALECTS.items():
        if key in keys:
            return [*findings, *check(keys, graph)]
    return [fault(sentences(Message("dump_config.no_dump"), nearest("dump", keys)))]


def _check_mindspore(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield advice(Message("dump_config.mindspore"))
    settings = document["common_dump_settings"]
    if not isinstance(settings, dict):
        yield fault(Message("dump_config.settings_not_object"))
        return
    path = settings.get("path")
    yield from check_path("path", path)
    if isinstance(path, str) and path and not path.startswith("/"):
        yield fault(Message("dump_config.relative_path"))
    if settings.get("dump_mode") == 0 and settings.get("kernels"):
        yield advice(Message("dump_config.kernels_ignored"))
    if settings.get("saved_data") == "statistic":
        yield advice(Message("dump_config.statistic"))


def _check_msprobe(document: Mapping[str, Any], graph: Graph | None) -> Iterator[Remark]:
    yield advice(Message("dump_config.msprobe"))
    if document["task"] != "tensor":
        is_compared = document["task"] == "statistics"
        yield Remark(not is_compared, Message("dump_config.task", task=document["task"]))


_DIALECTS: dict[str, Callable[[Mapping[str, Any], Graph | None], Iterator[Remark]]] = {
    "dump": check_acl,
    "common_dump_settings": _check_mindspore,
    "task": _check_msprobe,
}
