"""What each sign of a fault is given: the steps around one, and what holds for the whole run."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import NamedTuple

import numpy as np

from opdiff.core import thresholds
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.messages import Message
from opdiff.core.precision import TF32, coarsest, precision_of
from opdiff.diagnosis.drift.curves import bend_of
from opdiff.diagnosis.drift.distances import Distance, LogPair
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats.run_log import LogHeader, Quantity

_RATES = ("p", "drop_prob")  # of dropout, beside the settings that have it in their name


class StepFault(NamedTuple):
    step: int
    quantity: Quantity
    cause: str
    evidence: str
    error: float | None = None
    is_sudden: bool = True


class NearSteps(NamedTuple):
    before: Sequence[Distance]
    ahead: Sequence[Distance]  # as many steps, from the one in question on

    @property
    def now(self) -> Distance:
        return self.ahead[0]

    @property
    def after(self) -> Sequence[Distance]:
        return self.ahead[: thresholds.STEPS_AFTER]

    @property
    def is_reordered(self) -> Array:
        return np.asarray(np.any([each.is_reordered for each in self.after], 0))


class Lookout:
    def __init__(self, pair: LogPair, chosen: Settings) -> None:
        self.pair = pair
        stated = (str(x.settings.get("tensors", "")).split() for x in pair.headers)
        dtypes = [BY_NAME[name] for name in chain(*stated) if name in BY_NAME]
        # Statistics cannot show whether a device multiplies float32 values with fewer digits.
        self.tolerance = chosen.tolerances()[coarsest([TF32, *map(precision_of, dtypes)])]
        self.is_random = any(map(_draws_random_numbers, pair.headers))
        self.has_skipped = False  # so far
        seen = {each.name for each in pair.quantities if each.kind == "forward"}
        self.sees_most = len(seen) > thresholds.MAJORITY * len(pair.headers[1].modules)
        self.are_weights_alike = len({str(x.settings.get("dtype")) for x in pair.headers}) == 1

    def windows(self, distances: Iterable[Distance]) -> Iterator[NearSteps]:
        """One for each step. The steps that a loss scaler skipped are no one's neighbours."""
        before: deque[Distance] = deque(maxlen=thresholds.STEPS_BEFORE)
        rest = iter(distances)
        ahead = deque(islice(rest, thresholds.STEPS_BEFORE))
        while ahead:
            now = ahead.popleft()
            self.has_skipped |= now.is_skipped
            yield NearSteps(list(before), [now, *(x for x in ahead if not x.is_skipped)])
            before.extend([] if now.is_skipped else [now])
            ahead.extend(islice(rest, 1))

    def traced_back(
        self, fault: StepFault, window: NearSteps, figure: Callable[[Distance], float]
    ) -> StepFault:
        """A fault that grew slowly began where the curve of its figure bends."""
        last = window.after[-1].step
        past = [(x.step, figure(x)) for x in takewhile(lambda x: x.step <= last, self.pair)]
        start = past[bend_of(np.nan_to_num([value for _, value in past]))][0]
        return fault._replace(step=min(start, fault.step), is_sudden=False)


def worded(quantity: Quantity) -> str:
    name = f"{quantity.name} ({quantity.part})" if quantity.kind == "state" else quantity.name
    return Message(f"quantity.{quantity.kind}", name=name)


def _draws_random_numbers(header: LogHeader) -> bool:
    return any(
        (key in _RATES or "dropout" in key) and isinstance(rate, float) and 0 < rate < 1
        for module in header.modules.values()
        if module.get("training")
        for key, rate in module.items()
    )
