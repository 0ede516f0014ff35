"""What `opdiff fix` prints: the mends and their cost, or else what was tried."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from opdiff.core.fix import BuildTried, Fix
from opdiff.core.messages import Language, Message, worded

_INDENT = "   "
_TRIED_SHOWN = 12


def fix_screen(fix: Fix, language: Language = "en") -> str:
    return "\n".join(worded(line, language) for line in _lines(fix, language))


def _lines(fix: Fix, language: Language) -> Iterator[str]:
    # Scripts read the first word, so it is the same in every language.
    word = "NOT FIXED" if not fix.is_confirmed else "FIXED" if fix.mends else "AGREE"
    yield from (Message("screen.verdict", verdict=word, summary=fix.summary), "")
    if fix.mends or not fix.is_confirmed:
        yield Message("fix.diagnosis", summary=fix.diagnosis)
    yield from (f"{n}. {worded(mend, language)}" for n, mend in enumerate(fix.mends, 1))
    if fix.mends:
        before, after = fix.seconds_before * 1000, (fix.seconds_after or 0) * 1000
        yield ""
        yield Message("fix.errors", before=fix.error_before, after=fix.error_after or 0.0)
        yield Message("fix.times", before=round(before, 2), after=round(after, 2))
    elif not fix.is_confirmed:
        yield Message("fix.tried")
        for each in fix.tried[:_TRIED_SHOWN]:  # the report has all of a device's complaint
            yield _INDENT + worded(_tried(each), language).splitlines()[0]
        if fix.tried[_TRIED_SHOWN:]:
            yield Message("cli.more", count=len(fix.tried) - _TRIED_SHOWN)
    yield Message("fix.work", builds=fix.builds, runs=fix.runs)
    yield from (Message("screen.note", note=note) for note in fix.notes)
    if fix.command and fix.mends:
        yield Message("fix.command", folder=os.path.dirname(next(iter(fix.files.values()))) or ".")
        yield _INDENT + shlex.join(fix.command)
    yield from (Message("screen.wrote", path=path) for path in fix.files.values())


def _tried(build: BuildTried) -> str:
    if build.error is None:
        return Message("fix.tried_failed", mend=build.mend, failure=build.failure or "")
    if build.outcome == "right":
        return Message("fix.tried_right", mend=build.mend)
    return Message("fix.tried_wrong", mend=build.mend, error=build.error)
