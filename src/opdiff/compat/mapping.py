"""The vendor's `-map`: which file answers which, from names and headers alone."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from opdiff.compat import csv_file
from opdiff.compat.csv_file import Mapped
from opdiff.compat.tables import csv_columns
from opdiff.core.files import PathLike, output_folder, publish_timed
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import Run
from opdiff.formats.runs import find_runs
from opdiff.pairing.planning import Planned


class Pairs(NamedTuple):
    tensors: tuple[Mapped, ...]
    notes: tuple[str, ...]
    path: Path | None
    damage: tuple[str, ...]  # each names a file and the cause


def list_pairs(planned: Planned, options: Options, out: PathLike | None) -> Pairs:
    plan, tensors = planned.plan, []
    for row in plan.rows:
        name = row.name if row.direction else None
        paths = [view.tensor.path if view else None for view in (row.actual, row.reference)]
        tensors.append(Mapped(row.op, name, *paths))
    path = None
    if out is not None:
        table = csv_file.mapping(
            tensors, plan.graph, plan.groups, csv_columns(planned, options, [])
        )
        path = publish_timed(output_folder(out), "mapping_{time}.csv", table)
    damage = dict.fromkeys(row.reason for row in plan.rows if row.skip == "damaged")
    return Pairs(tuple(tensors), plan.notes, path, tuple(damage))


def side_of(path: PathLike | None, is_device: bool) -> PathLike | Run:
    """The graph's operators are worth listing before there are any tensors."""
    if path is None:
        return Run("", [], is_device)
    if os.path.isdir(path) and not find_runs(path) and not any(Path(path).glob("*.npy")):
        return Run(os.fspath(path), [], is_device, notes=(Message("compat.no_tensors", path=path),))
    return path
