"""Whether `opdiff fix` mends each wrong run, as checked without opdiff on new inputs."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnx

import opdiff
from benchmarks import models
from benchmarks.runtimes import truth
from benchmarks.runtimes.workers import Refused

STATES = ("wrong",)
NEW_SEEDS = (1001, 1002, 1003)


def trial(case, scratch):
    found = opdiff.fix(case.model, scratch, inputs=case.inputs, device=case.device, jobs=1)
    record = {"is_confirmed": found.is_confirmed, "builds": found.builds}
    record |= {"said": found.mends or found.summary, "means": _means(found)}
    return record | {
        "left": _error(case, found.model or case.model) if found.is_confirmed else None
    }


def _means(found):
    said = (part for mend in found.mends for part in mend.values.get("parts", [mend]))
    return [each.values["how"] for each in said if "how" in each.values]


def _error(case, mended):
    """Of the mended model on the runtime, against the original on the reference."""
    ours, theirs = (onnx.load(path).graph for path in (mended, case.model))
    if (ours.input, ours.output) != (theirs.input, theirs.output):
        return float("inf")
    with suppress(Refused):
        return max(
            truth.Reference(case.model, inputs).worst_error(case.device(mended, inputs))
            for inputs in (_new_inputs(case, seed) for seed in NEW_SEEDS)
        )
    return float("inf")


def _new_inputs(case, seed):
    if case.name in models.MODELS:
        return models.inputs(case.name, seed=seed)
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(x.shape).astype(x.dtype) for name, x in case.inputs.items()}


def report(records):
    called = [each for each in records if each["is_confirmed"]]
    right = [each for each in called if each["left"] <= truth.RIGHT]
    wrong = [each for each in called if each["left"] >= truth.WRONG]
    print(f"Mended: {len(right)} of {len(records)} wrong runs")
    print(
        f"Called mended but wrong: {len(wrong)}; unclear: {len(called) - len(right) - len(wrong)}"
    )
    if right:
        builds = [each["builds"] for each in right]
        print(f"Builds for a mended run: median {np.median(builds):g}, most {max(builds)}")
    for means, count in Counter(x for each in right for x in each["means"]).most_common():
        print(f"  {count} by {means}")
    for each in records:
        if each not in right:
            print(each["name"], each["runtime"], *each["types"], each["left"], each["said"])
