"""The file of ATC's --keep_dtype: the nodes that stay in the model's own precision."""

from collections.abc import Collection, Iterable, Mapping

from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, read_text
from opdiff.core.messages import Message, sentences

NAME = "keep_dtype.cfg"


def encode(names: Iterable[str]) -> str:
    """One name a line. A line break inside a name would add a node."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names)


def read(
    path: PathLike, by_type: Mapping[str, Collection[str]], nodes: Collection[str]
) -> list[str]:
    """The nodes that a file names, one by one or as `OpType::TYPE`.

    ATC only warns of a name that it does not know, so the list would silently do less.
    """
    found: list[str] = []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        if line.startswith("OpType::"):
            found += by_type.get(line.removeprefix("OpType::"), ())
        elif line in nodes:
            found.append(line)
        else:
            unknown = Message("remedy.unknown_node", path=path, name=line)
            raise OpdiffError(sentences(unknown, nearest(line, nodes)))
    return list(dict.fromkeys(found))
