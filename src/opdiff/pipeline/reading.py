"""Reading both sides of a comparison. A run of thousands of files gets a process of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from opdiff.compat.runs import read_run
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.options import Options
from opdiff.core.packed_list import PackedList, compacted
from opdiff.core.run import RECORD_PARTS, Run
from opdiff.engine.workers import Workers
from opdiff.formats.graphs import parsed

_WORTH_A_PROCESS = 1500  # files


def read_sides(
    actual: PathLike | Run, reference: PathLike | Run | None, options: Options, pool: Workers
) -> tuple[Run, Run, Options]:
    """Both runs, and the options with their graph's file parsed. No reference means `actual`."""

    def read(side: PathLike | Run) -> Run:
        return side if isinstance(side, Run) else read_run(side, options.merge_slices)

    def packed(side: PathLike | Run) -> Run:
        run = read(side)
        is_packed = isinstance(run.ops, PackedList)
        return run if is_packed else replace(run, ops=PackedList(RECORD_PARTS, run.ops))

    def the_rest(side: PathLike | Run) -> tuple[Run, Options]:
        return read(side), options._replace(graph=parsed(options.graph))

    if reference is not None and pool.size > 1 and _has_many_files(actual):
        tasks: list[Callable[[], Any]] = [partial(the_rest, reference), partial(packed, actual)]
        with suppress(OpdiffError):  # raised again below, where the errors keep their order
            (theirs, options), ours = pool.run_in_python(tasks, 1)
            return replace(ours, ops=compacted(ours.ops, RECORD_PARTS)), theirs, options
    ours = read(actual)
    return ours, ours if reference is None else read(reference), options


def _has_many_files(side: PathLike | Run) -> bool:
    """In the folder itself or, as with a device's tree, at the end of its only branch."""
    with suppress(OSError):
        while not isinstance(side, Run):
            with os.scandir(side) as listing:
                entries = list(islice(listing, _WORTH_A_PROCESS))
            if len(entries) != 1:
                return len(entries) == _WORTH_A_PROCESS
            side = entries[0].path
    return False
