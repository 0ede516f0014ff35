import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.cli.progress import progress_bar
from opdiff.core.messages import Message, sentences
from opdiff.tools.convert import FILE_TYPES, convert

EXAMPLE = "  opdiff convert -d npu_dumps -f NCHW -out arrays"
_FAILURES_SHOWN = 20


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--dump_file", required=True, metavar="PATH", help="a dump, a comma list or a tree")
    add("-out", "--out", "--output", default=".", metavar="DIR", help="where to save (default: .)")
    add("-t", "--type", choices=FILE_TYPES, default="npy", help="what to save (default: npy)")
    add("-f", "--format", metavar="LAYOUT", help="such as NCHW or ND (default: as stored)")
    add("-s", "--shape", type=_shape, help="the shape in that layout, such as 1,3,224,224")
    add("-i", "--input_tensor", type=int, metavar="K", help="only this input")
    add("-o", "--output_tensor", type=int, metavar="K", help="only this output")
    add(
        "-c",
        "--custom_script_path",
        dest="plugins",
        metavar="DIR",
        help="a folder of layout plug-ins, to run",
    )
    add("-j", "--jobs", type=int, metavar="N", help="threads (default: one per usable core)")
    add("-v", "--version", choices=("1", "2"), help="no effect: each file's version is detected")


def run(args: Namespace) -> Exit:
    dumps = args.dump_file
    with progress_bar(Message("cli.converting")) as progress:
        result = convert(
            dumps if os.path.exists(dumps) else [p.strip() for p in dumps.split(",") if p.strip()],
            args.out,
            file_type=args.type,
            layout=args.format,
            shape=args.shape,
            input=args.input_tensor,
            output=args.output_tensor,
            plugins=args.plugins,
            jobs=args.jobs,
            progress=progress,
        )
    for failure in result.failures[:_FAILURES_SHOWN]:
        complain(failure.reason)
    if result.padded:
        complain(Message("cli.padded", count=len(result.padded), name=result.padded[0].name))
    failed = Message("cli.failed", count=len(result.failures)) if result.failures else ""
    say(
        sentences(
            Message("cli.converted", folder=os.path.abspath(args.out), count=len(result.files)),
            failed,
        )
    )
    if not result.failures:
        return Exit.DONE
    return Exit.INCONCLUSIVE if result.files else Exit.FAILED


def _shape(text: str) -> list[int]:
    try:
        return [int(extent) for extent in text.strip("[]() ").split(",")]
    except ValueError:
        raise ArgumentTypeError(Message("cli.shape", text=text)) from None
