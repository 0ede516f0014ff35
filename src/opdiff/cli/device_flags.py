"""The flags that `run` and `fix` share: the model, the device, its build, and the judging."""

from argparse import ArgumentParser, Namespace
from typing import Any

from opdiff.cli.compare_flags import OUT_FLAGS, add_allowed_error
from opdiff.cli.input_flags import add_input_flags, add_output_kinds, named_shapes, named_values

_KEYWORDS = (
    "weights", "seed", "tolerance", "jobs",
    "device", "device_command", "om", "soc_version", "pixels", "timeout",
    "precision", "keep_float32", "keep_unquantised", "passes_off", "build_args",
)  # fmt: skip


def add_run_flags(parser: ArgumentParser, default_out: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="ONNX; or TensorFlow or Caffe, if the device takes it")
    add("--weights", metavar="PATH", help="the .caffemodel of a Caffe model")
    add_input_flags(parser)
    add("--seed", type=int, default=0, help="for the inputs that are not given (default: 0)")
    add(*OUT_FLAGS, dest="out", default=default_out, metavar="DIR", help="default: %(default)s")
    add("-j", "--jobs", type=int, metavar="N", help="threads (default: all cores)")
    _add_device_flags(parser)
    judging = parser.add_argument_group("judging")
    add_allowed_error(judging)
    add_output_kinds(judging)


def _add_device_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the device").add_argument
    add(
        "--device", metavar="NAME",
        help="ascend[:ID] (the default), onnxruntime[:PROVIDER], openvino[:DEVICE] or emulator",
    )  # fmt: skip
    add(
        "--device-command", metavar="CMD",
        help="your own runner, called as CMD MODEL.onnx INPUTS.npz OUTPUTS.npz, with no shell",
    )  # fmt: skip
    add("--om", metavar="FILE", help="on Ascend, your own build of the model")
    add(
        "--soc-version", metavar="CHIP", help="on Ascend, the chip to build for (default: this one)"
    )
    add(
        "--pixels", action="append", default=[], metavar="FILE",
        help="on Ascend with AIPP, the raw picture that the device takes in place of --input",
    )  # fmt: skip
    add("--timeout", type=float, metavar="SECONDS", help="for one build or run (default: 1800)")
    add = parser.add_argument_group("the build").add_argument
    add(
        "--precision",
        metavar="TYPE",
        help="float32, float16, bfloat16 or int8, if the device has it",
    )
    for flag, name, value, text in (
        ("--keep-float32", "keep_float32", "NODE", "a node that stays in float32"),
        ("--keep-unquantised", "keep_unquantised", "NODE", "a layer that is not quantised"),
        ("--pass-off", "passes_off", "PASS", "a fusion pass to turn off"),
    ):
        add(flag, dest=name, action="append", default=[], metavar=value, help=f"{text}; repeat it")
    add(
        "--build-args", "--atc-args", default="", metavar="TEXT",
        help='your own arguments for the compiler, as in --atc-args="--insert_op_conf=aipp.cfg"',
    )  # fmt: skip


def run_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _KEYWORDS} | {
        "inputs": named_values(args.input),
        "shapes": named_shapes(args.shape),
        "output_kinds": named_values(args.output_kind) or None,
    }
