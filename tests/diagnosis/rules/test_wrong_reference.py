"""The rule `wrong_reference`: where it must answer, and where it must not."""

import numpy as np
import pytest

import opdiff
from tests.diagnosis.runs import (
    HandMade,
    blamed,
    compared,
    demo_emulator,
    edit_reference,
    half,
    normal,
)
from tests.diagnosis.small_runs import Device, arrays, excused


@pytest.mark.parametrize("model", [False, True])
def test_an_in_place_reference_is_recognised(tmp_path, model):
    demo_emulator(fusion="off").write_run(tmp_path)
    rectified = np.load(next((tmp_path / "reference").glob("relu2.*")))
    for name in ("conv2", "bn2"):
        edit_reference(tmp_path, name, lambda _: rectified)
    result = compared(tmp_path, model)
    assert result.verdict == "agree"
    assert excused(result) == [("conv2", "wrong_reference"), ("bn2", "wrong_reference")]


def test_references_of_two_inputs_in_the_wrong_order_are_recognised(tmp_path):
    x, y = normal(20, 20), normal(20, 20, seed=1)
    run = (
        HandMade(tmp_path)
        .add("x", "Data", [], (half(x)[0], y))
        .add("y", "Data", [], (half(y)[0], x))
    )
    result = run.add("difference", "Sub", ["x", "y"], (half(x)[0] - half(y)[0], x - y)).compare()
    assert (result.culprits, excused(result)) == (
        (),
        [("x", "wrong_reference"), ("y", "wrong_reference")],
    )


@pytest.mark.parametrize("model", [False, True])
def test_a_reference_that_replay_and_the_consumers_contradict_is_wrong(tmp_path, model):
    demo_emulator().write_run(tmp_path)
    edit_reference(tmp_path, "pool", lambda x: normal(*x.shape))
    result = compared(tmp_path, model)
    assert (result.culprits, excused(result)) == ((), [("pool", "wrong_reference")])


PICTURE = normal(2, 8, 12, 12)


GAIN, OFFSET = normal(8, 1, 1, seed=1, mean=2, scale=0.3), normal(8, 1, 1, seed=2)


LAYERS = {
    "Convolution": ((), lambda x: x[..., ::-1] + 1),
    "BatchNorm": (("mean", "variance", "a", "b"), lambda x: (x - OFFSET) / GAIN),
    "Scale": (("a", "b"), lambda x: x * GAIN[::-1] + OFFSET[::-1]),
    "ReLU": ((), lambda x: np.maximum(x, 0)),
}


CHAINS = ["BatchNorm Scale", "BatchNorm Scale ReLU", "BatchNorm ReLU", "Scale ReLU"]


def compared_chain(folder, chain, shared, faulty=None):
    """The layers from number `shared` on write to one blob."""
    kinds, sound, ours = ["Convolution", *chain.split()], [PICTURE], [PICTURE]
    for kind in kinds:
        sound.append(LAYERS[kind][1](sound[-1]))
        ours.append(LAYERS[kind][1](ours[-1]) * (1.5 if kind == faulty else 1))
    run, last = HandMade(folder).add("x", "Data", [], half(PICTURE)), "x"
    for name in LAYERS["BatchNorm"][0]:
        run.add(name, "Const", [], (GAIN, None), dumped=False)
    for n, kind in enumerate(kinds):
        pair = half(ours[n + 1])[0], sound[-1 if n >= shared else n + 1]
        run.add(kind, kind, [last, *LAYERS[kind][0]], pair, with_inputs=False)
        last = kind
    return run.add("next", "Custom", [last], (half(-ours[-1])[0], -sound[-1])).compare(jobs=1)


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("chain", CHAINS)
def test_sound_layers_agree(tmp_path, chain, shared):
    result = compared_chain(tmp_path, chain, shared)
    assert (blamed(result), result.verdict) == ([], "agree")


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("chain", CHAINS)
def test_a_fault_among_them_is_not_excused(tmp_path, chain, shared):
    assert compared_chain(tmp_path, chain, shared, faulty=chain.split()[0]).verdict == "diverge"


def test_swapped_results_are_not_blamed_on_the_reference_for_what_merely_runs_next(tmp_path):
    start, end, other = (normal(4, 64, seed=seed) for seed in range(3))
    ours = arrays(tmp_path / "a", a=end, b=other, c=start, d=2 * other)
    theirs = arrays(tmp_path / "r", a=start, b=other, c=end, d=2 * other)
    assert opdiff.compare(ours, theirs).verdict == "diverge"


@pytest.mark.parametrize("kind", ["Relu", "Dropout", "Custom"])
def test_a_consumer_with_nothing_to_change_is_no_in_place_layer(tmp_path, kind):
    x = np.abs(normal(30, 30))
    run = Device(tmp_path, x=x).add("bad", "Custom", ["x"], (half(x * 2)[0], x))
    result = run.add("next", kind, ["bad"], half(x)).compare()
    # Only a reader that can be replayed shows that it did not read those values.
    first = (*result.culprits, *result.excused)[0]
    assert (first.op, first.cause) == ("bad", "saved_elsewhere" if kind == "Relu" else "scale")


def test_a_mean_of_centred_values_is_not_called_a_wrong_reference(tmp_path):
    x = normal(64, 64)
    run = Device(tmp_path, x=x - x.mean(1, keepdims=True))
    run.compute("mean", "ReduceMeanD", ["x"], lambda x: x.mean(1)[:, None], attrs={"axes": [1]})
    result = run.compute("centre", "Sub", ["x", "mean"], np.subtract).compare()
    assert (result.verdict, [x.cause for x in result.excused]) == ("agree", ["amplified"])
