"""What a statistics dump keeps of a tensor."""

from __future__ import annotations

from typing import NamedTuple

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message


class Summary(NamedTuple):
    """None is a figure that was not kept. An extreme is NaN or inf if the tensor holds one."""

    max: float | None = None
    min: float | None = None
    mean: float | None = None
    norm: float | None = None  # Euclidean
    checksum: str | None = None


def no_values() -> bytes:
    """The `fetch` of a tensor of which there is only a summary."""
    raise OpdiffError(Message("summaries.no_values"))
