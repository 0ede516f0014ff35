from argparse import ArgumentParser, Namespace

from opdiff.api.file_compare import file_compare
from opdiff.cli import compare_flags
from opdiff.cli.console import Exit, say
from opdiff.compat import columns
from opdiff.core.messages import Message

EXAMPLE = "  opdiff file_compare -m npu.npy -g reference.npy -out result"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", "--my_dump_path", required=True, metavar="FILE", help="a .npy file or a dump")
    add("-g", "--golden_dump_path", required=True, metavar="FILE", help="its reference")
    add("-out", "--out", "--output", metavar="DIR", help="also write file_result_TIME.txt there")
    compare_flags.add_tensor_choice(parser)
    compare_flags.add_tolerance(parser)


def run(args: Namespace) -> Exit:
    result = file_compare(
        args.my_dump_path,
        args.golden_dump_path,
        args.out,
        input=args.input_tensor,
        output=args.output_tensor,
        precision=args.precision,
        tolerance=args.tolerance,
    )
    say(columns.headline(result))
    say(columns.listing(result.stats, columns.FILE_METRICS).rstrip())
    for path in result.files.values():
        say(Message("cli.wrote", path=path))
    return compare_flags.EXITS[result.verdict]
