"""ONNX's own operator tests, with their expected outputs as the device.

    python -m benchmarks.onnx_nodes [PART_OF_A_NAME...] [--only right|reversed]

Right results should not be blamed. Reversed ones must not agree, and nothing may crash.
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx

import opdiff


def is_plain(value):
    """Whether a dump can hold it as a .npy file of numbers."""
    is_array = isinstance(value, np.ndarray | np.generic)
    return is_array and value.dtype.kind in "biuf" and value.dtype.isbuiltin == 1


def cases(words):
    """The tests of one node. The others spell out a function, or hold text, lists or odd types."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases()
    for case in found:
        inputs, outputs = case.data_sets[0]
        is_chosen = not words or any(word in case.name for word in words)
        if (
            is_chosen
            and len(case.model.graph.node) == 1
            and all(map(is_plain, (*inputs, *outputs)))
        ):
            yield case


def answer(folder, side, inputs, outputs):
    """The verdict, and the culprits' causes, or that it drew random numbers."""
    (folder / side).mkdir()
    for name, array in ({f"{name}.0": x for name, x in inputs.items()} | outputs).items():
        np.save(folder / side / f"{name}.1.npy", array)
    try:
        result = opdiff.compare(folder / side, folder / "reference", jobs=1)
    except opdiff.OpdiffError:
        return "refused"
    except Exception as error:  # counted, so that one crash hides no other
        return f"crashed: {error!r}"
    findings = result.culprits or [x for x in result.excused if x.cause == "random"]
    return " ".join([result.verdict, *sorted({each.cause for each in findings})])


def answers(case, folder, sides):
    graph, (given, expected) = case.model.graph, case.data_sets[0]
    graph.node[0].name = "node"
    onnx.save(case.model, folder / "model.onnx")
    inputs = {info.name: np.asarray(x) for info, x in zip(graph.input, given, strict=False)}
    slots = [list(graph.node[0].output).index(info.name) for info in graph.output]
    right = {f"node.{slot}": np.asarray(x) for slot, x in zip(slots, expected, strict=True)}
    try:
        opdiff.capture(folder / "model.onnx", folder / "reference", inputs=inputs)
    except opdiff.OpdiffError:
        yield "capture", "refused"
        return
    yield "capture", "done"
    if "right" in sides:
        yield "right", answer(folder, "right", inputs, right)
    wrong = {name: np.flip(x) for name, x in right.items()}
    # By the test's own tolerance: reversing a symmetric window changes only its rounding.
    is_alike = all(
        np.allclose(wrong[name], x, case.rtol, case.atol, True) for name, x in right.items()
    )
    if "reversed" in sides and not is_alike:
        yield "reversed", answer(folder, "reversed", inputs, wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--only", choices=["right", "reversed"])
    flags, names = parser.parse_args(), defaultdict(list)
    for case in cases(flags.words):
        with tempfile.TemporaryDirectory() as folder:
            for key in answers(case, Path(folder), flags.only or ("right", "reversed")):
                names[key].append(case.name.removeprefix("test_"))
    for (side, said), found in sorted(names.items()):
        is_expected = (side, said) in (("capture", "done"), ("right", "agree"))
        is_expected |= side == "reversed" and said.startswith("diverge")
        print(f"{side}: {len(found)} {said}", "" if is_expected else " ".join(found))
    print(f"{time.process_time():.0f} s of processor time")


if __name__ == "__main__":
    main()
