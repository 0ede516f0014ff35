from argparse import ArgumentParser, Namespace

from opdiff.api.demo import demo
from opdiff.cli.commands.compare import show
from opdiff.cli.console import Exit, complain, language, say
from opdiff.core.messages import Message

EXAMPLE = "  opdiff demo"


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--healthy", action="store_true", help="plant no fault")
    parser.add_argument(
        "-out",
        "--out",
        "--output",
        default="opdiff-demo",
        metavar="DIR",
        help="default: %(default)s",
    )


def run(args: Namespace) -> Exit:
    done = demo(args.out, healthy=args.healthy)
    say(Message("cli.demo_ran", folder=done.folder))
    if done.planted:
        say(Message("cli.demo_planted", op=done.planted.op))
    say()
    show(done.result)
    say()
    if not done.is_right or (done.fix and not done.fix.is_confirmed):
        complain(Message("cli.demo_wrong"))
        return Exit.FAILED
    say(Message("cli.demo_caught") if done.planted else Message("cli.demo_healthy"))
    if done.fix:
        from opdiff.report.fix_screen import fix_screen

        for line in (Message("cli.demo_fixing"), "", fix_screen(done.fix, language())):
            say(line)
    return Exit.DONE
