from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from opdiff.api.answers import replacing_answer
from opdiff.cli import compare_flags
from opdiff.cli.compare_flags import EXITS, Numbers
from opdiff.cli.console import Exit, complain, language, say
from opdiff.cli.parser import Parser
from opdiff.cli.progress import progress_bar
from opdiff.core.messages import Message

if TYPE_CHECKING:
    from opdiff.core.batch import Batch
    from opdiff.core.result import Comparison

EXAMPLE = "  opdiff compare -m npu_dumps -g reference -f graph.json -out result"


def configure(parser: Parser) -> None:
    parser.on_mistake = withdraw_named
    compare_flags.add_sources(parser)
    compare_flags.add_judging(parser)
    compare_flags.add_table(parser)
    compare_flags.add_single_op(parser)
    running = parser.add_argument_group("running")
    running.add_argument("-j", "--jobs", type=int, metavar="N", help="threads (default: all cores)")
    running.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    trees = parser.add_argument_group("two trees of many runs")
    for name in ("steps", "ranks"):
        trees.add_argument(f"--{name}", type=Numbers, metavar="N,N-M", help=f"only these {name}")


def run(args: argparse.Namespace) -> Exit:
    is_whole = not (args.mapping or args.op_name)
    with replacing_answer(args.out, args.junit) if is_whole else nullcontext():
        compare_flags.check_modes(args)
        options = compare_flags.comparison_options(args)
        if args.mapping:
            return _map(args, options)
        if args.op_name:
            return _single_op(args, options)
        return _whole(args, options)


def withdraw_named(words: Sequence[str]) -> None:
    """The answer that a line names, although it cannot be parsed."""
    split = [part for word in words for part in (word.split("=", 1) if word[:1] == "-" else [word])]
    if set(split).isdisjoint((*compare_flags.OP_FLAGS, *compare_flags.MAP_FLAGS)):
        given = {"-out" if x in compare_flags.OUT_FLAGS else x: y for x, y in pairwise(split)}
        with replacing_answer(given.get("-out"), given.get("--junit")):
            pass


def show(result: Comparison) -> Exit:
    from opdiff.report import terminal

    say(terminal.screen(result, language()))
    return EXITS[result.verdict]


def _whole(args: argparse.Namespace, options: dict[str, Any]) -> Exit:
    from opdiff.api.compare import compare_any
    from opdiff.compat import csv_file
    from opdiff.core.result import Comparison
    from opdiff.core.series import Series
    from opdiff.report import terminal

    with progress_bar(Message("cli.comparing")) as progress:
        result = compare_any(
            args.actual,
            args.reference,
            args.out,
            steps=args.steps,
            ranks=args.ranks,
            jobs=args.jobs,
            scheduler=args.scheduler,
            progress=progress,
            **options,
        )
    if isinstance(result, Series):
        say(terminal.series_screen(result, language()))
        return EXITS[result.verdict]
    if not isinstance(result, Comparison):
        return _show_batch(result)
    if os.path.isfile(args.actual) and len(result.tensor_table) == 1 and result.tensors[0].stats:
        say(csv_file.metric_lines(result.tensors[0]))
    return show(result)


def _show_batch(batch: Batch) -> Exit:
    for number, (run, result, failure) in enumerate(batch.members):
        say(f"\n== {run}" if number else f"== {run}")
        if result:
            show(result)
        else:
            complain(failure)
    return EXITS[batch.verdict] if any(x.result for x in batch.members) else Exit.FAILED


def _map(args: argparse.Namespace, options: dict[str, Any]) -> Exit:
    from opdiff.api.mapping import map_tensors

    pairs = map_tensors(args.actual, args.reference, out=args.out, **options)
    for note in pairs.notes:
        say(Message("cli.note", note=note))
    for reason in pairs.damage:
        complain(reason)
    dumped = [tensor for tensor in pairs.tensors if tensor.name]
    paired = sum(tensor.reference is not None for tensor in dumped)
    say(Message("cli.mapped", paired=paired, dumped=len(dumped)))
    say(Message("cli.wrote", path=pairs.path))
    return Exit.INCONCLUSIVE if pairs.damage else Exit.DONE


def _single_op(args: argparse.Namespace, options: dict[str, Any]) -> Exit:
    from opdiff.api.single_op import compare_op
    from opdiff.compat import element_files

    options |= compare_flags.single_op_options(args)
    result = compare_op(
        args.actual, args.reference, args.op_name, out=args.out, jobs=args.jobs, **options
    )
    say(element_files.screen(result, args.columns == "legacy", args.overflow_detection, language()))
    return EXITS[result.tensor.verdict]
