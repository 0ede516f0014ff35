"""GE's text graphs (ge_proto_*.txt), streamed: they run to hundreds of MiB.

protobuf's own text parser reads about 1 MiB a second. Most of such a file is blocks that repeat,
so this one remembers each small block by its text, and skips it when it comes again.
"""

import re
from collections.abc import Iterator
from typing import Any, TextIO

from opdiff.core import limits
from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.formats import model_def
from opdiff.formats.model_def import Fields, NotAGraph, Section

_CHUNK = 1 << 21
_BLOCK_REMEMBERED = 1 << 13
_BLOCKS_KEPT = 1 << 14
_REPEATED = frozenset(
    "graph op attr input input_desc output_desc dim subgraph_name "  # noqa: SIM905
    "list_list_i list_i list_list_f list_f".split()
)
_GRAPH_PARTS = ("graph", "op")
_UNUSED = "has_out_attr|device_type|real_dim_cnt|is_input_const|(?:src|dst|input|output)_[ni]\\w*"
_WEIGHTS = r'[ ]*(?:data|bt):[ ]"'
# A string ends at a quote after an even number of backslashes. Matching each escape in turn
# would take memory for every one.
_TOKEN = re.compile(
    rf"""\n{_WEIGHTS}.*"(?=\n)
    |(?:\n[ ]*(?:{_UNUSED}):[ ](?:"[^"\\\n]*"|-?\w+)(?=\n)){{0,16}}
     (?P<space>[\s,;]*)
     (?:(?P<name>\w+)[ \t]*(?:(?::\s*)?(?P<open>\{{)
                             |:\s*(?:"(?P<text>[^"\\\n]*|.*?(?<!\\)(?:\\\\){{0,4096}})"
                                    |(?P<word>[-+.\w]+)(?=[\s,;}}\#])))
       |(?P<close>\}})
       |\#.*(?=\n))""",
    re.VERBOSE,
)
_LONG_WEIGHTS = re.compile(_WEIGHTS)
_WORDS = {"true": True, "false": False}


def read(path: str) -> tuple[str, list[Section]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            model = _parse(_chunks(file))
    except UnicodeDecodeError as error:
        raise NotAGraph(Message("graph_files.not_text")) from error
    graphs = model.get("graph")
    if not graphs:
        raise NotAGraph(Message("graph_files.no_graph"))
    return str(model.get("name", "")), [(str(g.get("name", "")), g.get("op", [])) for g in graphs]


def _chunks(file: TextIO) -> Iterator[str]:
    """The text, cut at line ends where it has any, without very long lines of weights."""
    while chunk := file.read(_CHUNK) + file.readline(_CHUNK):
        line = chunk.rfind("\n") + 1
        if _LONG_WEIGHTS.match(chunk, line):
            chunk = chunk[:line]
            while (more := file.readline(_CHUNK)) and more[-1] != "\n":
                pass
        yield chunk
    yield "\n"


def _parse(chunks: Iterator[str]) -> Fields:
    message: Fields = {}
    parent = ""  # the name of the block being read
    # For each open block: its container, its container's name, and its text if that was guessed.
    stack: list[tuple[Fields, str, str | None, int]] = []
    known: dict[str, Fields] = {}
    text, at, passed, lines = "", 0, 0, 1
    value: Any
    for chunk in chunks:
        lines, passed = lines + text.count("\n", 0, at), passed + at
        text, at = text[at:] + chunk, 0
        while token := _TOKEN.match(text, at):
            space, name, opens, string, word, closes = token.groups()
            at = token.end()
            if opens:
                # Indentation suggests where the block ends. It is trusted only for a text that
                # has been parsed to exactly that end before.
                end = (
                    -1
                    if name in _GRAPH_PARTS
                    else text.find(space + "}", at, at + _BLOCK_REMEMBERED)
                )
                end += len(space) + 1
                block = text[token.start(2) : end] if end > at else None
                if block in known:
                    value, at = known[block], end
                else:
                    stack.append((message, parent, block, passed + end))
                    message, parent = {}, name
                    if len(stack) > limits.NESTING:
                        raise DamagedFile(Message("graph_files.too_deep", limit=limits.NESTING))
                    continue
            elif closes:
                if not stack:
                    raise _syntax_error(text, at - 1, lines)
                name, value = parent, message
                message, parent, block, end = stack.pop()
                if name == "op" and parent == "graph" and len(stack) == 1:
                    value = model_def.read_op(value)
                elif block and end == passed + at:
                    if len(known) == _BLOCKS_KEPT:
                        known.clear()
                    known[block] = value
            elif name in (None, "data", "bt"):
                continue
            elif name in _GRAPH_PARTS:
                raise _syntax_error(text, token.start(2), lines)
            elif word:
                value = _WORDS.get(word, word)
            else:  # as in ATC's JSON, a single `s` stays escaped
                value = string if name == "s" and parent != "list" else model_def.unescape(string)
            if name in _REPEATED or parent == "list":
                message.setdefault(name, []).append(value)
            else:
                message[name] = value
        if len(text) - at > 2 * _CHUNK:
            break
    if rest := text[at:].lstrip():
        error = _syntax_error(text, len(text) - len(rest), lines)
        raise error if stack or message else NotAGraph(error.message)
    if stack:
        raise DamagedFile(Message("graph_files.block_cut", block=parent))
    return message


def _syntax_error(text: str, at: int, lines_before: int) -> DamagedFile:
    line = lines_before + text.count("\n", 0, at)
    return DamagedFile(
        Message("graph_files.not_protobuf", line=line, text=text[at : at + 40].splitlines()[0])
    )
