"""Names of result files that hold an operator's name, which may be any text."""

import os
import re

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]')


def safe_name(text: str) -> str:
    """It stays one name, on any system."""
    return _UNSAFE.sub("_", text)


def fits(name: str, most_bytes: int) -> bool:
    try:
        return len(os.fsencode(name)) <= most_bytes
    except UnicodeEncodeError:  # under a locale that lacks its characters
        return False
