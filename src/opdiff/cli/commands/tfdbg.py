from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.core.errors import OpdiffError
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
        raise OpdiffError("Commands are made from one listing. To name saved files, add --files.")
    result = tfdbg_commands(args.sources[0], args.out or ".")
    for name, reason in result.skipped:
        say(f"Left out: {name} {reason}.")
    say(f"Wrote {result.count} commands to {result.path}. Paste them into tfdbg.")
    if result.numbered:
        say(
            f"{result.numbered} files get numbers, as their names would collide or be too long. "
            "Afterwards, run this command again with --files FOLDER -out REFERENCE."
        )
    for note in result.notes:
        complain(note)
    return Exit.DONE


def _rename(args: Namespace) -> Exit:
    result = tfdbg_rename(args.sources, args.files, args.out)
    for each in result.plan:
        say(
            f"{each.file}  "
            + (f"left out: {each.problem}" if each.problem else f"-> {each.tensor}")
        )
    count = f"{sum(not each.problem for each in result.plan)} of {len(result.plan)} files"
    if result.folder:
        say(f"Copied {count} to {result.folder}, under their right names.")
    else:
        say(f"Nothing was written. Add -out DIR to copy {count} there under their right names.")
    for note in result.notes:
        complain(note)
    unsettled = any(each.damaged or each.tensor is None for each in result.plan)
    return Exit.INCONCLUSIVE if unsettled else Exit.DONE
