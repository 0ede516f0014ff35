"""The results of several devices or models, each compared with one reference."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opdiff.core.result import Comparison, Verdict


class Member(NamedTuple):
    run: Path
    result: Comparison | None
    failure: str = ""  # why there is no result


@dataclass(frozen=True)
class Batch:
    members: tuple[Member, ...]

    @property
    def verdict(self) -> Verdict:
        verdicts = {x.result.verdict if x.result else "inconclusive" for x in self.members}
        if "diverge" in verdicts:
            return "diverge"
        return "agree" if verdicts == {"agree"} else "inconclusive"
