"""The file of ATC's --keep_dtype: the nodes that stay in the model's own precision."""

import re
from collections.abc import Collection, Iterable, Mapping

from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, read_text
from opdiff.core.messages import Message, sentences

NAME = "keep_dtype.cfg"
_BY_TYPE = "OpType::"
_COMMENT = re.compile(r"(^|\s)#.*")


def encode(names: Iterable[str]) -> str:
    """One name a line. A line break inside a name would add a node."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names)


def read(
    path: PathLike, by_type: Mapping[str, Collection[str]], nodes: Collection[str]
) -> list[str]:
    """The nodes that a file names, one by one or as `OpType::TYPE`. "#" starts a comment.

    ATC only warns of a name that it does not know, so the list would silently do less.
    """
    found: list[str] = []
    for line in map(str.strip, read_text(path).splitlines()):
        # A node's own name may hold a "#".
        name = line if line in nodes else _COMMENT.sub("", line).strip()
        kind = name.removeprefix(_BY_TYPE).strip()
        if name in nodes:
            found.append(name)
        elif name.startswith(_BY_TYPE) and kind in by_type:
            found += by_type[kind]
        elif name.startswith(_BY_TYPE):
            unknown = Message("remedy.unknown_type", path=path, name=kind)
            raise OpdiffError(sentences(unknown, nearest(kind, by_type)))
        elif name:
            unknown = Message("remedy.unknown_node", path=path, name=name)
            raise OpdiffError(sentences(unknown, nearest(name, nodes)))
    return list(dict.fromkeys(found))
