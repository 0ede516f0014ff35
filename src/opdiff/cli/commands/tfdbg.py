from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.tools.tfdbg import tfdbg_commands, tfdbg_rename

EXAMPLE = """\
  opdiff tfdbg listing                                # writes tfdbg_commands.txt
  opdiff tfdbg listing --files saved                  # shows which tensor each file holds
  opdiff tfdbg listing --files saved -out reference   # copies them under their right names"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="FILE", help="the `lt` listing, the `pt` commands, or both"
    )
    parser.add_argument("--files", metavar="DIR", help="the folder of .npy files that tfdbg wrote")
    parser.add_argument(
        "-out", "--out", "--output", metavar="DIR", help="where to write the commands or the copies"
    )


def run(args: Namespace) -> Exit:
    return _rename(args) if args.files else _write_commands(args)


def _write_commands(args: Namespace) -> Exit:
    if args.sources[1:]:
        raise OpdiffError(Message("tfdbg.one_listing_for_commands"))
    result = tfdbg_commands(args.sources[0], args.out or ".")
    for name, reason in result.skipped:
        say(Message("tfdbg.left_out", name=name, reason=reason))
    say(Message("tfdbg.wrote_commands", count=result.count, path=result.path))
    if result.numbered:
        say(Message("tfdbg.numbered", numbered=result.numbered))
    for note in result.notes:
        complain(note)
    return Exit.DONE


def _rename(args: Namespace) -> Exit:
    result = tfdbg_rename(args.sources, args.files, args.out)
    for each in result.plan:
        say(
            Message("tfdbg.file_left_out", file=each.file, problem=each.problem)
            if each.problem
            else f"{each.file}  -> {each.tensor}"
        )
    count = Message(
        "tfdbg.count",
        usable=sum(not each.problem for each in result.plan),
        total=len(result.plan),
    )
    if result.folder:
        say(Message("tfdbg.copied", count=count, folder=result.folder))
    else:
        say(Message("tfdbg.dry_run", count=count))
    for note in result.notes:
        complain(note)
    unsettled = any(each.damaged or each.tensor is None for each in result.plan)
    return Exit.INCONCLUSIVE if unsettled else Exit.DONE
