"""`opdiff.replay_step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opdiff.api.compare import compare
from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.result import Comparison
from opdiff.formats.runs import read_run
from opdiff.formats.setup import read_state
from opdiff.pairing.recordings import are_recordings
from opdiff.pipeline.answers import replacing_answer

if TYPE_CHECKING:
    import torch


def replay_step(
    actual: PathLike,
    model: torch.nn.Module,
    step: Callable[[Any], object],
    out: PathLike | None = None,
    *,
    jobs: int | None = None,
) -> Comparison:
    """Replay one recorded step of a long run, from the device's own weights and optimiser state.

    So nothing that earlier steps did can hide a fault of this one, or pass for one. `step(model)`
    runs that step's batch. The model and its optimiser are as they were afterwards.
    """
    import_extra("torch", "torch")
    from opdiff.frameworks import torch_start
    from opdiff.frameworks.torch_state import restoring

    with replacing_answer(out, None):
        if not (hasattr(model, "named_modules") and callable(step)):
            raise OpdiffError(Message("recordings.model_and_step"))
        device = read_run(actual)
        if not are_recordings(device, device):
            raise OpdiffError(Message("recordings.not_recorded", path=device.path))
        resumed = torch_start.resuming(step, device, read_state(device.path))
    with restoring(model):
        torch_start.load_weights(model, device)
        return compare(device.path, out=out, jobs=jobs, model=model, step=resumed)
