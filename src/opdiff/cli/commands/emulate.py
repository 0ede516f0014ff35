import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence

from opdiff.api.emulate import FUSIONS, OVERFLOWS, PRECISIONS, Emulation, emulate
from opdiff.cli.console import Exit, in_words, say
from opdiff.cli.input_flags import add_input_flags, add_output_kinds, named_shapes, named_values
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.core.quality import OutputQuality

EXAMPLE = """\
  opdiff emulate model.onnx --input image=cat.npy
  opdiff emulate model.onnx --dump --fault tail:conv2 -out run"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a float32 model as for capture, or a recorded TensorFlow step",
    )
    parser.add_argument("--weights", metavar="PATH", help="the .caffemodel of a .prototxt")
    add_input_flags(parser)
    add_output_kinds(parser)
    parser.add_argument(
        "--precision", choices=PRECISIONS, default="float16", help="default: %(default)s"
    )
    parser.add_argument(
        "--overflow",
        choices=OVERFLOWS,
        default="saturate",
        help="what the chip makes of a result that is too large; default: %(default)s",
    )
    parser.add_argument(
        "--fusion",
        choices=FUSIONS,
        default="basic",
        help="basic, the default and the worse case, leaves spelled-out LayerNorm and GELU unfused",
    )
    parser.add_argument(
        "--keep-dtype",
        "--keep_dtype",
        metavar="FILE",
        help="try your own list of nodes that stay in float32, in ATC's format",
    )
    parser.add_argument("--seed", type=int, default=0, help="of random inputs and faults")
    parser.add_argument(
        "-out",
        "--out",
        "--output",
        default="opdiff-emulate",
        metavar="DIR",
        help="default: %(default)s",
    )
    device = parser.add_argument_group("standing in for a device (each implies --dump)")
    device.add_argument(
        "--dump",
        nargs="?",
        const="all",
        choices=("all", "input", "output"),
        help="write npu/, reference/, graph.json and an ONNX model's copy, in this dump mode",
    )
    device.add_argument(
        "--layer", action="append", metavar="OP", help="dump only this operator; repeat it"
    )
    device.add_argument(
        "--fault",
        action="append",
        default=[],
        metavar="KIND[:OP]",
        help="plant a fault in the dumped run, such as tail, scale, nan or overflow; repeat it",
    )
    device.add_argument(
        "--int8", action="store_true", help="quantise; find the layers to leave in floats"
    )
    device.add_argument(
        "--subgraphs",
        type=int,
        default=0,
        metavar="N",
        help="split the graph as for dynamic shapes",
    )
    device.add_argument(
        "--gears", type=batch_sizes, default=(), metavar="N,N", help="as atc's --dynamic_batch_size"
    )


def batch_sizes(text: str) -> list[int]:
    return [*map(int, text.split(","))]


def run(args: Namespace) -> Exit:
    result = emulate(
        args.model,
        args.out,
        inputs=named_values(args.input),
        shapes=named_shapes(args.shape),
        precision=args.precision,
        overflow=args.overflow,
        fusion=args.fusion,
        dump=args.dump,
        layers=args.layer,
        faults=args.fault,
        int8=args.int8,
        seed=args.seed,
        output_kinds=named_values(args.output_kind),
        subgraphs=args.subgraphs,
        gears=args.gears,
        weights=args.weights,
        keep_dtype=args.keep_dtype,
    )
    if args.keep_dtype:
        say(Message("remedy.list_tried", count=len(result.kept), path=args.keep_dtype))
    _show_prediction(result)
    _show_qualities(result.outputs, result.broken)
    _show_int8(result)
    if result.sample:
        say(Message("samples.worst", name=result.sample))
    for name in result.random_inputs:
        say(Message("cli.random_input", name=name, shape=show(result.inputs[name])))
    for fault in result.planted:
        effect = (
            Message("cli.planted_error", error=fault.error)
            if fault.is_beyond_rounding
            else Message("cli.planted_lost")
        )
        say(
            Message(
                "cli.planted", kind=fault.kind, variant=fault.variant, op=fault.op, effect=effect
            )
        )
    if result.dump_folder:
        say(Message("cli.wrote_run", dump_folder=result.dump_folder))
    return Exit.DIVERGES if result.broken or (result.int8 and result.int8.broken) else Exit.DONE


def _show_prediction(result: Emulation) -> None:
    hazards = result.out_of_range
    if not result.broken:
        but = Message("cli.until_planted") if result.planted else ""
        say(Message("cli.holds", precision=result.precision, but=but))
        harmless = [_about(name, reason) for name, reason in hazards.items()]
        _list(Message("cli.harmless"), harmless, most=3)
        return
    reasons = [_about(name, reason) for name, reason in result.broken.items()]
    _list(Message("cli.breaks", precision=result.precision), reasons)
    if not result.keep_file:
        say(Message("cli.differs_in_float32"))
        return
    kept = [_about(name, hazards[name]) if name in hazards else name for name in result.keep]
    _list(Message("cli.holds_with", runs=result.runs), kept)
    say(Message("cli.keep_dtype", keep_file=shlex.quote(str(result.keep_file))))


def _show_int8(result: Emulation) -> None:
    if not (found := result.int8):
        return
    if found.broken:
        _list(Message("quantisation.breaks"), [_about(*each) for each in found.broken.items()])
    else:
        say(Message("quantisation.holds", error=found.error))
    _show_qualities(found.outputs, found.broken)
    _list(Message("quantisation.costliest"), [each.words for each in found.layers], most=5)
    if result.skip_file:
        say(
            Message(
                "quantisation.mended",
                count=len(found.skip),
                total=len(found.layers),
                before=found.error,
                after=found.error_after,
                file=result.skip_file,
            )
        )


def _show_qualities(outputs: Sequence[OutputQuality], broken: Mapping[str, str]) -> None:
    for each in outputs:
        if broken.get(each.name) != each.words:
            say(each.words)


def _about(name: str, reason: str) -> str:
    return Message("cli.about", name=name, reason=reason)


def _list(title: str, lines: Sequence[str], most: int = 10) -> None:
    if lines:
        say(title)
    for line in lines[:most]:
        say(f"  {in_words(line)}")
    if len(lines) > most:
        say(Message("cli.more", count=len(lines) - most))
