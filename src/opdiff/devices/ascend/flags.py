"""ATC's flags for one build: the user's own, with opdiff's added to them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.files import read_text
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.devices.protocol import BuildOptions, Source
from opdiff.formats import keep_dtype
from opdiff.remedies.toolchains import FUSION, FUSION_SECTIONS

Flags = dict[str, str]  # values by name, without the dashes

STEM = "model"
FRAMEWORKS = {"onnx": "5", "tensorflow": "3", "caffe": "0"}
PRECISIONS: dict[str, Flags] = {
    "float16": {},  # ATC's default
    "float32": {"precision_mode": "must_keep_origin_dtype"},
    "bfloat16": {"precision_mode_v2": "mixed_bfloat16"},
}
MODES = ("precision_mode", "precision_mode_v2")
READ_FILES = (
    "model", "weight", "insert_op_conf", "keep_dtype", "fusion_switch_file", "op_precision_mode",
    "modify_mixlist", "customize_dtypes", "compression_optimize_conf", "compress_weight_conf",
    "op_name_map", "op_debug_config", "raw_ge_options",
)  # fmt: skip
_FOLDERS = ("op_bank_path", "mdl_bank_path", "op_compiler_cache_dir", "debug_dir")
_WRITES = ("op_compiler_cache_dir", "op_compiler_cache_mode", "debug_dir", "check_report")
_OURS = ("model", "weight", "framework", "output", "mode", "om", "json")
_ABOUT_INPUTS = (
    "input_shape", "input_shape_range", "input_format", "input_fp16_nodes", "insert_op_conf",
    "is_input_adjust_hw_layout", "dynamic_batch_size", "dynamic_image_size", "dynamic_dims",
)  # fmt: skip
_ABOUT_OUTPUTS = ("out_nodes", "output_type", "is_output_adjust_hw_layout")


def given_flags(arguments: Sequence[str]) -> Flags:
    flags = _parsed(arguments)
    if ours := [f"--{name}" for name in _OURS if name in flags]:
        raise OpdiffError(Message("ascend.our_flags", flags=ours))
    return flags


def recorded_flags(command: str) -> Flags:
    """Those of the command in an .om file, which is joined by spaces, with no quotes."""
    pieces = re.split(r"\s+(?=--)", command.strip())[1:]
    flags = _parsed([re.sub(r"^(--\w+)\s+", r"\1=", piece) for piece in pieces])
    return _without(flags, (*_OURS, *_WRITES))


def _parsed(arguments: Sequence[str]) -> Flags:
    """ATC takes `--name=value` and `--name value`. It will run in another folder."""
    flags, words = {}, iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        value = value if equals else next(words, "--")
        if not name.startswith("--") or (not equals and value.startswith("--")):
            raise OpdiffError(Message("ascend.not_a_flag", word=word))
        if (name := name[2:]) in (*READ_FILES, *_FOLDERS) and value:
            value = os.path.abspath(os.path.expanduser(value))
        flags[name] = value
    return flags


def for_copy(flags: Flags, copy: Source, original: Source) -> Flags:
    """A part of a model has other inputs and outputs than those that the flags name."""
    if copy.shapes[0].keys() != original.shapes[0].keys():
        flags = _without(flags, _ABOUT_INPUTS)
    return flags if copy.outputs == original.outputs else _without(flags, _ABOUT_OUTPUTS)


def completed(
    flags: Flags, source: Source, options: BuildOptions
) -> tuple[Flags, dict[str, bytes]]:
    """All the flags, and the files that they name by a bare name."""
    if options.precision:
        flags = _without(flags, MODES)
        flags |= PRECISIONS[options.precision]
    ours = {"model": str(source.path.absolute()), "framework": FRAMEWORKS[source.framework]}
    if source.weights:
        ours["weight"] = str(source.weights.absolute())
    if "input_shape_range" not in flags and source.shapes[0]:
        ours["input_shape"] = flags.get("input_shape") or _input_shape(source.shapes)
    flags, files = ours | {"output": STEM} | flags, {}
    if options.keep_float32:
        listed = _lines(flags.get("keep_dtype"))
        flags["keep_dtype"] = keep_dtype.NAME
        files[keep_dtype.NAME] = keep_dtype.encode([*listed, *options.keep_float32]).encode()
    if options.passes_off:
        files[FUSION] = _switched_off(flags.get("fusion_switch_file"), options.passes_off).encode()
        flags["fusion_switch_file"] = FUSION
    return flags, files


def spelled(flags: Flags) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def _without(flags: Flags, names: Sequence[str]) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}


def _input_shape(samples: Sequence[Mapping[str, Shape]]) -> str:
    """An axis in which the samples differ gets their range."""

    def extent(sizes: Sequence[int]) -> str:
        return "~".join(map(str, sorted({min(sizes), max(sizes)})))

    axes = {name: zip(*(each[name] for each in samples), strict=False) for name in samples[0]}
    return ";".join(f"{name}:{','.join(map(extent, axes[name]))}" for name in axes)


def _lines(path: str | None) -> list[str]:
    return [*filter(None, map(str.strip, read_text(path).splitlines()))] if path else []


def _switched_off(path: str | None, passes: Sequence[str]) -> str:
    """The user's switch file with these passes off too, in whichever of its two forms it has."""
    lines = _lines(path)
    if not lines or not lines[0].startswith("{"):
        kept = [line for line in lines if line.partition(":")[0].strip() not in passes]
        return "".join(f"{line}\n" for line in [*kept, *(f"{name}:off" for name in passes)])
    try:
        switches = json.loads("".join(lines))
        for section in FUSION_SECTIONS:  # a pass's name does not tell its section
            switches["Switch"].setdefault(section, {}).update(dict.fromkeys(passes, "off"))
    except (ValueError, KeyError, AttributeError, RecursionError) as error:
        raise OpdiffError(Message("ascend.bad_switches", path=Path(path or ""))) from error
    return json.dumps(switches, indent=2) + "\n"
