"""Replacing the answer of an earlier comparison. It imports little, so that it can come first."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from opdiff.core.files import PathLike
from opdiff.report.earlier import superseding


def replacing_answer(out: PathLike | None, junit: PathLike | None) -> AbstractContextManager[None]:
    """Around all that can fail: a run with no answer must not leave the last one in its place."""
    return superseding(out, junit, _remedy_files)


def _remedy_files() -> Iterable[str]:
    from opdiff.remedies import advice

    return advice.FILES
