from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.core.messages import Message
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
        say(Message("cli.no_overflow", dump_path=args.dump_path))
        return Exit.DONE
    say(result.summary)
    say(
        Message(
            "cli.decoded",
            count=len(result.overflows),
            total=result.total,
            summary_path=result.summary_path,
        )
    )
    problems = [problem for found in result.overflows for problem in found.problems]
    for problem in problems:
        complain(problem)
    return Exit.INCONCLUSIVE if problems else Exit.DONE
