"""`opdiff fix`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message
from opdiff.pipeline.answers import replacing_answer

if TYPE_CHECKING:
    from opdiff.core.fix import Fix
    from opdiff.core.layouts import Shape
    from opdiff.devices.choosing import DeviceChoice
    from opdiff.frameworks.inputs import Given

MAX_BUILDS = 100
_LEAST_BUILDS = 3  # the model as it is, watched, and with one mend


def fix(
    model: PathLike,
    out: PathLike = "opdiff-fix",
    *,
    max_builds: int = MAX_BUILDS,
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
    jobs: int | None = None,
    announce: Callable[[str], None] | None = None,
) -> Fix:
    """Find build options, or an equivalent graph, with which a model is right on a device.

    The keywords are those of `run`. `out` gets the reports, and what it takes to make the build
    that the device confirmed. A search that was interrupted, or ran out of builds, goes on there.
    """
    with replacing_answer(out, None), ExitStack() as stack:
        from opdiff.core.options import Options
        from opdiff.devices.choosing import build_options, opened_device
        from opdiff.engine.workers import workers
        from opdiff.pipeline.checks import settings_of
        from opdiff.pipeline.fixing import handing_over
        from opdiff.pipeline.fixing.trials import RationedBench
        from opdiff.pipeline.on_device.subject import subject_of

        if max_builds < _LEAST_BUILDS:
            raise OpdiffError(Message("fix.too_few_builds", least=_LEAST_BUILDS))
        options = Options(tolerance=tolerance, output_kinds=output_kinds)
        settings_of(options)
        subject = subject_of(model, inputs, shapes, weights, seed)
        replaced = [Path(out, name).resolve() for name in handing_over.REPLACED]
        for path in (model, weights, om, *(inputs or {}).values()):
            real = Path(path).resolve() if isinstance(path, str | os.PathLike) else None
            if real and not {real, *real.parents}.isdisjoint(replaced):
                raise OpdiffError(Message("run.inside_out", path=path, out=out))
        chosen = stack.enter_context(
            opened_device(device, device_command, timeout, om, soc_version, pixels)
        )
        build = build_options(
            chosen, subject.source.framework, subject.model.by_name,
            precision, keep_float32, keep_unquantised, passes_off, build_args,
        )  # fmt: skip
        handing_over.set_aside_earlier(folder := output_folder(out), build)
        bench, pool = (
            RationedBench(chosen, max_builds, announce),
            stack.enter_context(workers(jobs)),
        )
        stack.callback(bench.release)
        return handing_over.fixed(bench, subject, build, folder, options, pool, not pixels)
