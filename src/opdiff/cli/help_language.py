"""`--help` in Chinese. Flags are declared in English, and help.zh.json gives each text's twin."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

LABELS = Path(__file__).with_name("help.zh.json")


def texts_of(parser: argparse.ArgumentParser) -> Iterator[tuple[object, str]]:
    """Each object of a parser that holds a text of its help, with the attribute."""
    yield parser, "description"
    yield from ((group, "title") for group in parser._action_groups)
    for action in parser._actions:
        yield action, "help"
        yield from ((command, "help") for command in getattr(action, "_choices_actions", ()))


def in_chinese(parser: argparse.ArgumentParser) -> str:
    labels = json.loads(LABELS.read_bytes())
    # A command's description is its summary, as a sentence.
    labels |= {f"{x[0].upper()}{x[1:]}.": f"{y}。" for x, y in labels.items()}
    for holder, name in texts_of(parser):
        setattr(holder, name, labels.get(text := getattr(holder, name), text))
    page = argparse.ArgumentParser.format_help(parser)
    for heading in ("usage: ", "example:"):
        page = page.replace(heading, labels[heading], 1)
    return page
