"""Choosing among many guesses at one place of a module, with what its other layers have shown."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
_MOST_MISSES = 2  # searches that may fail in a family, before its other members are spared them


class Chooser:
    def __init__(self) -> None:
        self._fitted: dict[object, list[int]] = {}  # by family: the guesses that fitted so far
        self._misses = Counter[object]()

    def chosen(
        self, family: object, guesses: Sequence[T], misfit: Callable[[T], float], enough: float = 0
    ) -> T | None:
        """One that fitted the family before, or else the best. A guess fits up to a misfit of 1.

        The search ends at a misfit that is small `enough`.
        """
        fitted = self._fitted.setdefault(family, [])
        for known in (x for x in fitted if x < len(guesses) and misfit(guesses[x]) <= 1):
            return guesses[known]
        least, best = math.inf, 0
        for number, guess in enumerate(guesses if self._misses[family] < _MOST_MISSES else ()):
            least, best = min((least, best), (misfit(guess), number))
            if least <= enough:
                break
        if least > 1:
            self._misses[family] += bool(guesses)
            return None
        fitted.append(best)
        return guesses[best]
