"""Running one tensor's error through the model, to its outputs."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from opdiff.core import boxes
from opdiff.core.codes import coding_of
from opdiff.core.errors import OpdiffError
from opdiff.diagnosis.flow import Reading
from opdiff.diagnosis.outputs.of_samples import relative_error
from opdiff.diagnosis.tolerance.levels import UNBOUNDED
from opdiff.replay.own_error import OwnError
from opdiff.replay.protocol import Declined

if TYPE_CHECKING:
    from opdiff.replay.sources.model import Model


def propagated(reading: Reading | None, own: OwnError | None, model: Model) -> float | None:
    """What a tensor's error does to the model's outputs. With `own`, only its own error."""
    if not (reading and reading.row.origin in model.values):
        return None
    with suppress(Declined, OpdiffError):
        values, reference = reading.sides()
        if own and values.dtype.kind == "f":
            if coding := coding_of(reading.row.actual):
                reference = reference.clip(*coding.ends)
            values = reference + (values - own.replay.run(boxes.whole(values.shape)))
        results = model.outputs_given({reading.row.origin: values})
        sound = ((x, model.reference(model.values[port])) for port, x in results.items())
        errors = (relative_error(x, tensor.read(), UNBOUNDED) for x, tensor in sound if tensor)
        return max(errors, default=0.0)
    return None
