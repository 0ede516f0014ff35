"""The compiled code that ran within `opdiff.check`, as a part of its result."""

from __future__ import annotations

from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, Finding, OpResult, Remedy
from opdiff.diagnosis.recorded import compiler
from opdiff.diagnosis.torch_compiler import tried_both_ways
from opdiff.frameworks.torch_compiled import Bypassed


def with_compiled(result: Comparison, bypassed: Bypassed) -> Comparison:
    compilation = tried_both_ways(bypassed)
    culprits, ops = list(result.culprits), list(result.ops)
    for fault in {each.module: each for each in compilation.faults}.values():
        name, kind, (cause, evidence, error) = fault.module, fault.type, compiler.symptom_of(fault)
        title, remedy = Message("cause.compiled"), Remedy(Message("advice.compiled"))
        culprits.append(Finding(name, kind, (), name, cause, title, evidence, remedy, error, None))
        ops.append(OpResult(name, kind, len(ops), len(ops), (name,), (), "culprit", "wrong"))
    if compilation.faults:
        summary = sentences(
            Message("verdict.diverges", op=culprits[0].op, title=culprits[0].title),
            Message("verdict.further", count=len(culprits) - 1) if culprits[1:] else "",
        )
        result = result.changed(
            verdict="diverge", summary=summary, culprits=tuple(culprits), ops=tuple(ops)
        )
    return compiler.qualified(result, compilation)
