"""opdiff_statistics.jsonl: the statistics of a whole training run, on one rank.

The first line describes the run, and each further line one step. docs/reference/formats.md has
the keys. Every later release must open these.
"""

from __future__ import annotations

import os
import re
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.errors import DamagedFile, OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.formats.documents import checked

NAME = "opdiff_statistics.jsonl"
VERSION = 1
SAMPLES = 12  # elements of a tensor, the same in every run
# In the order in which a step makes them. Each is a tensor's root mean square, except `loss`,
# `floors` (an update's own error), `lost` (the share of the step's update) and `product` (the own
# error of a few elements of a `forward`, `backward` or `gradient`, which is its part).
KINDS = (
    *("weight", "input", "forward", "loss", "backward"),
    *("gradient", "state", "update", "floors", "lost", "product"),
)
SAMPLED = ("weight", "input", "forward", "backward")
TURNS = 3  # a layer's products are checked in one of this many steps, and are 0 in the others
TRAINED = "requires_grad"  # a setting of a module: none of its own weights is frozen
_RANK = re.compile(r"rank(\d+)")


class Quantity(NamedTuple):
    kind: str
    name: str  # of a module or a weight
    part: str = ""  # which output, or which tensor of the optimiser's state


class LogHeader(NamedTuple):
    settings: Mapping[str, Any]
    modules: Mapping[str, Mapping[str, Any]]  # each one's settings, and its `type`


class LoggedStep(NamedTuple):
    number: int
    quantities: Sequence[Quantity]  # one object, while they stay the same
    figures: Array  # one for each
    samples: Array  # a row for each of a kind in SAMPLED
    optimisers: Sequence[Mapping[str, Any]]  # the settings of each group of weights
    is_skipped: bool  # by a loss scaler


def logs_in(root: PathLike) -> dict[int, Path]:
    """By rank. `root` is a run's folder, or one rank's."""
    found, root = {}, Path(root)
    with suppress(OSError):  # a file, or nothing
        # Every comparison asks, and `glob` is slow among 100,000 dumps.
        folders = [root / name for name in os.listdir(root) if name.startswith("rank")]
        for folder in (x for x in (*folders, root) if (x / NAME).is_file()):
            if (rank := _RANK.fullmatch(folder.absolute().name)) or folder == root:
                found[int(rank[1]) if rank else 0] = folder / NAME
    return dict(sorted(found.items()))


class LogWriter:
    def __init__(self, stream: BinaryIO, header: LogHeader) -> None:
        self._stream = stream
        self._numbers: dict[Quantity, int] = {}
        self._order: Sequence[Quantity] = ()
        self._write({"version": VERSION, **header._asdict()})

    def add(self, step: LoggedStep) -> None:
        line = {"step": step.number, "optimizers": step.optimisers, "skipped": step.is_skipped}
        if step.quantities != self._order:
            line["new"] = [list(x) for x in step.quantities if x not in self._numbers]
            line["order"] = [
                self._numbers.setdefault(x, len(self._numbers)) for x in step.quantities
            ]
            self._order = step.quantities
        with np.errstate(over="ignore"):
            values = np.concatenate([step.figures, step.samples.ravel()]).astype("<f4")
        self._write(line | {"values": b64encode(values.tobytes()).decode()})

    def _write(self, line: Mapping[str, Any]) -> None:
        self._stream.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self._stream.flush()  # so that a run that is killed, or still goes on, can be compared


def read_header(path: Path) -> LogHeader:
    try:
        line = next(_lines(path), {})
        if (version := checked(line.get("version"), int, "version")) > VERSION:
            raise OpdiffError(Message("manifest.newer", path=path, version=version, most=VERSION))
        settings, modules = (checked(line.get(key), dict, key) for key in LogHeader._fields)
        return LogHeader(settings, {k: checked(x, dict, k) for k, x in modules.items()})
    except DamagedFile as error:
        raise DamagedFile(Message("drift.damaged", path=path, line=1, error=error)) from error


def read_steps(path: Path) -> Iterator[LoggedStep]:
    known: list[Quantity] = []
    order: list[Quantity] = []
    lines, number, rows, last = _lines(path), 2, 0, -1
    next(lines, None)
    try:
        for line in lines:
            if "order" in line:
                known += (Quantity(*(checked(x, str, "new") for x in each)) for each in line["new"])
                order = [known[place] for place in line["order"]]
                rows = sum(each.kind in SAMPLED for each in order)
            if (step := checked(line.get("step"), int, "step")) <= last:
                raise DamagedFile(Message("drift.out_of_order", step=step, last=last))
            values = np.frombuffer(b64decode(line["values"]), "<f4")
            figures, samples = values[: len(order)], values[len(order) :].reshape(rows, SAMPLES)
            groups = [checked(x, dict, "optimizers") for x in line["optimizers"]]
            figures = figures.reshape(len(order))
            yield LoggedStep(step, order, figures, samples, groups, line.get("skipped") is True)
            number, last = number + 1, step
    except (DamagedFile, LookupError, TypeError, ValueError) as error:
        raise DamagedFile(Message("drift.damaged", path=path, line=number, error=error)) from error


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as stream:
            while text := stream.readline(limits.TEXT_BYTES):
                try:
                    if text.strip():
                        yield checked(orjson.loads(text.removeprefix(b"\xef\xbb\xbf")), dict, NAME)
                except orjson.JSONDecodeError as error:
                    if text.endswith(b"\n") or stream.read(1):  # or else it is being written
                        raise DamagedFile(Message("drift.not_json", cause=error.msg)) from error
    except OSError as error:
        raise OpdiffError(Message("core.unreadable", path=path, cause=error.strerror)) from error
