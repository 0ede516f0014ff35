from argparse import Namespace

from opdiff.api.answers import replacing_answer
from opdiff.api.run import run as run_model
from opdiff.cli.commands.compare import show, withdraw_named
from opdiff.cli.console import Exit
from opdiff.cli.device_flags import add_run_flags, run_options
from opdiff.cli.parser import Parser
from opdiff.cli.progress import status_line

EXAMPLE = """\
  opdiff run model.onnx --input x.npy -out result
  opdiff run model.onnx --device onnxruntime --precision float16"""


def configure(parser: Parser) -> None:
    parser.on_mistake = withdraw_named
    add_run_flags(parser, default_out="opdiff-run")
    parser.add_argument("--junit", metavar="FILE", help="also write the result as JUnit XML")


def run(args: Namespace) -> Exit:
    with replacing_answer(args.out, args.junit), status_line() as announce:
        result = run_model(
            args.model, args.out, junit=args.junit, announce=announce, **run_options(args)
        )
    return show(result)
