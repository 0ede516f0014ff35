from argparse import Namespace

from opdiff.api.answers import replacing_answer
from opdiff.api.run import run as run_model
from opdiff.cli.commands.compare import show, withdraw_named
from opdiff.cli.compare_flags import OUT_FLAGS, add_allowed_error
from opdiff.cli.console import Exit
from opdiff.cli.device_flags import add_device_flags, device_options
from opdiff.cli.input_flags import add_input_flags, add_output_kinds, named_shapes, named_values
from opdiff.cli.parser import Parser
from opdiff.cli.progress import status_line

EXAMPLE = """\
  opdiff run model.onnx --input x.npy -out result
  opdiff run model.onnx --device onnxruntime --precision float16"""


def configure(parser: Parser) -> None:
    parser.on_mistake = withdraw_named
    add = parser.add_argument
    add("model", metavar="MODEL", help="ONNX; or TensorFlow or Caffe, if the device takes it")
    add("--weights", metavar="PATH", help="the .caffemodel of a Caffe model")
    add_input_flags(parser)
    add("--seed", type=int, default=0, help="for the inputs that are not given (default: 0)")
    add(*OUT_FLAGS, dest="out", default="opdiff-run", metavar="DIR", help="default: %(default)s")
    add("--junit", metavar="FILE", help="also write the result as JUnit XML")
    add("-j", "--jobs", type=int, metavar="N", help="threads (default: all cores)")
    add_device_flags(parser)
    judging = parser.add_argument_group("judging")
    add_allowed_error(judging)
    add_output_kinds(judging)


def run(args: Namespace) -> Exit:
    with replacing_answer(args.out, args.junit), status_line() as announce:
        result = run_model(
            args.model,
            args.out,
            inputs=named_values(args.input),
            shapes=named_shapes(args.shape),
            weights=args.weights,
            seed=args.seed,
            tolerance=args.tolerance,
            output_kinds=named_values(args.output_kind) or None,
            junit=args.junit,
            jobs=args.jobs,
            announce=announce,
            **device_options(args),
        )
    return show(result)
