"""`opdiff tfdbg`: which commands to paste, and which tensor each resulting file holds."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opdiff.core import arguments
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish
from opdiff.core.graph import Port
from opdiff.core.messages import Message
from opdiff.core.run import mangle
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.formats import notes, tf_nodes
from opdiff.formats.loose import read_npy
from opdiff.formats.recording import Entry, file_name, recording, unusable
from opdiff.formats.tfdbg_listing import ListedTensor, Listing, read_listing
from opdiff.formats.tree import list_folder, numeric_order

_NO_TYPES = Message("tfdbg.no_types")
_NAME_LENGTH = 200
_INDEXED = re.compile(r"([0-9]{1,9})\.[0-9]{9,20}")
_NAMED = re.compile(r"(.+)\.([0-9]{1,4})\.[0-9]{0,20}")
_MISFIT = Message("tfdbg.misfit")
_UNLISTED = Message("tfdbg.unlisted")


class Skipped(NamedTuple):
    name: str
    reason: str


class Commands(NamedTuple):
    lines: list[str]
    skipped: list[Skipped]
    numbered: int  # how many files get a number, as their names would collide or be too long


class Naming(NamedTuple):
    """What one file holds. `problem` says why it cannot be used."""

    file: str
    tensor: Port | None
    type: str = ""
    problem: str | None = None
    values: Tensor | None = None
    damaged: bool = False


@dataclass(frozen=True)
class TfdbgCommands:
    path: Path
    count: int
    numbered: int  # files that need `tfdbg_rename`, as their names would collide or be too long
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class TfdbgRenaming:
    plan: tuple[Naming, ...]
    folder: Path | None  # None where only the plan was asked for
    notes: tuple[str, ...]


def tfdbg_commands(listing: PathLike, out: PathLike = ".") -> TfdbgCommands:
    """Write `tfdbg_commands.txt`, which saves each usable tensor of an `lt` listing."""
    parsed = read_listing(listing)
    if not parsed.tensors:
        raise OpdiffError(Message("tfdbg.holds_commands", listing=listing))
    lines, skipped, numbered = commands(parsed.tensors, time.time_ns() // 1000)
    path = publish(output_folder(out) / "tfdbg_commands.txt", "".join(f"{x}\n" for x in lines))
    return TfdbgCommands(path, len(lines), numbered, tuple(skipped), _notes(parsed))


def tfdbg_rename(
    sources: Sequence[PathLike], files: PathLike, out: PathLike | None = None
) -> TfdbgRenaming:
    """Work out which tensor each file in the folder `files` holds, and copy it to `out` so named.

    `sources` are the listing, the commands, or both. Without `out`, nothing is written.
    """
    parsed = [read_listing(source) for source in arguments.listed(sources)]
    if sum(bool(each.tensors) for each in parsed) > 1:
        raise OpdiffError(Message("tfdbg.one_listing"))
    listing = Listing(
        [row for each in parsed for row in each.tensors],
        [command for each in parsed for command in each.commands],
    )
    found = (name for name in list_folder(str(files))[0] if name.lower().endswith(".npy"))
    saved = sorted((name for name in found if not name.startswith(".")), key=numeric_order)
    plan = namings(listing, Path(files), saved)
    if not any(each.tensor for each in plan):
        raise OpdiffError(Message("tfdbg.nothing_listed", files=files))
    if out is None:
        return TfdbgRenaming(tuple(plan), None, _notes(listing))
    if Path(out).resolve() == Path(files).resolve():
        raise OpdiffError(Message("tfdbg.same_folder", out=out))
    return TfdbgRenaming(tuple(plan), _write(plan, listing, out), _notes(listing))


def _write(plan: Sequence[Naming], listing: Listing, out: PathLike) -> Path:
    ports = [row.port for row in listing.tensors] or [port for port, _ in listing.commands]
    place = {tf_nodes.true_port(port): number for number, port in enumerate(ports)}
    named = [(each.tensor, each) for each in plan if each.tensor]
    outputs: dict[str, dict[int, Entry]] = {}
    with recording(out, "tensorflow", "") as written:
        for port, each in sorted(
            named, key=lambda pair: (place.get(pair[0], 0), not pair[1].problem)
        ):
            slots = outputs.setdefault(port.op, {})
            if each.values is None:
                slots[port.slot] = unusable(
                    Message("tfdbg.problem", file=each.file, problem=each.problem), each.damaged
                )
            else:
                slots[port.slot] = written.save(*port, each.values.read())
            written.add(port.op, each.type, slots)
        written.notes += _notes(listing)
    return written.folder


def _notes(listing: Listing) -> tuple[str, ...]:
    if not listing.tensors:
        return (_NO_TYPES,)
    return tuple(tf_nodes.notes_about([(row.port.op, row.type) for row in listing.tensors]))


def commands(tensors: Sequence[ListedTensor], timestamp: int) -> Commands:
    names = [file_name(*tf_nodes.true_port(each.port), timestamp) for each in tensors]
    counts = Counter(name.casefold() for name in names)
    lines, skipped, numbered = [], [], 0
    for listed, name in zip(tensors, names, strict=True):
        reason = tf_nodes.why_unusable(listed.port, listed.type)
        if ">" in listed.port.op:
            reason = Message("tfdbg.redirect")
        if reason:
            skipped.append(Skipped(str(listed.port), reason))
            continue
        if counts[name.casefold()] > 1 or len(name) > _NAME_LENGTH:
            name = f"{listed.number}.{timestamp}.npy"
            numbered += 1
        lines.append(f"pt {listed.port} -n 0 -w {name}")
    return Commands(lines, skipped, numbered)


def namings(listing: Listing, folder: Path, files: Sequence[str]) -> list[Naming]:
    """The tensor in each file, where exactly one is possible."""
    listed = {each.port: each for each in listing.tensors}
    finder = _Finder(listing, files)
    found = [_naming(folder, file, finder.candidates(file), listed) for file in files]
    by_number = [each for each in found if finder.goes_by_number(each.file)]
    if misfit := next((each for each in by_number if each.problem in (_MISFIT, _UNLISTED)), None):
        raise OpdiffError(Message("tfdbg.numbers_untrusted", path=folder / misfit.file))
    claims = Counter(each.tensor for each in found if not each.problem)
    twice = Message("tfdbg.twice")
    return [
        each._replace(problem=twice, values=None, damaged=True)
        if not each.problem and claims[each.tensor] > 1
        else each
        for each in found
    ]


def _naming(
    folder: Path, file: str, candidates: Sequence[Port], listed: Mapping[Port, ListedTensor]
) -> Naming:
    if len(candidates) != 1:
        rivals = notes.some(list(map(str, candidates)))
        return Naming(
            file, None, problem=Message("tfdbg.rivals", rivals=rivals) if rivals else _UNLISTED
        )
    (port,) = candidates
    row = listed.get(port)
    naming = Naming(file, tf_nodes.true_port(port), tf_nodes.plain_type(row.type) if row else "")
    if reason := tf_nodes.why_unusable(port, row.type if row else ""):
        return naming._replace(problem=Message("tfdbg.it", reason=reason))
    values = read_npy(folder, file)
    if isinstance(values, Unreadable):
        said = values.reason.values if isinstance(values.reason, Message) else {}
        return naming._replace(problem=said.get("cause", values.reason), damaged=values.damaged)
    if row and not row.could_hold(values.nbytes):
        return naming._replace(problem=_MISFIT, damaged=True)
    return naming._replace(values=values)


class _Finder:
    def __init__(self, listing: Listing, files: Iterable[str]) -> None:
        self._has_commands = bool(listing.commands)
        self._by_number = {each.number: each.port for each in listing.tensors}
        self._present = {_key(file) for file in files if not self._has_commands}
        self._present |= {_stem(file) for file in files}
        # Every name that a tensor's file may have been meant to have.
        meant = [(_stem(file), port) for port, file in listing.commands] or [
            (f"{mangle(spelling.op)}.{spelling.slot}.", each.port)
            for each in listing.tensors
            for spelling in {each.port, tf_nodes.true_port(each.port)}
        ]
        self._meant = sorted((name.casefold(), name, port) for name, port in meant)

    def goes_by_number(self, file: str) -> bool:
        return not self._has_commands and _INDEXED.fullmatch(_stem(file)) is not None

    def candidates(self, file: str) -> list[Port]:
        if self.goes_by_number(file):
            port = self._by_number.get(int(file.partition(".")[0]))
            return [port] if port else []
        key = _stem(file) if self._has_commands else _key(file)
        start = bisect_left(self._meant, (key.casefold(),))
        end = bisect_left(self._meant, (key.casefold() + "\U0010ffff",))
        matches = self._meant[start:end]
        whole = [match for match in matches if match[0] == key.casefold()]
        # Where a disk ignores case, names that differ only so were written to one file.
        ports = (
            port for _, name, port in whole or matches if name == key or name not in self._present
        )
        return list(dict.fromkeys(ports))


def _stem(file: str) -> str:
    """NumPy adds .npy to whatever is left of a name, even to half of that suffix."""
    return re.sub(r"(\.np?)?(\.npy)?$", "", file, count=1, flags=re.IGNORECASE)


def _key(file: str) -> str:
    """The start of a file's name, without its time and with the operator's name spelled one way."""
    stem = _stem(file)
    if found := _NAMED.fullmatch(stem):
        return f"{mangle(found[1])}.{found[2]}."
    return mangle(re.sub(r"\.[0-9]{0,4}$", "", stem))  # cut within the name or the output number
