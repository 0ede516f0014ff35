"""What a reader of a comparison must be told about how its reference was made."""

from collections.abc import Sequence

from opdiff.core.messages import Message

_SHOWN = 5


def some(names: Sequence[str], shown: int = _SHOWN) -> Message:
    if names[shown:]:
        return Message("core.some", names=names[:shown], count=len(names) - shown)
    return Message("core.names", names=names)


def about_random(operators: Sequence[str]) -> list[str]:
    if not operators:
        return []
    return [Message("formats.random_operators", ops=some(operators))]
