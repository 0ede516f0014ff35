"""`opdiff remove-inplace`: a top for each in-place Caffe layer, so that its input survives."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, publish_named
from opdiff.core.messages import Message
from opdiff.formats.escapes import quoted
from opdiff.formats.prototxt import Field, NetworkText, Span, read_network


class NewTop(NamedTuple):
    layer: str
    old: str
    new: str


@dataclass(frozen=True)
class InplaceRemoval:
    path: Path
    tops: tuple[NewTop, ...]


def remove_inplace(prototxt: PathLike, out: PathLike | None = None) -> InplaceRemoval:
    """Write a copy of a Caffe network in which no layer overwrites its input.

    `out` is a .prototxt file or a folder. The default is `new_NAME` beside the original.
    """
    source = Path(prototxt)
    content, tops = without_inplace(read_network(source))
    target = source.parent if out is None else Path(out)
    if target.is_dir() or target.suffix.lower() != ".prototxt":
        target /= f"new_{source.name}"
    if target.exists() and target.samefile(source):
        raise OpdiffError(Message("convert.same_file", target=target))
    return InplaceRemoval(publish_named(target, content), tuple(tops))


def without_inplace(network: NetworkText) -> tuple[bytes, list[NewTop]]:
    """The network's text with only tops and bottoms changed, and the tops that were renamed.

    A layer that runs only in training stays in place: at inference nothing would write its top.
    """
    taken = {top.text for layer in network.layers for top in layer.tops}
    taken.update(network.root.texts("input"))
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    current: dict[str, str] = {}  # for each blob, the name that its latest value now has
    edits: list[tuple[Span, str]] = []
    renamed = []

    def respell(field: Field) -> None:
        if (name := current.get(field.text, field.text)) != field.text:
            edits.append((field.span, quoted(name)))

    for layer in network.layers:
        read = {bottom.text for bottom in layer.bottoms}
        for bottom in layer.bottoms:
            respell(bottom)
        for top in layer.tops:
            if top.text not in read:
                current.pop(top.text, None)
            elif not layer.only_trains:
                name = stem = layer.name or top.text
                while name in taken:
                    name = f"{stem}_{next(numbers[stem])}"
                taken.add(name)
                current[top.text] = name
                renamed.append(NewTop(layer.name, top.text, name))
            respell(top)
    return network.edited(edits), renamed
