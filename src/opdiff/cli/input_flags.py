"""The flags that give a model its inputs, for every command that runs one."""

import os
import re
from argparse import ArgumentParser, _ActionsContainer
from collections.abc import Iterable

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.quality import OUTPUT_KINDS


def add_input_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a model input, as .npy, raw .bin or a folder of samples; repeat it. "
        "A single input needs no NAME=",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=N,N",
        help="the shape of a raw input, where the model leaves more than one axis open",
    )


def add_output_kinds(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--output-kind",
        action="append",
        default=[],
        metavar="NAME=KIND",
        help=f"how users read an output: {', '.join(OUTPUT_KINDS)}; repeat it",
    )


def named_values(texts: Iterable[str]) -> dict[str, str]:
    """`NAME=VALUE` flags as a table. A bare value gets the name ""."""
    table: dict[str, str] = {}
    for text in texts:
        name, value = text.split("=", 1) if "=" in text and not os.path.exists(text) else ("", text)
        if name in table:
            raise OpdiffError(Message("cli.given_twice", name=name or Message("cli.unnamed_input")))
        table[name] = os.path.expanduser(value)  # a shell leaves ~ alone after =
    return table


def named_shapes(texts: Iterable[str]) -> dict[str, tuple[int, ...]]:
    table = named_values(texts)
    for text in table.values():
        if not re.fullmatch(r"[0-9]{1,12}([,x] ?[0-9]{1,12})*", text):
            raise OpdiffError(Message("cli.shape_flag", text=text))
    return {name: tuple(map(int, re.split("[,x]", text))) for name, text in table.items()}
