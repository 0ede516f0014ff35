"""For callers of a verb, the checks that argparse makes on a command line."""

import os
from collections.abc import Collection, Iterable
from typing import TypeVar, cast

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message

_T = TypeVar("_T")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise OpdiffError(Message("checks.choice", name=name, value=value, choices=list(choices)))


def listed(values: Iterable[_T]) -> tuple[_T, ...]:
    """One name or path given in place of a list would else be taken letter by letter."""
    return (cast(_T, values),) if isinstance(values, str | os.PathLike) else tuple(values)
