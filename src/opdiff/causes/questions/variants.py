"""Did the device compute something else? The replay's variants compute that too."""

import math
from collections.abc import Iterator

from opdiff.causes.probe import Guess, Probe
from opdiff.core.messages import Message, sentences
from opdiff.replay.own_error import OwnError


def other_meaning(probe: Probe) -> Iterator[Guess]:
    if not probe.own:
        return
    found = list(_variants(probe, probe.own))
    if not found and (compiled := probe.compiled()) and compiled.weight.is_wrong:
        found = list(_variants(probe, compiled))
    yield from found


def _variants(probe: Probe, own: OwnError) -> Iterator[Guess]:
    from opdiff.replay.variants.search import matches

    stated = Message("evidence.against", error=own.error) if own.error < math.inf else ""
    for cause, change, left, node in matches(
        own.replay, probe.view, own.arithmetic, own.weight.worst
    ):
        if cause == "variant" and probe.nan_maker and not stated:
            continue  # many changes let an input's NaN through, and `leak` says more
        undoing = sentences(stated, Message("evidence.replaying", change=change))
        yield Guess(cause, undoing, None, left, node)
