"""`opdiff.record`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.errors import import_extra
from opdiff.core.files import PathLike

if TYPE_CHECKING:
    import torch


@contextmanager
def record(model: torch.nn.Module, out: PathLike) -> Iterator[Path]:
    """Save a PyTorch model's weights, and each module's inputs, outputs and gradients, in `out`.

        with opdiff.record(model, "cpu_step"):
            loss_of(model(batch)).backward()

    The model runs as it otherwise would, on its own device. Yields the folder.
    """
    import_extra("torch", "torch")
    from opdiff.tools.record_step import recording_step

    with recording_step(model, out) as folder:
        yield folder
