"""A runtime may return an inner tensor, and still compute its readers in one fused kernel."""

from __future__ import annotations

from collections.abc import Iterable

from opdiff.core.optypes import Trait, traits
from opdiff.pipeline.on_device.subject import CapturedValues

_ENDS_A_FORMULA = Trait.MATRIX | Trait.MOVES | Trait.CHOOSES | Trait.SOURCE | Trait.NESTS


def formulas_of(last_nodes: Iterable[str], reference: CapturedValues) -> set[str]:
    """The nodes that may be fused into these: steps of the same shape, that nothing else reads."""
    model, found = reference.model, set[str]()
    for last in (model.by_name[name] for name in last_nodes if name in model.by_name):
        members, pending = {last.name}, list(last.input)
        result = reference.tensor(last.output[0])
        while pending and result and not traits(last.op_type) & _ENDS_A_FORMULA:
            if not (tensor := reference.tensor(value := pending.pop())):
                continue
            node = model.by_name[model.producers[value].op]
            is_inner = value not in model.outputs and not node.output[1:]
            is_inner &= all(reader.name in members for reader in model.consumers[value])
            is_step = tensor.shape == result.shape and not traits(node.op_type) & _ENDS_A_FORMULA
            if is_inner and is_step and node.name not in members:
                members.add(node.name)
                pending += node.input
        found |= members - {last.name}
    return found
