"""The way through for a PyTorch recording: its reference, and how it is replayed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opdiff.core.calls import is_on_rank
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import Run
from opdiff.formats.runs import find_runs, read_run
from opdiff.pairing.planning import Planned
from opdiff.pairing.recordings import are_recordings
from opdiff.replay.protocol import Recorded


def record_reference(actual: PathLike | Run, folder: Path, options: Options) -> None:
    """Record the user's step on the reference device, and leave the model as it was."""
    from opdiff.frameworks.torch_state import restoring
    from opdiff.tools.record import record

    assert options.step
    run = actual if isinstance(actual, Run) else read_run(_first_rank(actual))
    if not are_recordings(run, run):
        raise OpdiffError(Message("recordings.not_recorded", path=run.path))
    with restoring(options.model), record(options.model, folder):
        options.step(options.model)


def _first_rank(folder: PathLike) -> PathLike:
    return next(iter(find_runs(folder, most=1)), folder) if os.path.isdir(folder) else folder


@contextmanager
def replaying(planned: Planned, options: Options) -> Iterator[Recorded | None]:
    actual, reference, plan = planned.actual, planned.reference, planned.plan
    if plan.is_alone or not are_recordings(actual, reference):
        yield None
    elif planned.ported and (options.step is None or is_on_rank(actual.ops[0].name)):
        # The model computes no rank's part of a sum, so for ranks it only gives the reference.
        from opdiff.replay.sources.recorded.port_plain import PortPlain

        yield PortPlain(planned.ported, plan.graph)
    elif options.step is None:
        from opdiff.replay.sources.recorded.same_code import SameCode

        yield SameCode(actual, reference, plan.graph)
    else:
        import tempfile

        from opdiff.replay.sources.recorded.ported import PortWithModel
        from opdiff.replay.sources.recorded.with_model import WithModel

        with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch:
            model, step, folder = options.model, options.step, Path(scratch)
            if planned.ported:
                yield PortWithModel(model, step, planned.ported, plan.graph, folder)
            else:
                yield WithModel(model, step, actual, plan.graph, folder)
