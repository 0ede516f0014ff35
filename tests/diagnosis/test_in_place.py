"""Caffe's in-place layers leave the last one's values in the reference of each."""

import numpy as np
import pytest

from tests.diagnosis.runs import HandMade, blamed, half, normal

X = normal(2, 8, 12, 12)
A, B = normal(8, 1, 1, seed=1, mean=2, scale=0.3), normal(8, 1, 1, seed=2)
LAYERS = {
    "Convolution": ((), lambda x: x[..., ::-1] + 1),
    "BatchNorm": (("mean", "variance", "a", "b"), lambda x: (x - B) / A),
    "Scale": (("a", "b"), lambda x: x * A[::-1] + B[::-1]),
    "ReLU": ((), lambda x: np.maximum(x, 0)),
}
CHAINS = ["BatchNorm Scale", "BatchNorm Scale ReLU", "BatchNorm ReLU", "Scale ReLU"]


def compared(folder, chain, shared, faulty=None):
    """The layers from number `shared` on write to one blob."""
    kinds, sound, ours = ["Convolution", *chain.split()], [X], [X]
    for kind in kinds:
        sound.append(LAYERS[kind][1](sound[-1]))
        ours.append(LAYERS[kind][1](ours[-1]) * (1.5 if kind == faulty else 1))
    run, last = HandMade(folder).add("x", "Data", [], half(X)), "x"
    for name in LAYERS["BatchNorm"][0]:
        run.add(name, "Const", [], (A, None), dumped=False)
    for n, kind in enumerate(kinds):
        pair = half(ours[n + 1])[0], sound[-1 if n >= shared else n + 1]
        run.add(kind, kind, [last, *LAYERS[kind][0]], pair, with_inputs=False)
        last = kind
    return run.add("next", "Custom", [last], (half(-ours[-1])[0], -sound[-1])).compare(jobs=1)


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("chain", CHAINS)
def test_sound_layers_agree(tmp_path, chain, shared):
    result = compared(tmp_path, chain, shared)
    assert (blamed(result), result.verdict) == ([], "agree")


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_fault_among_them_is_not_excused(tmp_path, chain, shared):
    assert compared(tmp_path, chain, shared, faulty=chain.split()[0]).verdict == "diverge"
