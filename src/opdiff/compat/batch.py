"""The vendor's batch mode: a folder of graphs, several devices or models, and one reference."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from opdiff.core.batch import Batch, Member
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish_timed
from opdiff.core.messages import Message
from opdiff.core.result import Comparison
from opdiff.formats.runs import find_runs


def batch_runs(actual: PathLike) -> dict[Path, list[Path]]:
    """The last step of each device and model, with its earlier ones. Nothing for a lone run."""
    runs = find_runs(actual) if os.path.isdir(actual) else []
    steps: dict[Path, list[Path]] = {}
    for run in map(Path.absolute, runs if len(runs) > 1 else []):
        steps.setdefault(run.parent if _is_step(run) else run, []).append(run)
    return {last: earlier for *earlier, last in steps.values()}


def compare_batch(
    runs: dict[Path, list[Path]],
    out: PathLike,
    compare: Callable[[Path, Path, list[str]], Comparison],
) -> Batch:
    """`compare` gets a run, its folder and its notes. Tables lie in `out`, as the vendor's do."""
    folder = output_folder(out)
    shared = len(Path(os.path.commonpath(list(runs))).parts)
    members = []
    for run, earlier in runs.items():
        own = "_".join(run.parts[min(shared, len(run.parts) - (4 if _is_step(run) else 1)) :])
        left_out = Message("trees.earlier_steps", last=run.name, steps=[x.name for x in earlier])
        try:
            result = compare(run, folder / own, [left_out] if earlier else [])
        except OpdiffError as error:
            members.append(Member(run, None, error.message))
            continue
        prefix = f"{run.parts[-4]}_{run.parts[-3]}_{run.name}" if _is_step(run) else own
        table = Path(result.files["csv"]).read_bytes()
        path = publish_timed(folder, prefix + "_result_{time}.csv", table)
        members.append(Member(run, replace(result, files={**result.files, "csv": str(path)})))
    return Batch(tuple(members))


def _is_step(run: Path) -> bool:
    """Whether it lies at device/model/model id/step."""
    parts = run.absolute().parts
    return len(parts) > 4 and parts[-1].isdigit() and parts[-2].isdigit()
