"""Hypotheses under which the device computed something else, tested by computing that too."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from opdiff.causes.probe import LARGEST_WHOLE, Guess, Probe
from opdiff.core import boxes
from opdiff.core.dtypes import Array
from opdiff.core.messages import Message, sentences
from opdiff.core.optypes import Trait, traits
from opdiff.replay.own_error import OwnError

# Where each place of a resized axis lies in the input, and how that is rounded.
_COORDINATES: dict[str, Callable[[Array, int, float], Array]] = {
    "asymmetric": lambda places, old, new: places * old / new,
    "half_pixel": lambda places, old, new: (places + 0.5) * old / new - 0.5,
    "align_corners": lambda places, old, new: places * (old - 1) / max(new - 1, 1),
}
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "ceil": np.ceil,
}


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


def other_sampling(probe: Probe) -> Iterator[Guess]:
    """A Resize that cannot be replayed may still be seen to pick its input's nearest values."""
    if probe.own or not traits(probe.op_type) & Trait.RESAMPLES:
        return
    source = max(probe.sources, key=lambda view: math.prod(view.shape), default=None)
    if not source or len(source.shape) != len(probe.box) or source.tensor.size > LARGEST_WHOLE:
        return
    values = boxes.read(source, boxes.whole(source.shape))
    # Stated scales need not give a whole number of places.
    scales = (x.read() for x in probe.sources if x.shape == (values.ndim,))
    sizes = [probe.view.shape, *(x * source.shape for x in scales if x.dtype.kind == "f")]
    for size, mode, nearest in itertools.product(sizes, _COORDINATES, _NEAREST):
        picks = (
            _NEAREST[nearest](_COORDINATES[mode](np.r_[part], old, new)).clip(0, old - 1)
            for part, old, new in zip(probe.box, source.shape, size, strict=True)
        )
        predicted = values[np.ix_(*(pick.astype(int) for pick in picks))]
        if np.array_equal(predicted, probe.actual):
            undoing = Message("evidence.sampled", mode=mode, nearest=nearest)
            yield Guess("resize_mode", undoing, predicted)
            return
