"""The catalogue and the source must agree, and a message must keep its code wherever it goes."""

import ast
import copy
import json
import pickle
import re
import string
from pathlib import Path

import numpy as np
import pytest

import opdiff
from opdiff.core.errors import DamagedFile, OpdiffError, nearest
from opdiff.core.graph import Port
from opdiff.core.messages import CATALOGUE, Message, sentences, worded

ENTRIES = {
    f"{path.stem}.{name}": entry
    for path in Path(CATALOGUE).glob("*.json")
    for name, entry in json.loads(path.read_text("utf-8")).items()
}
CALLS = [
    (f"{path}:{node.lineno}", ast.unparse(node.func).rpartition(".")[2], node)
    for path in Path(opdiff.__file__).parent.rglob("*.py")
    if path != Path(CATALOGUE).with_name("messages.py")
    for node in ast.walk(ast.parse(path.read_text("utf-8")))
    if isinstance(node, ast.Call)
]
MESSAGES = [(place, call) for place, name, call in CALLS if name == "Message"]


def placeholders(template):
    return {name for _, name, _, _ in string.Formatter().parse(template) if name is not None}


def codes(node):
    """The entries that an expression can name: f"cause.{name}" stands for its whole table."""
    if isinstance(node, ast.IfExp):
        return codes(node.body) + codes(node.orelse)
    if isinstance(node, ast.JoinedStr) and isinstance(node.values[0], ast.Constant):
        parts = (re.escape(x.value) if isinstance(x, ast.Constant) else ".+" for x in node.values)
        return list(filter(re.compile("".join(parts)).fullmatch, ENTRIES))
    return [node.value] if isinstance(node, ast.Constant) else []


def test_every_entry_has_both_languages_with_the_same_placeholders():
    for code, entry in ENTRIES.items():
        assert entry.keys() == {"en", "zh"} and all(entry.values()), code
        assert placeholders(entry["en"]) == placeholders(entry["zh"]), code
        assert all(map(str.isidentifier, placeholders(entry["en"]))), code


def test_no_sentence_was_left_in_english():
    def is_sentence(template):
        return re.search("[a-z]+ [a-z]+ [a-z]+ [a-z]+", re.sub("{.*?}", "", template))

    assert not [
        code
        for code, entry in ENTRIES.items()
        if is_sentence(entry["en"]) and not re.search("[\u4e00-\u9fff]", entry["zh"])
    ]


def test_every_message_has_an_entry_and_gives_its_placeholders():
    def fits(call):
        named, given = codes(call.args[0]), {keyword.arg for keyword in call.keywords}
        if not named or not set(named) <= ENTRIES.keys():
            return False
        is_open = None in given  # **values
        return is_open or all(given == placeholders(ENTRIES[code]["en"]) for code in named)

    assert len(MESSAGES) > 200
    assert not [place for place, call in MESSAGES if not fits(call)]


def test_every_entry_is_used():
    assert not ENTRIES.keys() - {code for _, call in MESSAGES for code in codes(call.args[0])}


def test_a_message_is_worded_in_either_language():
    inner = Message("pairing.same_file_name", names=("a/b", "a.b"))
    message = sentences(inner, "", None, nearest("conv", ["conv1", "Conv2", "pool"]))
    assert message == (
        "a/b and a.b have the same file name, so its file could be either. "
        "Nearest names: Conv2, conv1."
    )
    assert worded(message, "zh") == (
        "a/b 和 a.b 的文件名相同，无法确定文件属于哪一个。最接近的名称：Conv2、conv1。"
    )
    assert nearest("conv", ["pool"]) == sentences(None, "") == ""


@pytest.mark.parametrize(
    ("value", "words"),
    [(Port("a", 1), "a:1"), (Path("a b"), "a b"), (np.arange(2), "0, 1"), ("{names}", "{names}")],
)
def test_a_value_reads_as_it_prints(value, words):
    assert Message("core.names", names=value) == words


@pytest.mark.parametrize("move", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_a_wrapped_error_keeps_its_codes_in_another_process(move):
    cause = DamagedFile(Message("formats.too_short", size=3))
    error = move(OpdiffError(Message("formats.damaged", file="x", cause=cause)))
    assert str(error).startswith("x: it is truncated: it holds 3 bytes. Copy")
    assert worded(error.message, "zh").startswith("x：文件不完整：只有 3 字节。")


def is_plain_text(node):
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.IfExp):
        parts = [x for x in ast.iter_child_nodes(node) if x is not getattr(node, "test", None)]
        return any(map(is_plain_text, parts))
    if isinstance(node, ast.Call):
        return ast.unparse(node.func) == "str"
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value
    return bool(is_text) or isinstance(node, ast.JoinedStr)


def test_no_error_is_built_from_plain_text():
    errors = ("OpdiffError", "DamagedFile", "LayoutError", "NotAGraph", "PluginError", "Unreadable")
    position = {**dict.fromkeys(errors, 0), "Unpaired": 1}
    assert not [
        place
        for place, name, call in CALLS
        if name in position and any(map(is_plain_text, call.args[position[name] :][:1]))
    ]
