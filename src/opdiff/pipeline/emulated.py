"""An emulated run, judged as `compare` judges a device's."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.files import PathLike
from opdiff.core.options import Options
from opdiff.engine.workers import Workers
from opdiff.pipeline.comparison import diagnosed
from opdiff.pipeline.sources import read_and_plan

if TYPE_CHECKING:
    from opdiff.emulation.emulator import Emulator


def agrees(
    emulator: Emulator, model: PathLike, weights: PathLike | None, kinds: Mapping[str, str]
) -> bool:
    """Whether `compare` passes the run. Only that shows whether a few ties changed the results."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        emulator.write_dumps(folder / "npu")
        emulator.write_reference(folder / "reference")
        emulator.write_graph(graph := folder / "graph.json")
        options = Options(graph, model=model, weights=weights, output_kinds=kinds)
        planned = read_and_plan(folder / "npu", folder / "reference", options)
        return diagnosed(planned, options, Workers(), with_trials=False).verdict == "agree"
