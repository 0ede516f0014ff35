"""What quantisation changes in the question that an operator is asked."""

from __future__ import annotations

from opdiff.core import thresholds
from opdiff.core.codes import coding_of
from opdiff.core.dtypes import FLOAT16
from opdiff.diagnosis.flow import Flow
from opdiff.diagnosis.steps import Step
from opdiff.pairing.quantisation import quantises
from opdiff.replay.floor import Arithmetic
from opdiff.replay.protocol import Backend
from opdiff.replay.sources.integer_kernels import IntegerKernels
from opdiff.replay.sources.quantised import OnCodes, OnValues

_CODES = 255  # steps across an int8 tensor's range


def _only_reads_codes(flow: Flow, step: Step) -> bool:
    """Whether it reads codes and makes none, so that nothing in it is rounded to a step."""
    reads_codes = not flow.plan.coded.isdisjoint(step.op.inputs[:1])
    return reads_codes and not step.span and not quantises(step.op)


def adapted(
    flow: Flow, step: Step, known: Arithmetic, backends: list[Backend]
) -> tuple[Arithmetic, list[Backend]]:
    """The arithmetic and the back ends with which to replay a step, if it is quantised.

    The arithmetic and the back ends, as quantisation changes them for this operator.

    `backends` are the model, if there is one, and the compiled operators.
    """
    plan, reading = flow.plan, step.reading
    is_quantised = not plan.quantised.isdisjoint((step.op.name, *step.span))
    if not is_quantised and flow.own_tolerance(step.port).precision != "int8":
        return known, backends
    if coding := coding_of(flow.rows[flow.witness[step.port]].actual):
        known = known._replace(least=max(known.least, coding.scale.step / 2))
    elif reading and not (plan.against_codes and _only_reads_codes(flow, step)):
        values = reading.stats.reference
        known = known._replace(least=max(known.least, (values.max - values.min) / _CODES / 2))
    codings = (coding, *(coding_of(each.row.actual) for each in step.inputs))
    if any(each and each.provenance == "fitted" for each in codings):
        # Error that the codes inherited has bent the fit, by about its square or its bias.
        inherited = max(step.inherited.error**2, step.inherited.bias)
        bent = thresholds.FIT_BEND * min(inherited, thresholds.GROSS)
        known = known._replace(step=max(known.step, bent), is_biased=True)
    *models, compiled = backends
    if not plan.against_codes:
        models = [*map(OnValues, models)]
    elif is_quantised:  # the replay has the device's losses, and only its rounding is left
        known, models = known._replace(step=FLOAT16.roundoff), [*map(OnCodes, models)]
    if step.op.name in plan.quantised:
        compiled = IntegerKernels(compiled, plan.against_codes)
    return known, [*models, compiled]
