"""Which module of the reference each module of the actual run is."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from opdiff.core.calls import unwrapped
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord
from opdiff.pairing.calls.records import call_of, sizes, split_inputs, tensors

Modules = Mapping[str, OpRecord]  # each path's first call
_PREFIX_PARTS = 3


def with_paths(records: Sequence[OpRecord], path_of: Callable[[OpRecord], str]) -> list[OpRecord]:
    """`path_of` is asked once for each module."""
    known = {path: path_of(record) for path, record in modules(records).items()}
    if all(old == new for old, new in known.items()):
        return list(records)
    return [
        x if call.module is None else x._replace(call=call._replace(module=known[call.module]))
        for x, call in zip(records, map(call_of, records), strict=True)
    ]


def modules(records: Iterable[OpRecord]) -> dict[str, OpRecord]:
    found: dict[str, OpRecord] = {}
    for record in records:
        if (path := call_of(record).module) is not None:
            found.setdefault(path, record)
    return found


def path_of(record: OpRecord) -> str:
    return call_of(record).module or ""


def without_wrappers(records: Sequence[OpRecord]) -> list[OpRecord]:
    """A wrapper's own call is left out: the module within it takes its path."""
    paths = modules(records)
    inner = {unwrapped(path): path for path in sorted(paths, key=len)}
    wrappers = paths.keys() - inner.values()
    kept = [x for x in records if call_of(x).module not in wrappers] if wrappers else records
    return with_paths(kept, lambda record: unwrapped(path_of(record)))


def other_prefix(ours: Modules, theirs: Modules) -> tuple[str, str] | None:
    """Two beginnings of paths, where exchanging them gives many more paths in common."""
    shared = len(ours.keys() & theirs.keys())
    if 2 * shared >= min(len(ours), len(theirs)):
        return None
    by_rest: dict[str, list[str]] = {}
    for prefix, rest in _splits(theirs):
        by_rest.setdefault(rest, []).append(prefix)
    # An ending that many modules have, such as "mlp", says nothing.
    votes = Counter(
        (prefix, others[0])
        for prefix, rest in _splits(ours)
        if len(others := by_rest.get(rest, [])) == 1 and prefix != others[0]
    )
    best = min(votes, key=lambda pair: (-votes[pair], len(pair[0])), default=None)
    return best if best and votes[best] > max(shared, 1) else None


def _splits(paths: Iterable[str]) -> Iterable[tuple[str, str]]:
    for path in paths:
        parts = path.split(".")
        for cut in range(min(_PREFIX_PARTS + 1, len(parts))):
            yield "".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])


def guessed_paths(ours: Modules, theirs: Modules) -> tuple[dict[str, str], list[str]]:
    """The reference's path for each of ours, from the outside in, and the guesses in words.

    Siblings that are left over on both sides are paired in the order of their calls, if just as
    many on each side have tensors of the same sizes.
    """
    children, tokens = (_children(ours), _children(theirs)), (_tokens(ours), _tokens(theirs))
    found: dict[str, str] = {}
    pending, guesses = [("", "")], list[tuple[str, str]]()
    for here, there in pending:
        own, other = children[0].get(here, {}), children[1].get(there, {})
        pairs = [(own[name], other[name]) for name in own if name in other]
        left = _by_sizes((x for name, x in own.items() if name not in other), ours, tokens[1])
        right = _by_sizes((x for name, x in other.items() if name not in own), theirs, tokens[0])
        for form, paths in left.items():
            if len(paths) == len(right.get(form, ())):
                guesses += (alike := list(zip(paths, right[form], strict=True)))
                pairs += alike
        found |= dict(pairs)
        pending += pairs
    if not guesses:
        return found, []
    ends = dict.fromkeys(" = ".join(x.rpartition(".")[2] for x in pair) for pair in guesses)
    return found, [Message("calls.renamed", count=len(guesses), pairs=list(ends))]


def _children(paths: Iterable[str]) -> dict[str, dict[str, str]]:
    """By the parent's path and the child's own name. A list of modules is never called."""
    found: dict[str, dict[str, str]] = {}
    for path in paths:
        while path:
            parent, _, name = path.rpartition(".")
            found.setdefault(parent, {})[name] = path
            path = parent
    return found


def _tokens(known: Modules) -> int:
    """The rows of the first result. One side may have more, for padding."""
    shapes = (x.shape for record in known.values() for _, x in tensors(record.outputs))
    return math.prod(next(shapes, ())[:-1])


def _by_sizes(paths: Iterable[str], known: Modules, their_tokens: int) -> dict[object, list[str]]:
    """A list of modules is never called, so its first item stands for it."""
    found: dict[object, list[str]] = {}
    for path in paths:
        if record := known.get(path) or known.get(f"{path}.0"):
            form = sum(sizes(record.outputs)[:1]) * their_tokens, sizes(split_inputs(record)[1])
            found.setdefault(form, []).append(path)
    return found
