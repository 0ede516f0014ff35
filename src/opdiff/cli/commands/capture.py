from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.cli.input_flags import add_input_flags, named_shapes, named_values
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.tools.capture import capture

EXAMPLE = """\
  opdiff capture model.onnx --input image=cat.npy -out reference
  opdiff capture deploy.prototxt --weights net.caffemodel --inputs-from npu_dumps -out reference"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=".onnx, frozen .pb, SavedModel folder, .keras or .prototxt"
    )
    add_input_flags(parser)
    parser.add_argument(
        "--inputs-from", metavar="NPU_DUMPS", help="take the inputs from the device's own dump"
    )
    parser.add_argument(
        "-f", "--graph", help="the compiled graph, to find inputs that only their consumers dumped"
    )
    parser.add_argument(
        "--weights", metavar="CAFFEMODEL", help="default: the prototxt's name with .caffemodel"
    )
    parser.add_argument(
        "-out", "--out", "--output", required=True, metavar="DIR", help="the reference's folder"
    )


def run(args: Namespace) -> Exit:
    result = capture(
        args.model,
        args.out,
        inputs=named_values(args.input),
        inputs_from=args.inputs_from,
        graph=args.graph,
        shapes=named_shapes(args.shape),
        weights=args.weights,
        reuse_memory=True,
    )
    for name, shape in result.inputs.items():
        say(Message("cli.input", name=name, shape=show(shape)))
    say(
        Message(
            "cli.captured", tensors=result.tensors, mib=result.nbytes / 2**20, folder=result.folder
        )
    )
    if result.samples > 1:
        say(Message("samples.captured", count=result.samples))
    if result.inputs_from_device:
        say(Message("cli.device_inputs"))
    for note in result.notes:
        complain(note)
    return Exit.DONE
