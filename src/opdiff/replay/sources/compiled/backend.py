"""The back end: a compiled operator's function, its inputs, and what is known of its meaning."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache

from opdiff.core.graph import Op
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits, traits_of_any
from opdiff.replay.program import Node, Program
from opdiff.replay.protocol import Declined, Dumped, Site
from opdiff.replay.runners.compiled import axes, choices, products
from opdiff.replay.runners.compiled.call import Call, Guess, Inputs
from opdiff.replay.runners.compiled.runner import REPLAYS, Kernels
from opdiff.replay.sources.compiled import fusions, implied
from opdiff.replay.sources.compiled.guesses import LIKELY, guesses

TYPES = frozenset({*REPLAYS, *choices.CONTRACTS})
# The compiler makes these from many nodes, and their own type says all that they do.
_SPELLED_OUT = (*axes.LAYER_NORMS, "LayerNormV4", "RmsNorm", "Gelu", "GeluV2")
_PLAIN_ENDINGS = {"relu", "relu6", "sigmoid", "add", "addv2", "biasadd", "batchnormalization"}
_MANY_RESULTS = ("Split", "SplitD", "SplitV", "SplitVD", *choices.CONTRACTS)
_MOST_GUESSES = 128

Feeds = Mapping[str, Dumped]


class Compiled:
    def replays(self, site: Site) -> Iterator[Program]:
        op = site.op
        if op.type not in TYPES or (site.slot and op.type not in _MANY_RESULTS):
            raise Declined(Message("declined.type"))
        is_float = [x.actual.tensor.dtype.kind == "float" for x in site.inputs if x]
        if op.type in products.REPLAYS and is_float.count(True) < 2:
            if not all(is_float):
                raise Declined(Message("declined.scale"))
            has_data = any(x and not x.is_constant for x in site.inputs)
            raise Declined(Message("declined.weights") if has_data else Message("declined.input"))
        first = site.inputs[0] if site.inputs else None
        if first and 0 in first.actual.shape and not traits(op.type) & Trait.MOVES:
            raise Declined(Message("declined.undefined"))  # such as a mean of nothing
        if op.type != "Abs" and any(
            x and x.actual.tensor.dtype.kind == "complex" for x in site.inputs
        ):
            raise Declined(Message("declined.complex"))
        feeds = {_operand(slot): x for slot, x in enumerate(site.inputs) if x}
        runner = Kernels(op, site.slot, _on_reference(feeds))
        if op.type in implied.TYPES and any(site.inputs) and not all(site.inputs):
            yield _with_implied_constants(site, feeds, runner.sound)
            return
        meanings = _meanings(_call(site, feeds))
        if (likeliest := next(meanings, None)) is None:
            raise Declined(Message("declined.shapes"))
        is_guess = not _meaning_is_known(op) or bool(likeliest.keys() - {"fusion"})
        yield _program(site, runner, feeds, likeliest, is_guess)
        with suppress(Declined):
            for guess in meanings:  # these matter only if the reference rejects the first
                yield _program(site, runner, feeds, guess)


@cache
def _operand(slot: int) -> str:
    return Message("variant.operand", slot=slot)


def _on_reference(feeds: Feeds) -> Feeds | None:
    """The device's constants serve the reference too: it seldom has them, in that shape."""
    sound = {}
    for name, x in feeds.items():
        if not (view := x.reference or (x.actual if x.is_constant else None)):
            return None
        # Against the reference, weights count as rounded. A lone number may be an exponent.
        sound[name] = Dumped(view, view, x.origin, x.is_constant and view.tensor.size == 1)
    return sound


def _call(site: Site, feeds: Feeds) -> Call:
    inputs = Inputs.of([feeds.get(_operand(slot)) for slot in range(len(site.inputs))])
    return Call(site.op, site.slot, site.result.actual.shape, inputs, {})


def _program(
    site: Site, runner: Kernels, feeds: Feeds, guess: Guess, is_guess: bool = True
) -> Program:
    """The operator's own node, then one for each step that is fused behind it."""
    op, attrs = site.op, dict(guess)
    kind = traits(op.type) | (traits_of_any(op.original_types) & ~Trait.MOVES)
    count, steps, reduced = attrs.pop("fusion", (len(site.inputs), (), ()))
    inputs = tuple(map(_operand, range(count)))
    nodes = [Node(op.name, op.type, inputs, (op.name,), attrs, (), op.attrs)] * (
        count > 0 or not steps
    )
    for number, step in enumerate(steps, 1):
        name, kind = f"{step.type}#{number}", (kind | traits(step.type)) & ~Trait.MOVES
        inputs = tuple(nodes[~x].name if x < 0 else _operand(x) for x in step.operands)
        own = {x: attrs[x] for x in LIKELY.get(step.type, ())[:1]}
        own = {"axes": reduced} if step.type in axes.REDUCTIONS else own
        nodes.append(Node(name, step.type, inputs, (name,), own))
    shape = site.result.actual.shape
    return Program(runner, nodes, feeds, nodes[-1].name, shape, kind, "operator", is_guess)


def _with_implied_constants(site: Site, feeds: Feeds, sound: Feeds | None) -> Program:
    if site.has_span or not (sound and (result := site.result.reference)):
        raise Declined(Message("declined.input"))  # what is missing may be no constant
    if site.op.is_multiop or not (_is_one_node(site.op) or site.op.type in _SPELLED_OUT):
        raise Declined(Message("declined.weights"))  # fitted ones would take up what is fused
    call = _call(site, sound)
    with suppress(Declined):
        for guess in guesses(call):
            if found := implied.constants(
                call._replace(turned=guess), REPLAYS[call.op.type], result
            ):
                more = {_operand(slot): Dumped(x, x, None, True) for slot, x in found.items()}
                runner = Kernels(site.op, site.slot, {**sound, **more})
                return _program(site, runner, {**feeds, **more}, guess)
    raise Declined(Message("declined.weights"))


def _meanings(call: Call) -> Iterator[Guess]:
    """Each guess at the attributes with each reading of a fusion, both the likeliest first."""
    if _is_one_node(call.op) or call.op.type in (*_SPELLED_OUT, *choices.CONTRACTS):
        yield from guesses(call)
        return
    readings = fusions.readings(call)
    pairs = _by_ranks(guesses(call), itertools.chain([next(readings, {})], readings))
    yield from itertools.islice(pairs, _MOST_GUESSES)


def _by_ranks(*series: Iterator[Guess]) -> Iterator[Guess]:
    """One of each of two series, by the product of their ranks. Most are never needed."""
    ours: list[Guess] = []
    theirs: list[Guess] = []
    for product in itertools.count(1):
        for seen, rest in zip((ours, theirs), series, strict=True):
            seen.extend(itertools.islice(rest, 1))
        if product > len(ours) * len(theirs):
            return
        for rank, first in enumerate(ours, 1):
            if product % rank == 0 and product // rank <= len(theirs):
                yield {**first, **theirs[product // rank - 1]}


def _is_one_node(op: Op) -> bool:
    """Constants that were folded into it do not count. A node's own pieces may be fused."""
    if op.type in products.REPLAYS and not (op.attrs or op.original_types):
        return False  # a dump names only the last node of a fusion
    is_one = len(set(op.original_names)) <= 1 or len(op.original_types) == 1
    return is_one and "pass_name_ub" not in op.attrs


def _meaning_is_known(op: Op) -> bool:
    if op.is_multiop and op.type not in ("Cast", "TransData"):
        return False
    if _is_one_node(op) or op.type in _SPELLED_OUT:
        return True
    endings = [x.lower() for x in op.original_types if not traits(x) & (Trait.MATRIX | Trait.MOVES)]
    return op.type in products.REPLAYS and bool(endings) and _PLAIN_ENDINGS.issuperset(endings)
