"""What a device returned, put to the one judge of outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from opdiff.core.dtypes import Array
from opdiff.core.quality import OutputKind
from opdiff.core.view import View
from opdiff.devices.protocol import Arrays
from opdiff.diagnosis.outputs.judge import Output, judge_output
from opdiff.diagnosis.outputs.of_samples import relative_error
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.frameworks.onnx_model import OnnxModel


class Standard(NamedTuple):
    """What a model's tensors are held to."""

    model: OnnxModel
    precision: str
    tolerance: float | None = None  # the user's own
    kinds: Mapping[str, OutputKind] = {}  # as the user stated them

    def spoiled(self, name: str, actual: Array, expected: Array) -> str | None:
        """Why a user cannot rely on this tensor, or None."""
        maker = self.model.producers.get(name)
        types = [self.model.by_name[maker.op].op_type] if maker else []
        kind = self.kinds.get(name, self.kinds.get("")) if name in self.model.outputs else None
        allowed = Settings(self.precision, self.tolerance).tolerances()[self.precision]
        pair = View.of(actual), View.of(expected)
        return judge_output([pair], allowed, Output([name], types, kind)).spoiled

    def wrong(self, actual: Arrays, expected: Arrays) -> dict[str, str]:
        """The spoiled ones of the `expected` tensors, and why."""
        reasons = {name: self.spoiled(name, actual[name], x) for name, x in expected.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def badness(self, actual: Arrays, expected: Arrays) -> tuple[bool, float]:
        """For finding the worst of several runs."""
        return bool(self.wrong(actual, expected)), distance(actual, expected)

    def stands_for(self, watched: Arrays, unchanged: Arrays, expected: Arrays) -> bool:
        """Whether a watched run gave the unchanged run's outputs.

        Without fusion the roundings differ. So each output must be right where that run's is, and
        elsewhere wrong in the same way: nearer to that run's than to the reference.
        """
        wrong = self.wrong(unchanged, expected).keys()
        return wrong == self.wrong(watched, expected).keys() and all(
            _error(watched[x], unchanged[x]) < _error(watched[x], expected[x]) for x in wrong
        )


def distance(actual: Arrays, expected: Arrays) -> float:
    """The largest relative error of the `expected` tensors."""
    return max((_error(actual[name], x) for name, x in expected.items()), default=0.0)


def same_bits(ours: Arrays, theirs: Arrays) -> bool:
    return all(
        ours[name].shape == x.shape and ours[name].tobytes() == x.tobytes()
        for name, x in theirs.items()
    )


def _error(actual: Array, expected: Array) -> float:
    return relative_error(actual, expected, math.inf)
