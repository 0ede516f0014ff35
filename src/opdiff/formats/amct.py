"""AMCT's files: the record of scales that it writes, and the configuration that it reads."""

from __future__ import annotations

import math
from collections.abc import Iterable

from opdiff.core.codes import Scale
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.formats.escapes import quoted

CONFIG = "amct_skip_layers.cfg"


def read_record(path: PathLike) -> dict[str, Scale]:
    """The scale of each quantised layer's input, by the layer's name."""
    from opdiff.formats.prototxt import read_fields

    scales = {}
    for entry in read_fields(path).each("record"):
        if not (steps := entry.texts("value", "scale_d")):
            continue  # only its weights are quantised
        name, offsets = "".join(entry.texts("key")), entry.texts("value", "offset_d")
        try:
            scales[name] = Scale(float(steps[0]), int(offsets[0]) if offsets else 0)
        except ValueError:
            scales[name] = Scale(math.nan, 0)
        if not 0 < scales[name].step < math.inf:
            raise OpdiffError(Message("quantisation.bad_scale", path=path, layer=name))
    if not scales:
        raise OpdiffError(Message("quantisation.not_a_record", path=path))
    return scales


def encode_config(skipped: Iterable[str]) -> str:
    """The simplified configuration, in protobuf's text form."""
    return "".join(f"skip_layers: {quoted(name)}\n" for name in skipped)
