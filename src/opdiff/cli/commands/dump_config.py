import shlex
from argparse import ArgumentParser, Namespace

from opdiff.cli.console import Exit, complain, say
from opdiff.core.messages import Message
from opdiff.tools.dump_config import MODES, TARGETS, check_dump_config, dump_config

EXAMPLE = """\
  opdiff dump-config model.om --around res4a_branch2a --dump-path /data/dump
  opdiff dump-config model.om --check acl.json
  opdiff dump-config --target tensorflow"""


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("graph", nargs="?", metavar="GRAPH", help="the compiled model: .om, ATC JSON or GE text")
    add("-f", dest="graph_flag", metavar="GRAPH", help="the same, as compare spells it")
    add("--check", metavar="FILE", help="explain what is wrong with an existing configuration")
    add("--target", choices=TARGETS, default="acl", help="the runtime (default: acl)")
    for flag, metavar, what in (
        ("--layer", "PATTERN", "operators by name or shell pattern, before or after fusion"),
        ("--type", "TYPE", "operators by type"),
        ("--around", "NAME", "an operator and its neighbours"),
    ):
        add(flag, action="append", default=[], metavar=metavar, help=f"{what}; repeat it")
    add("--depth", type=int, default=1, help="how far --around reaches (default: 1)")
    add("--mode", choices=MODES, default="all", help="which tensors to dump (default: all)")
    add("--dump-path", metavar="DIR", help="where the device writes (default: OUT/npu_dumps)")
    add("--steps", default="0", help="TensorFlow steps to dump, as in 0|3-5 (default: 0)")
    add("-out", "--out", "--output", default=".", metavar="DIR", help="where to write the files")


def run(args: Namespace) -> Exit:
    graph = args.graph or args.graph_flag
    if args.check:
        findings = check_dump_config(args.check, graph)
        for is_fault, text in findings:
            say(Message("cli.fault", text=text) if is_fault else Message("cli.note", note=text))
        faults = sum(finding.is_fault for finding in findings)
        if faults > 1:
            say(Message("cli.faults", check=args.check, faults=faults))
        else:
            say(
                Message("cli.one_fault", check=args.check)
                if faults
                else Message("cli.no_faults", check=args.check)
            )
        return Exit.DIVERGES if faults else Exit.DONE
    result = dump_config(
        graph,
        args.out,
        target=args.target,
        layers=args.layer,
        types=args.type,
        around=args.around,
        depth=args.depth,
        mode=args.mode,
        dump_path=args.dump_path,
        steps=args.steps,
    )
    if result.files:
        say(Message("cli.wrote_config", files=result.files, model_name=result.model_name))
        say(Message("cli.dump_path", dump_path=result.dump_path))
        if not result.dump_path_exists:
            say(Message("cli.make_dump_path", path=shlex.quote(result.dump_path)))
        if args.target == "mindspore-lite":
            say(Message("dump_config.moving_ini"))
    else:
        say(result.text.rstrip())
    if size := result.size:
        beyond = Message("cli.unknown_sizes", unknown=size.unknown) if size.unknown else ""
        # Beside TensorFlow's lines, standard output stays valid Python.
        (say if result.files else complain)(
            Message(
                "cli.dump_size", mib=size.nbytes / 2**20, operators=size.operators, beyond=beyond
            )
        )
    return Exit.DONE
