import argparse

from opdiff.cli import compare_flags
from opdiff.cli.console import Exit, say
from opdiff.core.messages import Message

EXAMPLE = "  opdiff extract -m npu_dumps -g reference -f graph.json --model model.onnx -op conv1"


def configure(parser: argparse.ArgumentParser) -> None:
    compare_flags.add_sources(parser)
    parser.add_argument(
        "-op", "--op_name", "--op", dest="op", metavar="NAME",
        help="a compiled operator or one of its original nodes (default: the first culprit)",
    )  # fmt: skip


def run(args: argparse.Namespace) -> Exit:
    from opdiff.api.extract import extract

    options = compare_flags.source_options(args)
    saved = extract(args.actual, args.reference, args.out, args.op, **options)
    say(Message("cli.extracted", op=saved.op, folder=saved.folder))
    for line in (*(f"  {name}" for name in saved.files), *saved.notes):
        say(line)
    return Exit.DONE
