"""Errors that users can act on. Each message says what was wrong and what to do."""

import importlib
from collections.abc import Iterable
from types import ModuleType

from opdiff.core.messages import Message


class OpdiffError(Exception):
    """A job cannot be done with the files or options given."""

    @property
    def message(self) -> str:
        """What it says. `str(error)` gives the same English words, but loses the code."""
        return self.args[0] if self.args and isinstance(self.args[0], str) else str(self)


class DamagedFile(OpdiffError):
    """A file is truncated, corrupt, or past a stated limit."""


class LayoutError(OpdiffError):
    """A stored shape cannot hold a logical shape in the stated layout."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OpdiffError(
            Message("core.needs_extra", module=module, error=error, extra=extra)
        ) from error


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names most like `name`, or nothing."""
    import difflib

    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.6)
    names = [by_lower[match] for match in close]
    return Message("core.nearest", names=names) if names else ""
