"""Gradients that are zero by construction: of a key's bias, or of a bias before BatchNorm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from opdiff.core import thresholds
from opdiff.core.calls import mirrored
from opdiff.core.errors import OpdiffError
from opdiff.core.graph import Port
from opdiff.core.tensor import Tensor
from opdiff.metrics.summarised import summary_of
from opdiff.pairing.calls.alignment import Alignment
from opdiff.pairing.calls.records import call_of, tensors
from opdiff.pairing.calls.tensors import matched, view_of


def zero_sums(found: Alignment) -> Iterator[Port]:
    """Both sides hold only rounding there. Unrelated terms would add up to their own norm."""
    records = {x.name: x for x in found.ours if call_of(x).phase != "forward"}
    for name, twin in ((x, found.twins.get(x)) for x in records):
        if not twin or call_of(records[name]).phase != "parameters_grad":
            continue
        record = records[name]
        backward = records.get(record.parent or mirrored(name, "parameters_grad", "backward"))
        terms = [x for _, x in tensors(backward.inputs)][:1] if backward else []
        for slot, other in matched(record.outputs, twin.outputs).items():
            with suppress(OpdiffError):  # measuring reports a damaged file
                if terms and all(_cancels(x, terms[0]) for x in (record.outputs[slot], other)):
                    yield Port(name, slot)


def _cancels(total: object, terms: Tensor) -> bool:
    if not (isinstance(total, Tensor) and len(total.shape) == 1 and total.size in terms.shape):
        return False
    small, usual = ((x.summary or summary_of(view_of(x))).norm for x in (total, terms))
    return bool(usual and small is not None and small < thresholds.CANCELLED * usual)
