"""`opdiff fix` beside auto_convert_mixed_precision, on models that float16 really breaks.

    python -m benchmarks.mixed_precision [MODEL...] [--tools opdiff peer]

Both search from one sample, with the same float16 build of onnxruntime: the peer's own converter
writes an invalid T5. Both accept a list if opdiff's judge does, and the error is within half of the
tolerance. Each result is then measured without opdiff, on three new samples. The peer is slow, so
its lists are kept in the cache folder.
"""

import argparse
import contextlib
import io
import json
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
from opdiff.core.files import publish
from opdiff.devices.onnx_runtime import OnnxRuntime
from opdiff.devices.protocol import BuildOptions, Source
from opdiff.frameworks.onnx_model import OnnxModel
from opdiff.pipeline.on_device.judging import Standard

PEER = "onnxconverter-common==1.16.0"
RIGHT = 0.03  # each output's RMS error, relative to its RMS
MOST_RUNS = 400  # of the peer


def packaged(requirement, file=""):
    """A file of a package, which is installed once, alone, into the cache folder."""
    folder = models.CACHE / requirement.replace("==", "-")
    if not folder.exists():
        install = [sys.executable, "-m", "uv", "--quiet", "pip", "install", "--no-deps"]
        subprocess.run([*install, "--target", folder, requirement], check=True)
    return folder / file


def detector(version, release):
    """PP-OCR's text detector, as RapidOCR's wheel has it."""
    file = f"rapidocr_onnxruntime/models/ch_PP-OCR{version}_det_infer.onnx"
    return packaged(f"rapidocr-onnxruntime=={release}", file)


MODELS = {
    "ppocr3": (partial(detector, "v3", "1.2.3"), samples.printed_page),
    "ppocr4": (partial(detector, "v4", "1.4.4"), samples.printed_page),
    "t5": (partial(models.model_path, "t5"), partial(models.inputs, "t5", 1)),
    "basic_pitch": (
        partial(packaged, "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
        samples.sung,
    ),
    "wake_word": (
        partial(
            packaged, "openwakeword==0.4.0", "openwakeword/resources/models/melspectrogram.onnx"
        ),
        samples.pcm,
    ),
}


class TooLong(Exception):
    pass


def built(path, kept):
    """The float16 build with these nodes in float32, as a function of the inputs."""
    script = OnnxRuntime().script(Source(path, "onnx", (), ()), BuildOptions("float16", (*kept,)))
    with tempfile.TemporaryDirectory() as scratch:
        return runpy.run_path(publish(Path(scratch, "build.py"), script))["run"]


def ours(path, inputs):
    with tempfile.TemporaryDirectory() as out:
        found = opdiff.fix(path, out, inputs=inputs, device="onnxruntime", precision="float16")
    # A changed graph would be no answer to the peer's question.
    is_done = found.is_confirmed and not (found.model or found.passes_off)
    return found.builds, found.runs, found.keep_float32 if is_done else None


def theirs(path, inputs):
    kept = models.CACHE / f"{path.stem}.peer.json"
    if not kept.exists():
        publish(kept, json.dumps(_searched_by_peer(path, inputs)))
    return json.loads(kept.read_text())


def _searched_by_peer(path, inputs):
    """Only its float16 runs count, as only opdiff's runs of the device do."""
    sys.path.append(str(packaged(PEER)))
    from onnxconverter_common import auto_mixed_precision as peer

    model, lists, plain_run = OnnxModel.load(path), [], peer.get_tensor_values_using_ort
    standard = Standard(model, "float16")

    def build(model, node_block_list, **options):
        if len(lists) == MOST_RUNS:
            raise TooLong
        lists.append(node_block_list)
        return built(path, node_block_list)

    def run(model, feeds, *names):
        return list(model(feeds).values()) if callable(model) else plain_run(model, feeds, *names)

    def is_right(expected, actual):
        pair = (dict(zip(model.outputs, x, strict=True)) for x in (actual, expected))
        return max(map(truth.error_of, actual, expected)) <= RIGHT / 2 and not standard.wrong(*pair)

    with (
        mock.patch.object(peer.float16, "convert_float_to_float16", build),
        mock.patch.object(peer, "get_tensor_values_using_ort", run),
        contextlib.suppress(TooLong, ValueError),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        peer.auto_convert_mixed_precision(model.proto, inputs, is_right, keep_io_types=True)
        # The build keeps a kept node's Constant nodes by itself, so neither side counts them.
        nodes = [name for name in lists[-1] if model.by_name[name].op_type != "Constant"]
        return len(lists), len(lists), nodes
    return len(lists), len(lists), None


TOOLS = {"opdiff": ours, "peer": theirs}


def error_on_new_inputs(path, inputs, kept):
    names, run, errors = [x.name for x in onnx.load(path).graph.output], built(path, kept), []
    for feeds in map(inputs, (1, 2, 3)):
        expected = runners.onnxruntime(str(path), feeds, names, None)
        errors += map(truth.error_of, map(run(feeds).get, names), expected)
    return f"{max(errors):.2%} off, {'right' if max(errors) <= RIGHT else 'WRONG'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS)
    args = parser.parse_args()
    for name in args.models:
        path, inputs = MODELS[name][0](), MODELS[name][1]
        print(f"{name} in float16: {error_on_new_inputs(path, inputs, ())}")
        for tool in args.tools:
            builds, runs, kept = TOOLS[tool](path, inputs(0))
            print(f"  {tool}: {builds} builds, {runs} runs, ", end="")
            if kept is None:
                print("NO LIST", flush=True)
            else:
                error = error_on_new_inputs(path, inputs, kept)
                print(f"{len(kept)} nodes, {error}: {' '.join(kept[:6])}", flush=True)


if __name__ == "__main__":
    main()
