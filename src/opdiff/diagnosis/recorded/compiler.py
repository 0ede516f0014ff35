"""What a run's compiled code means for its result."""

from __future__ import annotations

import math

from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison
from opdiff.core.setup import Compilation, Miscompiled
from opdiff.diagnosis.ruling import Symptom


def symptom_of(fault: Miscompiled) -> Symptom:
    words = Message(
        "training.compiled_backward" if fault.is_backward else "training.compiled_forward",
        module=fault.module,
        error=math.inf if fault.error is None else fault.error,
    )
    return Symptom("compiled", words, fault.error)


def qualified(result: Comparison, compilation: Compilation) -> Comparison:
    """A run does not agree while code that the user runs was never seen to."""
    if compilation.untried:
        doubt = Message("training.compiled_untried", count=compilation.untried)
        if result.verdict == "agree":
            summary = sentences(Message("training.agrees_eagerly"), doubt)
            return result.changed(verdict="inconclusive", summary=summary)
        return result.changed(notes=(*result.notes, doubt))
    if compilation.tried and not compilation.faults:
        return result.changed(notes=(Message("training.compiled_agrees"), *result.notes))
    return result
