"""Is the cause true, that `opdiff run` gives for an operator that a runtime gets wrong?

Nothing is planted, so the kind of each bug is measured without opdiff. It is a bug of range if the
operator has an exponential inside, and the runtime is right once the inputs are small. Any other
is a bug of meaning: these runtimes repeat their results, and none has tiles or narrow types. The
causes that are true of each kind are model-labelled. `shape` is true if an output has another
shape. Every other cause is false, a place such as `tail` or `nan` too; `unknown` is neither.
"""

from collections import Counter

import numpy as np

import opdiff
from benchmarks.diagnosis import scoring
from benchmarks.runtimes import truth

STATES = ("wrong",)
EXPONENTIAL = {"Elu", "LogSoftmax", "ReduceLogSumExp", "Selu", "Softmax", "Softplus"}
OF_RANGE = {"hidden_overflow", "underflow"}
OF_MEANING = {"variant", "two_readings"}
OF_TYPE = {
    "Resize": {"resize_mode"},
    "ArgMax": {"invalid_result"},
    "ArgMin": {"invalid_result"},
    "InstanceNormalization": {"epsilon"},
    "LayerNormalization": {"epsilon"},
}


def true_causes(case):
    expected = truth.Reference(case.model, case.inputs).values
    outputs = case.device(case.model, case.inputs)
    is_reshaped = any(x.shape != expected[name].shape for name, x in outputs.items())
    return _of_values(case) | ({"shape"} if is_reshaped else set())


def _of_values(case):
    if not EXPONENTIAL.isdisjoint(case.types):
        small = {name: x / 100 for name, x in case.inputs.items()}
        expected, outputs = (
            truth.Reference(case.model, small).values,
            case.device(case.model, small),
        )
        # A runtime may drop an axis of extent 1 as well, and a Softplus may now be nearly zero.
        pairs = ((x.ravel(), expected[name].ravel()) for name, x in outputs.items())
        if all(np.allclose(*pair, truth.RIGHT, truth.RIGHT) for pair in pairs):
            return OF_RANGE
    return OF_MEANING.union(*(OF_TYPE.get(kind, ()) for kind in case.types))


def trial(case, scratch):
    try:
        culprits = opdiff.run(case.model, scratch, inputs=case.inputs, device=case.device).culprits
    except opdiff.OpdiffError:
        culprits = ()
    first = next(iter(culprits), None)
    if not first or set(case.guilty).isdisjoint(first.originals or [first.op]):
        return {"mark": "not located"}
    mark = "true" if first.cause in true_causes(case) else "false"
    mark = "unknown" if first.cause == "unknown" else mark
    return {"mark": mark, "cause": first.cause, "evidence": str(first.evidence)}


def report(records):
    located = [r for r in records if r["mark"] != "not located"]
    for r in located:
        if r["mark"] != "true":
            print("{name} on {runtime}, at {guilty}: {cause} ({mark}). {evidence}".format(**r))
    marks = ("true", "unknown", "false")
    scoring.titles("Located", *(f"Cause {mark}" for mark in marks))
    shares = (scoring.share(located, lambda r, mark=mark: r["mark"] == mark) for mark in marks)
    scoring.line(f"{len(located)} of {len(records)}", *shares)
    print(dict(Counter(r["cause"] for r in located if r["mark"] == "true").most_common()))
