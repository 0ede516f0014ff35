"""Whether the calls of a dump.json still stand in the order in which they ran.

Only the order of its keys records that, and a program that rewrites JSON need not keep it. But
names and statistics show, for some pairs of calls, which one must have run first.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice

from opdiff.core.calls import mirrored
from opdiff.core.run import OpRecord, Slots
from opdiff.core.summaries import Summary
from opdiff.core.tensor import Tensor

_ASKED = 2000  # calls; a file that was rewritten is out of order throughout
# Threads and recursion turn a few pairs round. Shuffling turns half of them.
_MOST_TURNED = 0.25


def is_reordered(records: Sequence[OpRecord], names: Collection[str]) -> bool:
    """`names` are those of all the records."""
    forward = list(islice((x for x in records if x.call and x.call.phase == "forward"), _ASKED))
    witnesses = (_by_number(forward), _by_values(forward), _by_phase(records[:_ASKED], names))
    return any(sum(turned) > max(1, _MOST_TURNED * len(turned)) for turned in map(list, witnesses))


def _by_number(forward: Sequence[OpRecord]) -> Iterator[bool]:
    """Whether each repeated call has a lower number than the one before it."""
    latest: dict[str, int] = {}
    for record in forward:
        stem, _, digits = record.name.removesuffix(".forward").rpartition(".")
        if digits.isdecimal():
            if stem in latest:
                yield int(digits) < latest[stem]
            latest[stem] = int(digits)


def _by_values(forward: Sequence[OpRecord]) -> Iterator[bool]:
    """Whether each tensor is read before the call that makes it."""
    read: dict[Summary, int] = {}
    made: dict[Summary, int] = {}
    for place, record in reversed(list(enumerate(forward))):
        inputs, outputs = _telling(record.inputs), _telling(record.outputs)
        read |= dict.fromkeys(inputs - outputs, place)
        made |= dict.fromkeys(outputs - inputs, place)
    return (read[summary] < made[summary] for summary in read.keys() & made.keys())


def _telling(slots: Slots) -> set[Summary]:
    """Unrelated masks and constants often have the same statistics."""
    floats = (x for x in slots.values() if isinstance(x, Tensor) and x.dtype.kind == "float")
    return {x.summary for x in floats if x.summary and x.summary.max != x.summary.min}


def _by_phase(records: Sequence[OpRecord], names: Collection[str]) -> Iterator[bool]:
    """Whether each backward call stands before its own forward call."""
    seen = set()
    for record in records:
        seen.add(record.name)
        if record.call and record.call.phase == "backward":
            twin = mirrored(record.name, "backward", "forward")
            if twin in names:
                yield twin not in seen
