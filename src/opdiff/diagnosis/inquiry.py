"""All that was found out about one run, before it is listed and given a verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opdiff.core.graph import Port
from opdiff.core.quality import LayerLoss, OutputQuality
from opdiff.core.result import Finding, ModelOutput
from opdiff.diagnosis.evidence.hidden import Hidden
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.outputs.locating import Located
from opdiff.diagnosis.ruling import Ruling
from opdiff.diagnosis.standing import Standings


class Inquiry(NamedTuple):
    flow: Flow
    hidden: Hidden | None
    rulings: Mapping[Port | None, Ruling]
    standings: Standings  # in which the culprits of spoiled results count as faults too
    culprits: Sequence[Finding]  # best first
    excused: Sequence[Finding]
    accused: Mapping[int, str]  # the rows that show a culprit or a spoiled result, with the reason
    blind_spot: Ruling | None
    located: Located
    outputs: tuple[OutputQuality, ...]
    model_outputs: tuple[ModelOutput, ...]
    losses: tuple[LayerLoss, ...]
