"""`--device onnxruntime[:PROVIDER]`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opdiff.devices.hosted import HostedDevice, settings_of
from opdiff.devices.protocol import TIME_LIMIT, BuildOptions, Source

_START = """\
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

ort.disable_telemetry_events()
model = {path!r}
"""
_FLOAT16 = """
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

keep_float32 = {keep!r}
model = convert_float_to_float16(onnx.load(model), keep_io_types=True, node_block_list=keep_float32)
model = model.SerializeToString()
"""
_SESSION = """
providers = ort.get_available_providers()
known = {{name.lower().removesuffix("executionprovider"): name for name in providers}}
if {provider!r} not in known:
    raise ValueError("It has only these providers: " + ", ".join(known))
provider = known[{provider!r}]
session = ort.InferenceSession(
    model,
    providers=[(provider, {settings!r})],
    disabled_optimizers={passes_off!r},
    enable_fallback=0,
)
if provider not in session.get_providers():
    raise RuntimeError(provider + " did not start.")


def run(inputs):
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs)))
"""
_PASSES = (
    "ConvAddFusion ConvMulFusion ConvBNFusion ConvActivationFusion MatMulAddFusion GemmSumFusion"
)


class OnnxRuntime(HostedDevice):
    precisions = ("float32", "float16")
    supports = frozenset({"keep_float32", "passes_off", "arguments"})

    def __init__(self, provider: str = "", limit: float = TIME_LIMIT) -> None:
        super().__init__(f"onnxruntime:{provider}" if provider else "onnxruntime", limit)
        self._provider = (provider or "cpu").lower().removesuffix("executionprovider")

    def script(self, source: Source, options: BuildOptions) -> str:
        """The user's own arguments are the provider's options, each as KEY=VALUE."""
        narrowing = _FLOAT16 if options.precision == "float16" else ""
        return (_START + narrowing + _SESSION).format(
            path=str(source.path),
            keep=list(options.keep_float32),
            provider=self._provider,
            settings=settings_of(options.arguments),
            passes_off=list(options.passes_off),
        )

    def passes(self, script: Path) -> Sequence[str]:
        return _PASSES.split()
