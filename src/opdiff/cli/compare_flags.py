"""The flags that say what to compare, shared by `compare`, `file_compare` and `extract`."""

from __future__ import annotations

import argparse
import re
import sys
from typing import TYPE_CHECKING, Any

from opdiff.cli.console import Exit
from opdiff.cli.input_flags import add_output_kinds, named_values
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.options import TOOLCHAINS
from opdiff.core.precision import PRECISIONS

if TYPE_CHECKING:
    from opdiff.core.result import Verdict

EXITS: dict[Verdict, Exit] = {
    "agree": Exit.DONE,
    "diverge": Exit.DIVERGES,
    "inconclusive": Exit.INCONCLUSIVE,
}
OUT_FLAGS = ("-out", "--out", "--output")
MAP_FLAGS, OP_FLAGS = ("-map", "--mapping"), ("-op", "--op_name")
# The keywords of `compare_op`, and the flags that set them.
_SINGLE_OP = {
    "input": "input_tensor",
    "output": "output_tensor",
    "top": "topn",
    "max_lines": "max_line",
    "details": "details",
}


def add_sources(parser: argparse.ArgumentParser) -> None:
    def path(short: str, long: str, name: str, text: str, **more: Any) -> None:
        parser.add_argument(short, long, dest=name, metavar="PATH", help=text, **more)

    path("-m", "--my_dump_path", "actual", "the device's dumps, or a folder above", required=True)
    path("-g", "--golden_dump_path", "reference", "the reference tensors, or a folder above")
    path("-f", "--fusion_rule_file", "graph", "the compiled graph: JSON, .om, GE text or a folder")
    path("-q", "--quant_fusion_rule_file", "quant_rules", "the quantiser's rules")
    parser.add_argument("--quant-record", metavar="PATH", help="AMCT's record of its scales")
    path("-cf", "--close_fusion_rule_file", "reference_graph", "the graph of a device run in -g")
    path("-c", "--custom_script_path", "plugins", "a folder of plug-ins, which will be run")
    parser.add_argument(
        "--model", metavar="PATH", help="the original model: to replay it, and without -g to run it"
    )
    parser.add_argument("--weights", metavar="PATH", help="the .caffemodel of a Caffe --model")
    parser.add_argument(
        "--no-model", dest="use_model", action="store_false",
        help="do not replay the model that the reference was captured from",
    )  # fmt: skip
    parser.add_argument(
        "--toolchain", choices=TOOLCHAINS,
        help="whose words the remedies use (default: tensorflow for a training graph, else atc)",
    )  # fmt: skip
    parser.add_argument(
        *OUT_FLAGS, dest="out", default=".", metavar="DIR",
        help="where to write (default: here)",
    )  # fmt: skip
    parser.add_argument(
        "--rename", action="append", default=[], metavar="PATTERN=REPLACEMENT",
        help="turn the names in -m into those in -g, by a regular expression (repeatable)",
    )  # fmt: skip
    parser.add_argument(
        "--name-map", "-cm", "-dm", "-lm", metavar="YAML",
        help="one of msprobe's mapping files, with the names in -m on the left",
    )  # fmt: skip
    parser.add_argument("-ffts", action="store_true", help="keep FFTS+ slices apart")


def source_options(args: argparse.Namespace) -> dict[str, Any]:
    names = (
        "graph",
        "quant_rules",
        "quant_record",
        "reference_graph",
        "plugins",
        "model",
        "weights",
        "use_model",
        "toolchain",
        "rename",
        "name_map",
    )
    return {name: getattr(args, name) for name in names} | {"merge_slices": not args.ffts}


def add_tolerance(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--precision", choices=PRECISIONS[1:], help="arithmetic coarser than the files' dtypes show"
    )
    add_allowed_error(group)


def add_allowed_error(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--tolerance", type=_share, metavar="X", help="the relative error allowed: 0.05 or 5%%"
    )


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(Message("cli.share", text=text)) from None


def add_judging(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("judging")
    add_tolerance(group)
    add_output_kinds(group)
    group.add_argument(
        "--min-coverage", type=_share, default=0.8, metavar="X",
        help="the share of activations that must have a reference (default: 0.8)",
    )  # fmt: skip


def add_table(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the result table")
    add = group.add_argument
    add("-alg", "--algorithm", nargs="+", default=["all"], help="metrics, by name or number 0-9")
    add("-a", "--algorithm_options", metavar="TEXT", help="for plug-ins: Name:k=v,k=v;Name2:k=v")
    add("-r", "--range", metavar="START,END,STEP", help="only the operators with these ids")
    add("-s", "--select", metavar="ID,...", help="only the operators with these ids")
    add("-max", "--max_cmp_size", type=int, default=0, metavar="N", help="only N elements of each")
    add(*MAP_FLAGS, action="store_true", help="only list which file answers which")
    add(
        "-overflow_detection",
        "--overflow_detection",
        action="store_true",
        help="add the OverFlow column",
    )
    add("-advisor", "--advisor", action="store_true", help="also write advisor_summary.txt")
    add("--columns", choices=("current", "legacy"), default="current", help="legacy: as on Hi3403")
    add("--junit", metavar="FILE", help="also write the result as JUnit XML")
    add("-v", "--version", type=int, choices=(1, 2), help="ignored: the container is detected")
    add("-p", "--post_process", type=int, choices=(0, 1), help="1: save HDF5's suspect tensors")


def add_tensor_choice(group: argparse._ActionsContainer) -> None:
    add = group.add_argument
    add("-i", "--input_tensor", type=int, metavar="K", help="this input")
    add("-o", "--output_tensor", type=int, metavar="K", help="this output (default: 0)")


def add_single_op(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("one operator, element by element")
    add = group.add_argument
    add(*OP_FLAGS, metavar="NAME", help="a compiled operator or one of its original nodes")
    add_tensor_choice(group)
    add("-n", "--topn", type=int, metavar="N", help="how many of the worst to list (default: 20)")
    add("-ml", "--max_line", type=int, metavar="N", help="rows per detail file (default: 1000000)")
    add(
        "--ignore_single_op_result", dest="details", action="store_false", default=None,
        help="write no detail files",
    )  # fmt: skip


def single_op_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {keyword: getattr(args, flag) for keyword, flag in _SINGLE_OP.items()}
    return {keyword: value for keyword, value in given.items() if value is not None}


def check_modes(args: argparse.Namespace) -> None:
    """A flag that the chosen verb does not take would silently do nothing, so it is refused."""
    if not args.op_name and single_op_options(args):
        raise OpdiffError(Message("cli.needs_op"))
    if args.op_name and args.mapping:
        raise OpdiffError(Message("checks.op_alone"))
    if (args.steps or args.ranks) and (args.op_name or args.mapping):
        raise OpdiffError(Message("checks.steps_need_trees"))


def comparison_options(args: argparse.Namespace) -> dict[str, Any]:
    ids = [x for x in _integers("-s", args.select or "") if x is not None]
    return source_options(args) | {
        "precision": args.precision,
        "tolerance": args.tolerance,
        "output_kinds": named_values(args.output_kind) or None,
        "min_coverage": args.min_coverage,
        "select": ids if args.select else None,
        "id_range": tuple(_integers("-r", args.range)) if args.range else None,
        "max_elements": args.max_cmp_size,
        "metrics": args.algorithm,
        "metric_options": _metric_options(args.algorithm_options or ""),
        "columns": args.columns,
        "overflow_column": args.overflow_detection,
        "advisor": args.advisor,
        "save_suspects": bool(args.post_process),
        "junit": args.junit,
    }


def _integers(flag: str, text: str) -> list[int | None]:
    try:
        return [int(part) if part.strip() else None for part in text.split(",")]
    except ValueError:
        raise OpdiffError(Message("cli.integers", flag=flag, text=text)) from None


def _metric_options(text: str) -> dict[str, dict[str, str]]:
    options = {}
    for entry in filter(str.strip, text.split(";")):
        name, _, settings = entry.partition(":")
        pairs = [setting.partition("=") for setting in settings.split(",")]
        if not all(key.strip() and equals for key, equals, _ in pairs):
            raise OpdiffError(Message("cli.metric_options", entry=entry))
        options[name.strip()] = {key.strip(): value.strip() for key, _, value in pairs}
    return options


class Numbers:
    """Numbers and inclusive ranges, such as `0,5,10-20` or `100-`."""

    def __init__(self, text: str) -> None:
        parts = [
            re.fullmatch(r"\s*(\d+)\s*(-?)\s*(\d*)\s*", part) for part in re.split("[,，|]", text)
        ]
        self.ranges = [
            range(int(x[1]), int(x[3] or (sys.maxsize if x[2] else x[1])) + 1) for x in parts if x
        ]
        if len(self.ranges) < len(parts):
            raise argparse.ArgumentTypeError(Message("cli.numbers", text=text))

    def __contains__(self, number: object) -> bool:
        return any(number in each for each in self.ranges)
