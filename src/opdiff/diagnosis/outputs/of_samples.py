"""All of a model's outputs, over one or more samples in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opdiff.core.dtypes import Array
from opdiff.core.quality import OutputKind, OutputQuality
from opdiff.core.view import View
from opdiff.diagnosis.outputs.judge import Output, judge_output
from opdiff.diagnosis.tolerance.levels import Levels
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.metrics.measure import measure

if TYPE_CHECKING:
    from opdiff.frameworks.onnx_model import OnnxModel

Samples = Sequence[Mapping[str, Array]]


class SampledOutputs(NamedTuple):
    broken: dict[str, str]  # the spoiled outputs, and why
    outputs: tuple[OutputQuality, ...]
    error: float  # the largest of the outputs'
    worst_sample: int


def sampled_outputs(
    model: OnnxModel,
    results: Samples,
    expected: Samples,
    precision: str,
    stated: Mapping[str, OutputKind],
) -> SampledOutputs:
    """Ask the judge about each output of `results`, which were computed in `precision`."""
    tolerance = Settings(precision).tolerances()[precision]
    broken, qualities, error, worst = {}, [], 0.0, (0.0, 0)
    for name in results[0]:
        pairs = [(a[name], b[name]) for a, b in zip(results, expected, strict=True)]
        maker = model.producers.get(name)
        types = [model.by_name[maker.op].op_type] if maker else []
        output = Output([name], types, stated.get(name) or stated.get(""))
        views = [(View.of(ours), View.of(theirs)) for ours, theirs in pairs]
        spoiled, quality, stats = judge_output(views, tolerance, output, with_quality=True)
        if spoiled:
            broken[name] = spoiled
        if output.kind != "boxes":  # their order and their number may differ
            error = max(error, min(Levels.of(stats).error, 1.0) if stats else 1.0)
        if quality:
            qualities.append(quality)
            worst = max(worst, (quality.worst, -quality.worst_sample))
        elif pairs[1:]:
            worst = max(worst, *((relative_error(*pair), -n) for n, pair in enumerate(pairs)))
    return SampledOutputs(broken, tuple(qualities), error, -worst[1])


def relative_error(actual: Array, reference: Array, most: float = 1.0) -> float:
    """The error of two arrays: 1 for another shape, and `most` for NaN or inf."""
    if np.shape(actual) != np.shape(reference):
        return 1.0
    stats = measure(View.of(np.asarray(actual)), View.of(np.asarray(reference)))
    return min(Levels.of(stats).error, most)
