"""Operators whose result holds nothing but their inputs' values."""

from opdiff.core.graph import Op, Port
from opdiff.core.optypes import Trait, traits

_SPLITS = frozenset({"Split", "SplitD", "SplitVD", "SplitV", "Unpack"})


def moved_inputs(op: Op) -> tuple[Port, ...]:
    """The inputs that hold every value of the result. Empty if the operator computes or picks.

    A model's own Cast may truncate, so only one that the compiler inserted counts.
    """
    is_inserted = op.originals == ()
    for name in (op.type, *op.original_types):
        kind = traits(name)
        changes = (kind & Trait.PICKS and name not in _SPLITS) or (
            kind & Trait.CONVERTS and not is_inserted
        )
        if changes or not kind & Trait.MOVES:
            return ()
    if len(set(op.original_names)) > 1 and not op.original_types:
        return ()  # a fusion of unknown nodes
    takes_all = traits(op.type) & Trait.JOINS or op.type in (*_SPLITS, "Pack")
    return op.inputs if takes_all else op.inputs[:1]
