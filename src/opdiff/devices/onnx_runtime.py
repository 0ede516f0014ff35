"""`--device onnxruntime[:PROVIDER]`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.messages import Message, sentences
from opdiff.devices.hosted import HostedDevice, settings_of
from opdiff.devices.protocol import TIME_LIMIT, BuildOptions, Built, Source
from opdiff.frameworks.onnx_file import read_outline
from opdiff.frameworks.onnx_model import name_nodes

_START = """\
# In your own program: `from build import run`, then `outputs = run(inputs)`, both dicts by name.
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

ort.disable_telemetry_events()
model = {path!r}
"""
_FLOAT16 = """
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

model = onnx.load(model)
for place, name in {names!r}.items():  # the converter needs a distinct name for each node
    model.graph.node[place].name = name
keep_float32, original = {keep!r}, {{node.name for node in model.graph.node}}
read = {{x for node in model.graph.node if node.name in keep_float32 for x in node.input}}
constants = [node for node in model.graph.node if node.op_type == "Constant"]
keep_float32 += [node.name for node in constants if node.output[0] in read]  # their weights
model = convert_float_to_float16(model, keep_io_types=True, node_block_list=keep_float32)
if keep_float32:  # between two kept nodes, the converter still casts to float16 and back
    casts = {{node.output[0]: node for node in model.graph.node if node.name not in original}}
    for cast in casts.values():
        if cast.attribute[0].i == onnx.TensorProto.FLOAT and cast.input[0] in casts:
            cast.input[0] = casts[cast.input[0]].input[0]
if __name__ == "__main__":
    onnx.save(model, "model_float16.onnx")
    print("Wrote model_float16.onnx")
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
_APPLIED = re.compile(r"GraphTransformer (\w+) modified: (\d)")
# Its log names only the group of these.
_RULE_GROUP = "Level1_RuleBasedTransformer"
_RULES = """CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion ConvMulFusion DivMulFusion
    EliminateDropout EliminateIdentity EliminateSlice ExpandElimination FuseReluClip GemmSumFusion
    GemmTransposeFusion MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion
    PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination"""


class OnnxRuntime(HostedDevice):
    precisions = ("float32", "float16")
    default_precision = "float32"
    supports = frozenset({"keep_float32", "passes_off", "arguments"})

    def __init__(self, provider: str = "", limit: float = TIME_LIMIT) -> None:
        super().__init__(f"onnxruntime:{provider}" if provider else "onnxruntime", limit)
        self._provider = (provider or "cpu").lower().removesuffix("executionprovider")
        self._known = set(_RULES.split())  # passes

    def script(self, source: Source, options: BuildOptions) -> str:
        """The user's own arguments are the provider's options, each as KEY=VALUE."""
        is_narrow = options.precision == "float16"
        return (_START + _FLOAT16 * is_narrow + _SESSION).format(
            path=str(source.path),
            names=_new_names(source.path) if is_narrow else {},
            keep=list(options.keep_float32),
            provider=self._provider,
            settings=settings_of(options.arguments),
            passes_off=list(options.passes_off),
        )

    def caveats(self, options: BuildOptions) -> Sequence[str]:
        is_widened = self._provider == "cpu" and options.precision == "float16"
        return [Message("device.float32_inside")] if is_widened else []

    def build(self, source: Source, options: BuildOptions, folder: Path) -> Built:
        if unknown := set(options.passes_off) - self._known:  # which it would ignore
            self._logged(self.script(source, options._replace(passes_off=())), folder)
            for name in unknown - self._known:
                said = Message("device.no_pass", device=self.name, name=name)
                raise OpdiffError(sentences(said, nearest(name, self._known)))
        return super().build(source, options, folder)

    def passes(self, script: Path) -> Sequence[str]:
        applied = self._logged(script.read_text("utf-8"), script.parent)
        return [x for name in applied for x in (_RULES.split() if name == _RULE_GROUP else [name])]

    def _logged(self, script: str, folder: Path) -> Collection[str]:
        """Build with its log on, which names every pass. Returns those that changed the model."""
        path = folder.absolute() / "logged.py"
        start, mark, rest = script.partition("\nmodel = ")
        loud, quiet = (f"\nort.set_default_logger_severity({level})\n" for level in (1, 2))
        path.write_text(start + loud + mark + rest + quiet, "utf-8")
        self.host.call("build", script=path)
        found = _APPLIED.findall(self.host.printed())
        self._known.update(name for name, _ in found)
        return dict.fromkeys(name for name, changed in found if changed == "1")


def _new_names(path: Path) -> dict[int, str]:
    """By its place in the file, each node that opdiff names otherwise than the file does."""
    proto = read_outline(path)[0]
    stated = [node.name for node in proto.graph.node]
    name_nodes(proto.graph.node)
    return {n: node.name for n, node in enumerate(proto.graph.node) if node.name != stated[n]}
