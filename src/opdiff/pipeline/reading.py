"""Reading both sides of a comparison. A run of thousands of files gets a process of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from opdiff.compat.runs import read_run
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.options import Options
from opdiff.core.run import Run
from opdiff.engine.workers import Workers
from opdiff.formats.graphs import parsed

_WORTH_A_PROCESS = 1500  # files


def read_sides(
    actual: PathLike | Run, reference: PathLike | Run | None, options: Options, pool: Workers
) -> tuple[Run, Run, Options]:
    """Both runs, and the options, whose graph may now be parsed. No reference means `actual`."""

    if reference is not None and pool.size > 1 and _has_many_files(actual):
        here = partial(_reference_and_graph, reference, options)
        tasks: list[Callable[[], Any]] = [here, partial(_read, actual, options)]
        with suppress(OpdiffError):  # raised again below, where the errors keep their order
            (theirs, options), ours = pool.run_in_python(tasks, 1)
            return ours, theirs, options
    try:
        ours = _read(actual, options)
        return ours, ours if reference is None else _read(reference, options), options
    except OpdiffError as error:
        is_tree = getattr(error.message, "code", "") == "formats.several_runs"
        if is_tree and not (isinstance(actual, Run) or isinstance(reference, Run | None)):
            from opdiff.pipeline.ranks import joined_sides

            if sides := joined_sides(actual, reference):
                return *sides, options
        raise


def _read(side: PathLike | Run, options: Options) -> Run:
    return side if isinstance(side, Run) else read_run(side, options.merge_slices)


def _reference_and_graph(side: PathLike | Run, options: Options) -> tuple[Run, Options]:
    return _read(side, options), options._replace(graph=parsed(options.graph))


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
