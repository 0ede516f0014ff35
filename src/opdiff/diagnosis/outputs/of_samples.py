"""A model's outputs over several samples in memory, judged as one result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.messages import Message
from opdiff.core.quality import OutputKind, OutputQuality, combined
from opdiff.core.view import View
from opdiff.diagnosis.outputs import kinds
from opdiff.diagnosis.outputs.reading import judge_result, judge_use, relative_error
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.metrics.measure import measure

if TYPE_CHECKING:
    from opdiff.frameworks.onnx_model import OnnxModel

Samples = Sequence[Mapping[str, Array]]


class Findings(NamedTuple):
    broken: dict[str, str]
    outputs: tuple[OutputQuality, ...]
    error: float  # the largest of the outputs'
    worst_sample: int


def judge_samples(
    model: OnnxModel,
    results: Samples,
    expected: Samples,
    precision: str,
    stated: Mapping[str, OutputKind],
) -> Findings:
    tolerance = Settings().tolerances()[precision]
    broken, qualities, error, badness = {}, [], 0.0, np.zeros(len(results))
    for name in results[0]:
        pairs = [(a[name], b[name]) for a, b in zip(results, expected, strict=True)]
        maker = model.producers.get(name)
        types = [model.by_name[maker.op].op_type] if maker else []
        kind = stated.get(name) or stated.get("")
        read_as = kind or kinds.inferred_kind(pairs[0][1], types, [name])
        each = {
            n: x for n, pair in enumerate(pairs) if (x := kinds.quality_of(name, read_as, *pair))
        }
        quality = combined(list(each.values()), list(each)) if each else None
        qualities += [quality] if quality else []
        errors = [relative_error(*pair) for pair in pairs]
        badness = np.maximum(
            badness, [each[n].worst if n in each else x for n, x in enumerate(errors)]
        )
        if read_as == "boxes":  # their order and their number may differ
            reason = kinds.spoiled(quality)
        elif any(ours.shape != theirs.shape for ours, theirs in pairs):
            reason, error = Message("emulation.shape_changes"), max(error, 1.0)
        else:
            actual, reference = (_joined(side) for side in zip(*pairs, strict=True))
            views = View.of(actual), View.of(reference)
            stats, error = measure(*views), max(error, relative_error(actual, reference))
            reason = judge_use(reference, stats, quality, tolerance, bool(kind))
            reason = reason or judge_result(*views, stats, tolerance)
        if reason:
            broken[name] = reason
    return Findings(broken, tuple(qualities), error, int(badness.argmax()))


def _joined(arrays: Sequence[Array]) -> Array:
    is_alike = len({each.shape[1:] for each in arrays}) == 1
    return np.concatenate([np.atleast_1d(each) if is_alike else each.ravel() for each in arrays])
