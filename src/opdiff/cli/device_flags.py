"""The flags that choose a device and say how it builds, for every command that runs one."""

from argparse import ArgumentParser, Namespace
from typing import Any

_KEYWORDS = (
    "device", "device_command", "om", "soc_version", "pixels", "timeout",
    "precision", "keep_float32", "keep_unquantised", "passes_off", "build_args",
)  # fmt: skip


def add_device_flags(parser: ArgumentParser) -> None:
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


def device_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _KEYWORDS}
