"""What a device returned, put to the one judge of outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import Array
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.core.precision import coarsest
from opdiff.core.quality import OutputKind
from opdiff.core.result import Comparison
from opdiff.core.view import View
from opdiff.devices.protocol import Arrays
from opdiff.diagnosis.outputs.judge import Output, judge_output
from opdiff.diagnosis.outputs.of_samples import relative_error
from opdiff.diagnosis.tolerance.settings import Settings, Tolerance
from opdiff.frameworks.onnx_model import OnnxModel


class Standard(NamedTuple):
    """What a model's tensors are held to."""

    model: OnnxModel
    precision: str
    tolerance: float | None = None  # the user's own
    kinds: Mapping[str, OutputKind] = {}  # as the user stated them
    shown: Mapping[str, str] = {}  # each tensor's precision where a run showed it, by NODE:SLOT

    def shown_by(self, watched: Comparison) -> Standard:
        """With the precisions of that run. One int8 branch must not loosen another output."""
        shown, overall = dict[str, str](), self.precision
        for name, precision in watched.tensor_table.values("reference_name", "precision"):
            if precision:
                overall = coarsest((overall, precision))
            if precision and name:
                shown[name] = coarsest((shown.get(name, self.precision), precision))
        return self._replace(precision=overall, shown=shown)

    def precision_of(self, names: Iterable[str]) -> str:
        """The coarsest behind these tensors."""
        makers = filter(None, map(self.model.producers.get, names))
        found = [self.shown.get(f"{x.op}:{x.slot}", self.precision) for x in makers]
        return coarsest(found or [self.precision])

    def spoiled(self, name: str, actual: Array, expected: Array) -> str | None:
        """Why a user cannot rely on this tensor, or None."""
        maker = self.model.producers.get(name)
        types = [self.model.by_name[maker.op].op_type] if maker else []
        kind = self.kinds.get(name, self.kinds.get("")) if name in self.model.outputs else None
        if actual.shape != expected.shape and kind != "boxes":
            return Message("run.shape", shape=show(actual.shape), reference=show(expected.shape))
        pair = View.of(as_declared(actual, expected.dtype.name)), View.of(expected)
        return judge_output([pair], self._allowed(name), Output([name], types, kind)).spoiled

    def wrong(self, actual: Arrays, expected: Arrays) -> dict[str, str]:
        """The spoiled ones of the `expected` tensors, and why."""
        reasons = {name: self.spoiled(name, actual[name], x) for name, x in expected.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def badness(self, actual: Arrays, expected: Arrays) -> tuple[bool, float]:
        """For finding the worst of several runs."""
        return bool(self.wrong(actual, expected)), distance(actual, expected)

    def stands_for(self, watched: Arrays, unchanged: Arrays, expected: Arrays) -> bool:
        """Whether a watched run gave the unchanged run's outputs.

        Without fusion the roundings differ, so the bits need not be the same.
        """
        return same_bits(watched, unchanged) or all(
            self._is_alike(name, watched[name], unchanged[name], x) for name, x in expected.items()
        )

    def _is_alike(self, name: str, watched: Array, unchanged: Array, expected: Array) -> bool:
        is_wrong = bool(self.spoiled(name, unchanged, expected))
        if is_wrong != bool(self.spoiled(name, watched, expected)):
            return False
        if is_wrong:  # in the same way: close to that run, or closer than to the reference
            return not self.spoiled(name, watched, unchanged) or (
                _error(watched, unchanged) < _error(watched, expected)
            )
        # Watching must not hide a small fault either.
        floor = max(_error(watched, expected), self._allowed(name).step)
        return _error(unchanged, expected) <= thresholds.FLOORS * floor

    @property
    def allowed(self) -> Tolerance:
        """In the coarsest part of the model."""
        return self._allowed()

    def _allowed(self, *names: str) -> Tolerance:
        precision = self.precision_of(names)
        return Settings(precision, self.tolerance).tolerances()[precision]


def as_declared(array: Array, dtype: str) -> Array:
    """Integers that a runner returned as floats, as integers again, so that they must be equal."""
    if array.dtype.kind != "f" or not dtype.startswith(("int", "uint", "bool")):
        return array
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    return cast if np.array_equal(cast, array) else array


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
