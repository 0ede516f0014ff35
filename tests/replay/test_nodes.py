"""What the indices of a model's own nodes must satisfy."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import NpyDevice
from tests.replay.cases import DETECTIONS, kept

SCORES = np.float32([[1, 7, 3, 5], [8, 2, 6, 4]])
CENTRED = np.float32([[[2, 2, 4, 4], [2, 3, 4, 4], [8, 8, 1, 1], [6, 6, 2, 2], [21, 21, 2, 2]]])
TWO = [np.int64([2])]
CASES = {
    "ArgMax": ({"axis": 1, "keepdims": 0}, [], [1, 0], [[3, 0], [1, 4], [-1, 0]]),
    "ArgMin": ({}, [], [[0, 1, 0, 1]], [[[0, 1, 1, 1]]]),
    "TopK": ({}, TWO, [[1, 3], [0, 2]], [[[3, 1], [0, 2]], [[1, 1], [0, 2]], [[1, 2], [0, 2]]]),
    "TopK least": ({"largest": 0}, TWO, [[0, 2], [1, 3]], [[[1, 3], [0, 2]]]),
    "NonMaxSuppression": (
        {},
        DETECTIONS,
        kept(0, 3, 2),
        [kept(0, 1, 3), kept(0, 2, 3), kept(0, 3, 4), kept(0, 3), kept(1, 3, 2)],
    ),
    "NonMaxSuppression centred": (
        {"center_point_box": 1},
        [CENTRED, *DETECTIONS[1:]],
        kept(0, 3, 2),
        [kept(0, 1, 3)],
    ),
}
ANSWERS = [
    (name, answer, answer is right)
    for name, (_, _, right, wrong) in CASES.items()
    for answer in (right, *wrong)
]


@pytest.mark.parametrize(("name", "indices", "is_right"), ANSWERS)
def test_indices_must_be_valid_for_the_nodes_own_inputs(tmp_path, name, indices, is_right):
    kind, (attrs, rest, *_), net = name.split()[0], CASES[name], Builder()
    x, *rest = rest if kind == "NonMaxSuppression" else [SCORES, *rest]
    output, results = net.add(kind, "op", "x", *rest, **attrs), [np.int64(indices)]
    if kind == "TopK":
        net.nodes[-1].output.append(output := "indices")
        results.insert(0, np.take_along_axis(x, np.int64(CASES[name][2]), 1))
    device = NpyDevice(tmp_path, net, [output], x).save("op", *results)
    result = device.compare()
    (op,) = (each for each in result.ops if each.name == "op")
    assert (op.check, op.basis) == ("sound" if is_right else "wrong", "model")
