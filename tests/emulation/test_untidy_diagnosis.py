import pytest

from opdiff.emulation.planting import Fault
from tests.diagnosis.runs import compared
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
