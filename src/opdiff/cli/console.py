"""Printing and exit codes, shared by the commands."""

import os
import re
import sys
from contextlib import suppress
from enum import Enum

from opdiff.core.messages import Language, worded

# Names come from strangers' files, and a terminal obeys control characters.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_language: Language = "en"


class Exit(Enum):
    """How a job ended: its exit code as `opdiff`, and as `msaccucmp`."""

    DONE = (0, 0)
    DIVERGES = (1, 0)
    INCONCLUSIVE = (2, 0)  # the job ran, but not on everything
    FAILED = (2, 2)

    def __init__(self, code: int, vendor_code: int) -> None:
        self.code, self.vendor_code = code, vendor_code


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def language() -> Language:
    return _language


def use_language(chosen: Language | None = None) -> None:
    """By default the locale's, from the first of POSIX's variables that is set."""
    global _language
    locale = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_MESSAGES", "LANG"))), "")
    _language = chosen or ("zh" if locale.startswith("zh") else "en")


def in_words(text: str) -> str:
    return worded(text, _language)


def say(text: str = "") -> None:
    print(printable(in_words(text)))


def complain(text: str) -> None:
    with suppress(OSError):  # the exit code must still tell what happened
        print(printable(in_words(text)), file=sys.stderr)
