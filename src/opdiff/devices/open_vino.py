"""`--device openvino[:DEVICE]`."""

from __future__ import annotations

from importlib.util import find_spec

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.devices.hosted import HostedDevice, settings_of
from opdiff.devices.protocol import TIME_LIMIT, BuildOptions, Source

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_SCRIPT = """\
import sys

# Importing OpenVINO imports its converter if it can, and that sends telemetry.
sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
import openvino

core = openvino.Core()
model = core.read_model({path!r})
if shapes := {shapes!r}:
    model.reshape(shapes)

precision = {precision!r}
properties = {{"INFERENCE_PRECISION_HINT": precision, **{settings!r}}}
built = core.compile_model(model, {target!r}, properties)
if (used := built.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != precision:
    raise RuntimeError("It would compute in " + used + ", but --precision is " + precision + ".")


def run(inputs):
    results = built({{each: inputs[min(each.names & {{*inputs}})] for each in built.inputs}})
    return dict(zip({outputs!r}, results.to_tuple()))
"""


class OpenVino(HostedDevice):
    precisions = tuple(_TYPES)
    supports = frozenset({"arguments"})  # its mark for float32 does nothing in bfloat16

    def __init__(self, target: str = "", limit: float = TIME_LIMIT) -> None:
        if not find_spec("openvino"):  # it is imported only in the child
            raise OpdiffError(Message("device.no_openvino"))
        super().__init__(f"openvino:{target}" if target else "openvino", limit)
        self._target = target.upper() or "CPU"

    def script(self, source: Source, options: BuildOptions) -> str:
        """The user's own arguments are properties of the device."""
        fixed = source.shapes[0] if len(source.shapes) == 1 else {}
        return _SCRIPT.format(
            path=str(source.path),
            shapes={name: list(shape) for name, shape in fixed.items()},
            precision=_TYPES[options.precision or "float32"],
            target=self._target,
            settings=settings_of(options.arguments),
            outputs=list(source.outputs),
        )
