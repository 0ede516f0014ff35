from argparse import ArgumentParser, Namespace

from opdiff.api.answers import replacing_answer
from opdiff.cli.console import Exit, say
from opdiff.core.messages import Message

EXAMPLE = "  opdiff report result/report.json --model-explorer node_data.json"


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="REPORT", help="a report.json, or its folder")
    add("-out", "--out", "--output", metavar="DIR", help="where to write (default: beside it)")
    add("--junit", metavar="FILE", help="also write the result as JUnit XML")
    add("--model-explorer", metavar="FILE", help="also write node data for Model Explorer")


def run(args: Namespace) -> Exit:
    with replacing_answer(None, args.junit):
        from opdiff.api.report import rebuild_report

        result = rebuild_report(
            args.path, args.out, junit=args.junit, model_explorer=args.model_explorer
        )
    say(Message("cli.verdict", verdict=result.verdict.upper(), summary=result.summary))
    for path in result.files.values():
        say(Message("cli.wrote", path=path))
    return Exit.DONE
