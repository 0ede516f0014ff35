from argparse import Namespace

from opdiff.api.answers import replacing_answer
from opdiff.api.fix import MAX_BUILDS, fix
from opdiff.cli.commands.compare import withdraw_named
from opdiff.cli.console import Exit, language, say
from opdiff.cli.device_flags import add_run_flags, run_options
from opdiff.cli.parser import Parser
from opdiff.cli.progress import status_line

EXAMPLE = """\
  opdiff fix model.onnx --input samples -out result
  opdiff fix model.onnx --device onnxruntime --precision float16"""


def configure(parser: Parser) -> None:
    parser.on_mistake = withdraw_named
    add_run_flags(parser, default_out="opdiff-fix")
    parser.add_argument(
        "--max-builds", type=int, default=MAX_BUILDS, metavar="N",
        help="stop after this many builds (default: %(default)s)",
    )  # fmt: skip


def run(args: Namespace) -> Exit:
    with replacing_answer(args.out, None), status_line() as announce:
        from opdiff.report.fix_screen import fix_screen

        found = fix(
            args.model, args.out, max_builds=args.max_builds, announce=announce, **run_options(args)
        )
    say(fix_screen(found, language()))
    return Exit.DONE if found.is_confirmed else Exit.DIVERGES
