"""The file of ATC's --keep_dtype: the nodes that stay in the model's own precision."""

from collections.abc import Iterable

NAME = "keep_dtype.cfg"


def encode(names: Iterable[str]) -> str:
    """One name a line. A line break inside a name would add a node."""
    return "".join(" ".join(name.splitlines()) + "\n" for name in names)
