"""Faults that the files show by themselves, so that no reference's values are needed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain

from opdiff.core.optypes import Trait
from opdiff.diagnosis.evidence.births import births
from opdiff.diagnosis.evidence.overwritten import overwritten_inputs
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.ruling import Evidence, Symptom
from opdiff.diagnosis.steps import Step


def shown_by(flow: Flow) -> Iterator[tuple[Step, Evidence]]:
    """Overwritten inputs, calls with other arguments and, in a lone run, where NaN is born."""
    stated = ((each.row, Symptom(*each[1:])) for each in flow.plan.differences)
    born = births(flow) if flow.plan.is_alone else ()
    for number, symptom in chain(overwritten_inputs(flow), stated, born):
        row = flow.rows[number]
        op = flow.graph.ops[row.port.op if symptom.cause in _BORN and row.port else row.op]
        step = Step(op, flow.port_for(number), flow.by_row[number], (), Trait.NONE)
        yield step, Evidence(excess=math.inf, symptom=symptom)


_BORN = ("nan", "overflow")  # a reader's copy may be all that shows these
