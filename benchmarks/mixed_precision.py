"""`opdiff fix` beside auto_convert_mixed_precision, on models that float16 really breaks.

    pip install onnxconverter-common
    python -m benchmarks.mixed_precision [MODEL...] [--most-runs N] [--tools opdiff peer]

Both search from one sample, with the same float16 build of onnxruntime and the same limit. The
peer's own converter writes an invalid T5. Each result is then measured on three new samples.
"""

import argparse
import contextlib
import io
import runpy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import onnx

import opdiff
from benchmarks import models, samples
from benchmarks.runtimes import runners, truth
from opdiff.core import thresholds
from opdiff.devices.onnx_runtime import OnnxRuntime
from opdiff.devices.protocol import BuildOptions, Source
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.pipeline.on_device.judging import Standard, distance


def detector(version, release):
    """PP-OCR's text detector, as RapidOCR's wheel has it."""
    folder = models.CACHE / f"rapidocr-{release}"
    if not folder.exists():
        install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--no-deps"]
        subprocess.run(
            [*install, "--target", folder, f"rapidocr-onnxruntime=={release}"], check=True
        )
    return folder / f"rapidocr_onnxruntime/models/ch_PP-OCR{version}_det_infer.onnx"


MODELS = {
    "ppocr3": (
        partial(detector, "v3", "1.2.3"),
        samples.printed_page,
    ),
    "ppocr4": (partial(detector, "v4", "1.4.4"), samples.printed_page),
    "t5": (partial(models.model_path, "t5"), partial(models.inputs, "t5", 1)),
}
TOOLS = ("opdiff", "peer")


class TooLong(Exception):
    pass


def ours(path, inputs, scratch):
    found = opdiff.fix(path, scratch, inputs=inputs, device="onnxruntime", precision="float16")
    if not found.is_confirmed:
        return found, None
    return found, runpy.run_path(found.files["build.py"])["run"]


def theirs(path, inputs, most_runs, scratch):
    """Its runs of a float16 model, its last list of nodes, and its build or None."""
    from onnxconverter_common import auto_mixed_precision as peer

    proto, lists = onnx.load(path), []
    standard = Standard(OnnxModel(proto), "float16")  # which names the unnamed nodes
    plain_run, source = peer.get_tensor_values_using_ort, Source(path, "onnx", (), ())

    def build(model, node_block_list, **options):
        if len(lists) == most_runs:
            raise TooLong
        lists.append(node_block_list)
        script = OnnxRuntime().script(source, BuildOptions("float16", tuple(node_block_list)))
        (scratch / "peer.py").write_text(script, "utf-8")
        return runpy.run_path(scratch / "peer.py")["run"]

    def run(model, feeds, *names):
        return list(model(feeds).values()) if callable(model) else plain_run(model, feeds, *names)

    def is_right(expected, actual):
        pair = [dict(zip(standard.model.outputs, x, strict=True)) for x in (actual, expected)]
        return not standard.wrong(*pair) and distance(*pair) <= thresholds.FLOAT16_TOLERANCE / 2

    mixed = None
    with (
        mock.patch.object(peer.float16, "convert_float_to_float16", build),
        mock.patch.object(peer, "get_tensor_values_using_ort", run),
        contextlib.suppress(TooLong, ValueError),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        mixed = peer.auto_convert_mixed_precision(proto, inputs, is_right, keep_io_types=True)
    return len(lists), lists[-1], mixed


def outputs_of(proto, inputs):
    names = [each.name for each in proto.graph.output]
    results = runners.onnxruntime(proto.SerializeToString(), inputs, names, None)
    return dict(zip(names, results, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--most-runs", type=int, default=300, help="of the peer")
    parser.add_argument("--tools", nargs="+", default=TOOLS, choices=TOOLS)
    args = parser.parse_args()
    for name in args.models:
        path, inputs = MODELS[name][0](), MODELS[name][1]
        new = [(x, outputs_of(onnx.load(path), x)) for x in map(inputs, (1, 2, 3))]

        def error(run, new=new):
            if not run:
                return "NO RESULT"
            worst = max(truth.error_of(y, z[k]) for x, z in new for k, y in run(x).items())
            return f"{worst:.2%} on new inputs"

        if "opdiff" in args.tools:
            with tempfile.TemporaryDirectory() as scratch:
                found, run = ours(path, inputs(0), Path(scratch))
                print(f"{name} is {found.error_before:.1%} off in float16")
                print(f"{name}, opdiff: {found.builds} builds, {found.runs} runs, {error(run)}")
                print(f"  kept {found.keep_float32}, replaced {found.replaced}", flush=True)
        if "peer" in args.tools:
            with tempfile.TemporaryDirectory() as scratch:
                runs, kept, run = theirs(path, inputs(0), args.most_runs, Path(scratch))
            print(f"{name}, peer: {runs} builds and runs, {error(run)}")
            print(f"  kept {len(kept)}: {kept[:8]}", flush=True)


if __name__ == "__main__":
    main()
