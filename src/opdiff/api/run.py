"""`opdiff run`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.arguments import listed
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, vacated
from opdiff.core.messages import Message
from opdiff.pipeline.answers import replacing_answer

if TYPE_CHECKING:
    from opdiff.core.layouts import Shape
    from opdiff.core.result import Comparison
    from opdiff.devices.choosing import DeviceChoice
    from opdiff.frameworks.inputs import Given

_TENSORS = "device_run"  # the folder, below `out`


def run(
    model: PathLike,
    out: PathLike | None = None,
    *,
    inputs: Given | None = None,
    shapes: Mapping[str, Shape] | None = None,
    weights: PathLike | None = None,
    seed: int = 0,
    device: DeviceChoice | None = None,
    device_command: str | Sequence[str] | None = None,
    om: PathLike | None = None,
    soc_version: str | None = None,
    pixels: Sequence[PathLike] = (),
    timeout: float | None = None,
    precision: str | None = None,
    keep_float32: Sequence[str] = (),
    keep_unquantised: Sequence[str] = (),
    passes_off: Sequence[str] = (),
    build_args: str | Sequence[str] = (),
    tolerance: float | None = None,
    output_kinds: Mapping[str, str] | None = None,
    junit: PathLike | None = None,
    jobs: int | None = None,
    announce: Callable[[str], None] | None = None,
) -> Comparison:
    """Build and run a model on a device, and name the operators that make it differ.

    `device` is a name, by default "ascend", or a function from a model's path and its inputs to
    its outputs by name. Inputs that are not given are seeded, and one may be a folder of samples.
    Reports and tensors are kept only if `out` is given. `announce` is told each step.
    """
    with replacing_answer(out, junit):
        from opdiff.core.options import Options
        from opdiff.devices.choosing import build_options, opened_device
        from opdiff.engine.workers import workers
        from opdiff.pipeline.checks import settings_of
        from opdiff.pipeline.comparison import reported
        from opdiff.pipeline.on_device.answer import examine
        from opdiff.pipeline.on_device.bench import Bench
        from opdiff.pipeline.on_device.subject import subject_of

        options = Options(tolerance=tolerance, output_kinds=output_kinds, junit=junit)
        settings_of(options)
        subject = subject_of(model, inputs, shapes, weights, seed)
        with (
            opened_device(device, device_command, timeout, om, soc_version, pixels) as chosen,
            tempfile.TemporaryDirectory(prefix="opdiff-") as scratch,
            workers(jobs) as pool,
        ):
            build = build_options(
                chosen, subject.source.framework, subject.model.by_name,
                precision, keep_float32, keep_unquantised, passes_off, build_args,
            )  # fmt: skip
            folder = output_folder(scratch if out is None else out) / _TENSORS
            _refuse_inside(folder, (model, weights, om, *listed(pixels), *(inputs or {}).values()))
            bench = Bench(chosen, announce)
            found, _ = examine(bench, subject, build, output_folder(vacated(folder)), options, pool)
            result = reported(*found, None if out is None else folder.parent, options, pool)
    if out is not None and result.device and (smallest := result.device.smallest):
        return result.changed(files={**result.files, "smallest": str(Path(out, smallest.path))})
    return result


def _refuse_inside(folder: Path, given: Iterable[object]) -> None:
    """That folder is about to be set aside."""
    moved = folder.resolve()
    for path in given:
        if isinstance(path, str | os.PathLike) and Path(path).resolve().is_relative_to(moved):
            raise OpdiffError(Message("run.inside_out", path=path, out=folder.parent))
