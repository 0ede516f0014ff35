"""How much error each precision explains."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.precision import PRECISIONS, TF32, coarsest
from opdiff.replay.floor import Arithmetic


class Tolerance(NamedTuple):
    precision: str
    error: float  # the relative error that a whole network may accumulate
    bias: float  # the same, for a gain or an offset
    step: float  # what one rounding may add
    code_step: float = 0.0  # of a quantised tensor, in which smaller values are lost

    @property
    def matrix_step(self) -> float:
        """What one rounding may add in a matrix unit, which may use TF32 or HF32 for float32."""
        return max(self.step, FLOAT16.roundoff * (self.precision == "float32"))

    def arithmetic(self, stored: DType, traits: Trait) -> Arithmetic:
        step = self.matrix_step if traits & Trait.MATRIX else self.step
        return Arithmetic(step, largest=stored.largest, is_biased=step > self.step)

    def faint(self, size: float) -> float:
        """The absolute error that means nothing in a tensor of this rms, as in a Sigmoid's tail."""
        return max(self.step * min(size, 1.0), self.flushed(size), self.code_step)

    def flushed(self, size: float) -> float:
        """The value below which a device may harmlessly flush to zero, in a tensor of this rms."""
        is_harmless = size > thresholds.FLUSH_HARMLESS * FLOAT16.least_normal
        return FLOAT16.least_normal if self.precision == "float16" and is_harmless else 0.0


def _usual(precision: str) -> Tolerance:
    t = thresholds
    finer = FLOAT32.roundoff / t.FLOAT32_STEP
    error, step = {
        "exact": (t.FLOAT32_TOLERANCE, t.FLOAT32_STEP),  # integers against floats
        "float64": (t.FLOAT32_TOLERANCE * finer, FLOAT32.roundoff),
        "float32": (t.FLOAT32_TOLERANCE, t.FLOAT32_STEP),
        TF32: (t.FLOAT16_TOLERANCE, t.FLOAT32_STEP),
        "float16": (t.FLOAT16_TOLERANCE, FLOAT16.roundoff),
        "bfloat16": (t.BFLOAT16_TOLERANCE, BFLOAT16.roundoff),
        "int8": (t.INT8_TOLERANCE, t.INT8_STEP),
        "float8": (t.INT8_TOLERANCE, BY_NAME["float8_e5m2"].roundoff),
    }[precision]
    return Tolerance(
        "float32" if precision == TF32 else precision, error, error * t.BIAS_SHARE, step
    )


@cache
def _usual_given(assumed: str) -> Mapping[str, Tolerance]:
    return {name: _usual(coarsest((name, assumed))) for name in PRECISIONS}


class Settings(NamedTuple):
    """What users can change about judging."""

    precision: str | None = None  # arithmetic that the files do not show
    tolerance: float | None = None  # replaces every precision's relative error
    min_coverage: float = 0.8
    output_kinds: Mapping[str, str] | None = None

    def checked(self) -> Settings:
        if self.precision not in (None, *PRECISIONS[1:]):
            raise OpdiffError(Message("judge.bad_precision", choices=PRECISIONS[1:]))
        # A bare 5, meant as 5%, would let anything agree.
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise OpdiffError(Message("judge.bad_tolerance"))
        if not 0 <= self.min_coverage <= 1:
            raise OpdiffError(Message("judge.bad_coverage"))
        return self

    def tolerances(self) -> dict[str, Tolerance]:
        """The tolerance for each precision that the files may show."""
        return {name: self._set(x) for name, x in _usual_given(self.precision or "exact").items()}

    def _set(self, usual: Tolerance) -> Tolerance:
        if self.tolerance is None:
            return usual
        error = self.tolerance
        if error <= usual.error:
            return usual._replace(error=error, bias=min(usual.bias, error))
        return usual._replace(error=error, bias=error, step=error)
