"""How much error each precision explains."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, DType
from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait
from opdiff.core.precision import PRECISIONS, coarsest
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.replay.floor import Arithmetic


class Tolerance(NamedTuple):
    precision: str
    error: float  # the relative error that a whole network may accumulate
    bias: float  # the same, for a gain or an offset
    step: float  # what one rounding may add
    code_step: float = 0.0  # of a quantised tensor, in which smaller values are lost

    @property
    def matrix_step(self) -> float:
        """Matrix units round float32 to TF32 or HF32, which have about float16's digits."""
        return max(self.step, FLOAT16.roundoff * (self.precision == "float32"))

    def arithmetic(self, stored: DType, traits: Trait) -> Arithmetic:
        step = self.matrix_step if traits & Trait.MATRIX else self.step
        return Arithmetic(step, largest=stored.largest, is_biased=step > self.step)

    def faint(self, size: float) -> float:
        """The absolute error that means nothing in a tensor of this rms, as in a Sigmoid's tail."""
        return max(self.step * min(size, 1.0), self.flushed(size), self.code_step)

    def flushed(self, size: float) -> float:
        """Devices may flush float16's subnormal values to zero, harmlessly beside larger ones."""
        is_harmless = size > thresholds.CLEARLY**2 * FLOAT16.least_normal
        return FLOAT16.least_normal if self.precision == "float16" and is_harmless else 0.0


def _usual(precision: str) -> Tolerance:
    t = thresholds
    finer = FLOAT32.roundoff / t.FLOAT32_STEP
    error, step = {
        "exact": (t.FLOAT32_TOLERANCE, t.FLOAT32_STEP),  # integers against floats
        "float64": (t.FLOAT32_TOLERANCE * finer, FLOAT32.roundoff),
        "float32": (t.FLOAT32_TOLERANCE, t.FLOAT32_STEP),
        "float16": (t.FLOAT16_TOLERANCE, FLOAT16.roundoff),
        "bfloat16": (t.BFLOAT16_TOLERANCE, BFLOAT16.roundoff),
        "int8": (t.INT8_TOLERANCE, t.INT8_STEP),
        "float8": (t.INT8_TOLERANCE, BY_NAME["float8_e5m2"].roundoff),
    }[precision]
    return Tolerance(precision, error, error / t.PART, step)


class Settings(NamedTuple):
    """What users can change about judging."""

    precision: str | None = None  # arithmetic that the files do not show
    tolerance: float | None = None  # replaces every precision's relative error
    min_coverage: float = 0.8
    output_kinds: Mapping[str, str] | None = None
    has_tf32: bool = False  # float32 products keep only the digits of float16

    def checked(self) -> Settings:
        if self.precision not in (None, *PRECISIONS[1:]):
            raise OpdiffError(Message("judge.bad_precision", choices=PRECISIONS[1:]))
        # A bare 5, meant as 5%, would let anything agree.
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise OpdiffError(Message("judge.bad_tolerance"))
        if not 0 <= self.min_coverage <= 1:
            raise OpdiffError(Message("judge.bad_coverage"))
        checked_kinds(self.output_kinds)
        return self

    def tolerances(self) -> dict[str, Tolerance]:
        """By the precision that the files show."""
        assumed = self.precision or "exact"
        return {name: self._set(_usual(coarsest((name, assumed)))) for name in PRECISIONS}

    def _set(self, usual: Tolerance) -> Tolerance:
        if self.has_tf32 and usual.precision == "float32":
            usual = _usual("float16")._replace(precision="float32", step=usual.step)
        if self.tolerance is None:
            return usual
        error = self.tolerance
        if error <= usual.error:
            return usual._replace(error=error, bias=min(usual.bias, error))
        return usual._replace(error=error, bias=error, step=error)
