"""Real models with their real weights, and realistic inputs for them.

    python -m benchmarks.models resnet50 DIR --batch 12

writes a healthy emulated run of one. Models are built once, into the user's cache folder.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import exports, resnets, samples
from opdiff.core.dtypes import BY_NAME
from opdiff.core.files import output_folder, publishing
from opdiff.core.run import ModelFiles
from opdiff.emulation.emulator import Emulator
from opdiff.emulation.foreign import load

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opdiff-models"


class Model(NamedTuple):
    repository: str  # on Hugging Face
    export: Callable  # (repository) -> the file's bytes, or those of each file
    inputs: Callable  # (batch, seed, **sizes) -> arrays by input name
    suffixes: tuple[str, ...] = (".onnx",)


_RESNET = "timm/resnet50.a1_in1k"
_MINILM, _WHISPER = "Xenova/all-MiniLM-L6-v2", "openai/whisper-tiny"
_GPT2, _T5 = "distilbert/distilgpt2", "google-t5/t5-small"
_PIPER, _VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
MODELS = {
    "resnet50": Model(_RESNET, resnets.onnx, samples.photographs),
    "minilm": Model(_MINILM, exports.published, partial(samples.sentences, _MINILM)),
    "dinov2": Model("facebook/dinov2-small", exports.dinov2, samples.photographs),
    "whisper": Model(_WHISPER, exports.whisper_encoder, partial(samples.speech, _WHISPER)),
    "gpt2": Model(_GPT2, exports.gpt2, partial(samples.prompts, _GPT2)),
    "vit": Model(
        "google/vit-base-patch16-224", exports.vit, partial(samples.photographs, mean=0.5, std=0.5)
    ),
    "wav2vec2": Model("facebook/wav2vec2-base-960h", exports.wav2vec2, samples.waveforms),
    "piper": Model(
        _PIPER, partial(exports.published, file=_VOICE), partial(samples.phonemes, _PIPER, _VOICE)
    ),
    "t5": Model(_T5, exports.t5_encoder, partial(samples.prompts, _T5)),
}
# Other runtimes, which stand in for devices, read only the ONNX models above.
EMULATED = MODELS | {
    "resnet50_tf": Model(
        _RESNET, resnets.frozen_graph, partial(samples.photographs, axes=(0, 1, 2, 3)), (".pb",)
    ),
    "resnet50_caffe": Model(
        _RESNET, resnets.caffe, samples.photographs, (".prototxt", ".caffemodel")
    ),
}


def model_path(name):
    model = EMULATED[name]
    paths = [output_folder(CACHE) / f"{name}{suffix}" for suffix in model.suffixes]
    if not all(map(Path.exists, paths)):
        exported = model.export(model.repository)
        for path, content in zip(paths, exported if paths[1:] else [exported], strict=True):
            with publishing(path) as draft:
                draft.write_bytes(content)
    return paths[0]


def inputs(name, batch=1, seed=0, **sizes):
    """Seeded inputs by name. MiniLM also takes `tokens`."""
    return EMULATED[name].inputs(batch, seed, **sizes)


def emulator(name, batch=1, seed=0, sizes=None, **options):
    """The model, ready to run on the emulated device with `options`."""
    model = load(ModelFiles(str(model_path(name))))
    return Emulator(model, inputs(name, batch, seed, **(sizes or {})), **options)


def main():
    parser = argparse.ArgumentParser(description="Write a healthy emulated run of a real model.")
    parser.add_argument("model", choices=EMULATED)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, help="MiniLM's sequence length")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--int8", action="store_true")
    args = parser.parse_args()
    sizes = {"tokens": args.tokens} if args.tokens else {}
    precision = BY_NAME[args.precision]
    ready = emulator(args.model, args.batch, args.seed, sizes, precision=precision, int8=args.int8)
    ready.write_run(args.folder)


if __name__ == "__main__":
    main()
