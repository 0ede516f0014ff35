"""`opdiff.record`."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.files import PathLike
from opdiff.core.messages import Message

if TYPE_CHECKING:
    import torch


@contextmanager
def record(
    model: torch.nn.Module,
    out: PathLike,
    *,
    statistics: bool = False,
    modules: Sequence[str] = (),
    steps: Container[int] | None = None,
    full: Iterable[int | Literal["nan"]] = (),
    first_step: int = 0,
) -> Iterator[Path]:
    """Save a PyTorch model's weights, and each module's inputs, outputs and gradients, in `out`.

        with opdiff.record(model, "cpu_step"):
            loss_of(model(batch)).backward()

    The model runs as it otherwise would, on its own device. Yields the folder.

    With `statistics`, the block is a whole training run, and only a few figures of each tensor are
    kept. `modules` are patterns of the names to watch, and `steps` the steps. `full` names steps
    to save in full, and "nan" the first that holds a NaN. A resumed run gives its `first_step`.
    """
    import_extra("torch", "torch")
    if statistics:
        from opdiff.tools.record_run import recording_run

        patterns = [modules] if isinstance(modules, str) else list(modules)
        whole = [full] if isinstance(full, str | int) else full
        recorder = recording_run(model, out, patterns, steps, whole, first_step)
    elif modules or steps is not None or full or first_step:
        raise OpdiffError(Message("drift.needs_statistics"))
    else:
        from opdiff.tools.record_step import recording_step

        recorder = recording_step(model, out)
    with recorder as folder:
        yield folder
