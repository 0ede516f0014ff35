"""What the user named, to a device and its build options."""

from __future__ import annotations

import math
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

from opdiff.core.arguments import listed
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike
from opdiff.core.messages import Message, sentences
from opdiff.devices.protocol import TIME_LIMIT, BuildOptions, Device
from opdiff.devices.users_own import CommandDevice, FunctionDevice, Runner

DeviceChoice = str | Device | Runner

# The module and class of each. A class takes what follows the colon, and the time limit.
DEVICES = {
    "ascend": ("ascend", "Ascend"),
    "onnxruntime": ("onnx_runtime", "OnnxRuntime"),
    "openvino": ("open_vino", "OpenVino"),
    "emulator": ("emulated", "EmulatedDevice"),
}
_FOREVER = 1e8  # seconds; the system cannot wait much longer
_FLAGS = {
    "keep_float32": "--keep-float32",
    "keep_unquantised": "--keep-unquantised",
    "passes_off": "--pass-off",
    "arguments": "--build-args",
}


@contextmanager
def opened_device(
    choice: DeviceChoice | None = None,
    command: str | Sequence[str] | None = None,
    timeout: float | None = None,
    om: PathLike | None = None,
    soc_version: str | None = None,
    pixels: Sequence[PathLike] = (),
) -> Iterator[Device]:
    limit = TIME_LIMIT if timeout is None else timeout
    if not 0 < limit < math.inf:
        raise OpdiffError(Message("device.bad_timeout"))
    limit = min(limit, _FOREVER)
    if choice is not None and command is not None:
        raise OpdiffError(Message("device.two_devices"))
    choice = "ascend" if choice is None and command is None else choice
    name, _, target = choice.strip().partition(":") if isinstance(choice, str) else ("", "", "")
    given = {"om": om and Path(om), "soc": soc_version, "pixels": [*map(Path, listed(pixels))]}
    own = {key: value for key, value in given.items() if value}
    if own and name.lower() != "ascend":
        raise OpdiffError(Message("device.only_ascend"))
    if command is not None:
        device: Device = CommandDevice(_words(command), limit)
    elif isinstance(choice, Device):
        device = choice
    elif callable(choice):
        device = FunctionDevice(choice)
    elif name.lower() in DEVICES:
        module, kind = DEVICES[name.lower()]
        device = getattr(import_module(f"opdiff.devices.{module}"), kind)(target, limit, **own)
    else:
        unknown = Message("device.unknown", name=str(choice), known=list(DEVICES))
        raise OpdiffError(sentences(unknown, nearest(name, DEVICES)))
    with closing(device):
        yield device


def build_options(
    device: Device,
    framework: str,
    nodes: Collection[str],
    precision: str | None = None,
    keep_float32: Sequence[str] = (),
    keep_unquantised: Sequence[str] = (),
    passes_off: Sequence[str] = (),
    arguments: str | Sequence[str] = (),
) -> BuildOptions:
    """Refuses what the device cannot do, and what would silently do nothing."""
    if framework not in device.frameworks:
        raise OpdiffError(Message("device.framework", device=device.name, framework=framework))
    if precision and precision not in device.precisions:
        known = device.precisions
        raise OpdiffError(
            Message("device.precision", device=device.name, name=precision, known=known)
        )
    lists = (tuple(listed(each)) for each in (keep_float32, keep_unquantised, passes_off))
    options = BuildOptions(precision, *lists)._replace(arguments=_words(arguments))
    for field, flag in _FLAGS.items():
        if getattr(options, field) and field not in device.supports:
            raise OpdiffError(Message("device.unsupported", device=device.name, flag=flag))
    if options.keep_float32 and (precision or device.default_precision) == "float32":
        raise OpdiffError(Message("device.already_float32"))
    if options.keep_unquantised and "int8" in device.precisions and precision != "int8":
        raise OpdiffError(Message("device.not_quantised"))
    for name in (*options.keep_float32, *options.keep_unquantised):
        if name not in nodes:
            raise OpdiffError(sentences(Message("device.no_node", name=name), nearest(name, nodes)))
    return options


def _words(given: str | Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except ValueError as error:
        raise OpdiffError(Message("device.bad_quotes", text=given)) from error
