import numpy as np
import pytest

from opdiff.core.dtypes import BFLOAT16
from opdiff.core.errors import OpdiffError
from opdiff.emulation.planting import Fault, Planter
from tests.emulation import networks as n
from tests.emulation.networks import DEMO_KINDS

CONV = "conv2relu2"


@pytest.fixture(scope="module")
def emulator():
    return n.demo()


def tensors(emulator, planters=()):
    run = emulator.device.run(planters)
    return {done.step.op.name: done.outputs[0].widened for done in run if done.outputs}


@pytest.mark.parametrize(("kind", "variant"), [(k, v) for k in DEMO_KINDS for v in DEMO_KINDS[k]])
def test_a_fault_first_shows_at_the_operator_that_it_names(emulator, kind, variant, tmp_path):
    outcome = emulator.write_run(tmp_path, [Fault(kind, variant=variant, seed=1)])
    (planted,) = outcome.planted
    ops, reference = outcome.emulator.graph.ops, n.dumped(tmp_path / "reference")
    assert planted.is_beyond_rounding
    for name, record in n.dumped(tmp_path / "npu").items():
        expected = reference[n.answered(ops[name])].outputs[0].read()
        with np.errstate(invalid="ignore"):
            error = n.error(record.outputs[0].read(), expected)
        if name == planted.op:
            break
        assert error < 2e-3
    if kind != "overwritten":
        assert np.nan_to_num(error, nan=np.inf, posinf=np.inf) == pytest.approx(
            planted.error, abs=3e-3, rel=0.02
        )
    assert not error < (8e-4 if kind == "biased_rounding" else 2e-3)


@pytest.mark.parametrize("kind", ["overflow", "hidden_overflow", "underflow"])
@pytest.mark.parametrize("seed", range(3))
def test_rescaling_preserves_the_models_function(emulator, kind, seed):
    rescaled = emulator.run([emulator.draw(seed, [kind])]).emulator
    assert rescaled is not emulator
    assert n.error(n.only(rescaled.expected), n.only(emulator.expected)) < 1e-5


def test_overflow_is_in_the_reference_too(emulator):
    outcome = emulator.run([Fault("overflow", CONV, 2, "saturate")])
    step = next(s for s in outcome.emulator.device.steps if s.op.name == outcome.planted[0].op)
    assert outcome.emulator.device.trace[step.value].peak == pytest.approx(2 * 65504, rel=1e-3)


def test_hidden_overflow_in_a_spelled_out_layer_norm_leaves_only_the_bias():
    emulator = n.emulated(n.spelled_layer_norm, n.normal(4, 32))
    outcome = emulator.run([Fault("hidden_overflow", "pow", 50, "inf")])
    assert n.error(n.only(outcome.emulator.expected), n.only(emulator.expected)) < 1e-5
    assert np.allclose(n.only(outcome.outputs), n.normal(32, seed=1), atol=2e-3)


def test_a_tail_is_counted_in_the_devices_order(emulator):
    # Of 24 channels, the second block of 16 holds the last 8, so half the bytes is those.
    sound = tensors(emulator)[CONV]
    faulty = tensors(emulator, [Planter(Fault("tail", CONV, 0.5, "zero"))])[CONV]
    assert np.array_equal(faulty[:, :16], sound[:, :16])
    assert sound[:, 16:].any() and not faulty[:, 16:].any()


def test_overwritten_memory_differs_between_producer_and_consumer(emulator, tmp_path):
    emulator.write_dumps(tmp_path, [Fault("overwritten", "pool", 0.1)])
    ops = n.dumped(tmp_path)
    changed = np.flatnonzero(
        ops["conv1relu1"].outputs[0].stored() != ops["pool"].inputs[0].stored()
    )
    assert 0 < np.ptp(changed) < 0.11 * ops["pool"].inputs[0].size


def test_a_fault_below_rounding_is_known_as_such(emulator):
    (planted,) = emulator.run([Fault("noise", CONV, 1e-6, "relative")]).planted
    assert not planted.is_beyond_rounding
    assert planted.error == pytest.approx(planted.rounding, rel=0.05)


def test_faults_leave_the_emulator_as_it_was(emulator):
    before = n.only(emulator.run().outputs)
    for seed in range(40):
        emulator.run([emulator.draw(seed), emulator.draw(seed + 100)])
    assert np.array_equal(n.only(emulator.run().outputs), before)


def test_draws_repeat_and_cover_every_kind(emulator):
    faults = [emulator.draw(seed) for seed in range(200)]
    assert {fault.kind for fault in faults} == set(DEMO_KINDS)
    assert emulator.draw(7) == faults[7]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (Fault("rust"), "The kinds are: channel_order"),
        (Fault("epsilon", "pool"), "It fits PartitionedCall_norm_"),
        (Fault("overflow"), "in this precision"),
    ],
)
def test_a_fault_that_does_not_fit_is_refused(fault, message):
    with pytest.raises(OpdiffError, match=message):
        n.demo(BFLOAT16).run([fault])
