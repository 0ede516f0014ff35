from argparse import Namespace

from opdiff.api.answers import replacing_answer
from opdiff.api.fix import MAX_BUILDS, fix
from opdiff.cli.commands.compare import withdraw_named
from opdiff.cli.compare_flags import OUT_FLAGS, add_allowed_error
from opdiff.cli.console import Exit, language, say
from opdiff.cli.device_flags import add_device_flags, device_options
from opdiff.cli.input_flags import add_input_flags, add_output_kinds, named_shapes, named_values
from opdiff.cli.parser import Parser
from opdiff.cli.progress import status_line

EXAMPLE = """\
  opdiff fix model.onnx --input samples -out result
  opdiff fix model.onnx --device onnxruntime --precision float16"""


def configure(parser: Parser) -> None:
    parser.on_mistake = withdraw_named
    add = parser.add_argument
    add("model", metavar="MODEL", help="ONNX; or TensorFlow or Caffe, if the device takes it")
    add("--weights", metavar="PATH", help="the .caffemodel of a Caffe model")
    add_input_flags(parser)
    add("--seed", type=int, default=0, help="for the inputs that are not given (default: 0)")
    add(*OUT_FLAGS, dest="out", default="opdiff-fix", metavar="DIR", help="default: %(default)s")
    add(
        "--max-builds", type=int, default=MAX_BUILDS, metavar="N",
        help="stop after this many builds (default: %(default)s)",
    )  # fmt: skip
    add("-j", "--jobs", type=int, metavar="N", help="threads (default: all cores)")
    add_device_flags(parser)
    judging = parser.add_argument_group("judging")
    add_allowed_error(judging)
    add_output_kinds(judging)


def run(args: Namespace) -> Exit:
    with replacing_answer(args.out, None), status_line() as announce:
        from opdiff.report.fix_screen import fix_screen

        found = fix(
            args.model,
            args.out,
            max_builds=args.max_builds,
            inputs=named_values(args.input),
            shapes=named_shapes(args.shape),
            weights=args.weights,
            seed=args.seed,
            tolerance=args.tolerance,
            output_kinds=named_values(args.output_kind) or None,
            jobs=args.jobs,
            announce=announce,
            **device_options(args),
        )
    say(fix_screen(found, language()))
    return Exit.DONE if found.is_confirmed else Exit.DIVERGES
