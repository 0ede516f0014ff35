from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.tools.overflow import overflow

EXAMPLE = "  opdiff overflow -d npu_dumps -out result -n 3"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--dump_path", required=True, metavar="DIR", help="a tree that holds Opdebug files")
    add("-out", "--out", "--output", required=True, metavar="DIR", help="where to save")
    add("-n", "--top_n", type=int, default=1, metavar="N", help="the N earliest (default: 1)")


def run(args: Namespace) -> Exit:
    result = overflow(args.dump_path, args.out, args.top_n)
    if not result.total:
        say(f"{args.dump_path} holds no overflow records (files named Opdebug.Node_OpDebug.*).")
        return Exit.DONE
    say(result.summary)
    say(f"Records decoded: {len(result.overflows)} of {result.total}. See {result.summary_path}.")
    problems = [problem for found in result.overflows for problem in found.problems]
    for problem in problems:
        complain(problem)
    return Exit.INCONCLUSIVE if problems else Exit.DONE
