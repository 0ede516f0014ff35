"""Operators' names as they are shown. ATC names a fused operator by joining all of its nodes."""

from collections.abc import Sequence

from opdiff.core.run import mangle

_LONG = 40  # characters


def label(name: str, originals: Sequence[str]) -> str:
    """The first and last node of a long fused name, and any other name whole."""
    if len(name) <= _LONG or len(originals) < 3:
        return name
    spelled = mangle(name)
    first = [node for node in originals if spelled.startswith(mangle(node))]
    last = [node for node in originals if spelled.endswith(mangle(node))]
    if not (first and last):
        return name
    return min(name, f"{max(first, key=len)} … {max(last, key=len)}", key=len)
