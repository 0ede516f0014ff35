"""Files in a run's folder that look like dumps, and that the comparison does not use."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from opdiff.core.errors import DamagedFile
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats.containers import read_dump
from opdiff.formats.names import Listed
from opdiff.formats.notes import some

# A dump's number and time, with whatever a browser, an editor or a person added.
_DUMP_LIKE = re.compile(r"^[^.].*\.[0-9]+\.[0-9]{12,20}(?![0-9])")
_DERIVED = re.compile(r"^exception_info\.|\.(input|output|space|l1buffer)\.[0-9]|\.(csv|log|txt)$")
_PIECE = 1 << 20


def notes(
    files: Sequence[str],
    listed: Sequence[Listed],
    chosen: Sequence[Listed],
    ops: Iterable[OpRecord],
) -> Iterator[str]:
    """Of the folder's `files`, `listed` have a known name, and `chosen` were read as `ops`."""
    if len(listed) < len(files):
        known = {os.path.basename(file.path) for file in listed}
        strays = (name for name in files if name not in known and not _DERIVED.search(name))
        if renamed := sorted(filter(_DUMP_LIKE.match, strays)):
            yield Message("unused.renamed", files=some(renamed))
    if older := [os.path.basename(path) for path in _older_and_different(chosen, ops)]:
        yield Message("unused.older", files=some(older))


def _older_and_different(files: Sequence[Listed], ops: Iterable[OpRecord]) -> Iterator[str]:
    """One for each tensor, as a loop may leave thousands. `files` are oldest first."""
    if len({file.name.op for file in files}) == len(files):
        return
    copies: dict[object, list[Listed]] = {}
    for file in files:
        name = file.name
        copies.setdefault((name.op, name.slot, name.is_input, name.thread), []).append(file)
    if len(copies) == len(files):
        return
    used = {
        each.path
        for op in ops
        for each in (op, *op.inputs.values(), *op.outputs.values())
        if not isinstance(each, Unreadable)
    }
    for same in copies.values():
        current = [file for file in same if file.path in used] or same[-1:]
        for file in same[:-1]:
            if file.path not in used and not any(_hold_the_same(file, x) for x in current):
                yield file.path
                break


def _hold_the_same(first: Listed, second: Listed) -> bool:
    """Their headers hold their times, so the files as a whole always differ."""
    try:
        dumps = [read_dump(file.path, file.name.thread) for file in (first, second)]
        ours, theirs = ([*dump.inputs.values(), *dump.outputs.values()] for dump in dumps)
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    except DamagedFile:
        return False


def _is_same(first: Tensor | Unreadable, second: Tensor | Unreadable) -> bool:
    if isinstance(first, Unreadable) or isinstance(second, Unreadable):
        return type(first) is type(second)
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return all(a == b for a, b in zip(_pieces(first), _pieces(second), strict=True))


def _pieces(tensor: Tensor) -> Iterator[bytearray]:
    with tensor.open() as stream:
        for start in range(0, tensor.nbytes, _PIECE):
            piece = bytearray(min(_PIECE, tensor.nbytes - start))
            tensor.read_into(stream, start, memoryview(piece))
            yield piece
