import pytest

from opdiff.emulation.builder import Builder
from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import compared, emulator_of
from tests.emulation import networks as n
from tests.emulation.test_untidy import gemm, norm, varied

NESTINGS = {"flat": {}, "subgraphs": {"subgraphs": 4}, "gears": {"gears": (2, 4)}}


@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize(
    ("build", "shape", "nodes"),
    [
        (varied, (2, 20, 4), ["conv", "pick", "mix"]),
        (norm, (2, 32), ["length", "unit"]),
        (gemm, (4, 32), ["fc", "after"]),
    ],
)
def test_the_diagnosis_sees_through_it_all(tmp_path, build, shape, nodes, nesting, mode):
    emulator = n.emulated(build, n.normal(*shape), **NESTINGS[nesting])
    for node in (None, *nodes):
        faults = [Fault("scale", node, 0.03)] if node else []
        outcome = emulator.write_run(folder := tmp_path / str(node), faults, mode)
        result = compared(folder, model=True)
        assert [x.op for x in result.culprits] == [x.op for x in outcome.planted]
        assert result.verdict == ("diverge" if node else "agree")


@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("node", [None, "mix"])
def test_the_last_piece_of_a_random_node_holds_the_devices_own_numbers(tmp_path, node, mode):
    def build(net, x):
        noise = net.add("RandomNormalLike", "noise", x, scale=0.5, mean=1.0, seed=3.0)
        return net.add("MatMul", "mix", net.add("Add", "sum", x, noise), n.normal(32, 8))

    faults = [Fault("scale", node, 0.03)] if node else []
    n.emulated(build, n.normal(8, 32)).write_run(tmp_path, faults, mode)
    result = compared(tmp_path, model=True)
    assert [x.op for x in result.culprits] == [node] * len(faults)
    assert result.verdict == ("diverge" if node else "agree")


@pytest.mark.parametrize("mode", ["all", "output"])
@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_wrong_mask_is_not_blamed_on_the_operator_that_scales_it(tmp_path, model, mode, seed):
    net, kept = Builder(), n.f32([[1] * 20 + [0] * 12])
    bias = net.add("Mul", "bias", net.add("Sub", "padding", n.f32(1), "kept"), n.f32(-3e38))
    outputs = [net.add("Softmax", "soft", net.add("Add", "masked", "x", bias))]
    emulator = emulator_of(net, outputs, x=n.normal(32, 32), kept=kept)
    emulator.write_run(tmp_path, [Fault("offset", "padding", 0.1, seed=seed)], mode)
    assert [x.op for x in compared(tmp_path, model).culprits] == ["padding"]
