from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, say
from opdiff.core.messages import Message
from opdiff.tools.remove_inplace import remove_inplace

EXAMPLE = "  opdiff remove-inplace -i deploy.prototxt    # writes new_deploy.prototxt"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--input_file_path", required=True, metavar="PROTOTXT", help="the Caffe network"
    )
    parser.add_argument(
        "-o",
        "-out",
        "--out",
        "--output",
        "--output_file_path",
        dest="out",
        metavar="PATH",
        help="a .prototxt file or a folder (default: new_NAME beside the network)",
    )


def run(args: Namespace) -> Exit:
    result = remove_inplace(args.input_file_path, args.out)
    say(Message("cli.renamed_tops", path=result.path, count=len(result.tops)))
    return Exit.DONE
