"""The rule `shown_by_files`: where it must answer, and where it must not."""

import numpy as np
import pytest

import opdiff
from opdiff.core.tensor import Tensor
from opdiff.emulation.planting import Fault
from opdiff.formats.names import dump_name
from opdiff.formats.runs import read_run
from opdiff.formats.v2 import write_dump
from tests.diagnosis.runs import TIME, HandMade, blamed, compared, demo_emulator, half, normal
from tests.diagnosis.small_runs import setting


def test_overwritten_memory_shows_with_no_reference_and_spares_the_producer(tmp_path):
    (planted,) = demo_emulator().write_run(tmp_path, [Fault("overwritten", "conv2")]).planted
    result = opdiff.compare(tmp_path / "npu", tmp_path / "npu", tmp_path / "graph.json")
    assert blamed(result) == [(planted.op, "overwritten")]
    assert {op.name: op.state for op in result.ops}["pool"] == "agrees"


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("name", ["conv2relu2", "upsample"])
def test_uninitialised_memory_diverges_without_warnings(tmp_path, name, model):
    name = demo_emulator().write_run(tmp_path).emulator.operator(name)
    output = read_run(tmp_path / "npu").find(name).outputs[0]
    with open(output.path, "r+b") as file:
        file.seek(output.offset)
        # Every float16 at or near infinity, signalling NaNs among them.
        file.write(np.arange(0x7B00, 0x7D00, dtype="<u2").tobytes())
    result = compared(tmp_path, model)
    assert result.verdict == "diverge"
    assert name in [culprit.op for culprit in result.culprits]


@pytest.mark.parametrize(
    ("changed", "culprits"), [(slice(100, 200), [("reader", "overwritten")]), (slice(None), [])]
)
def test_addresses_show_overwritten_memory_unless_they_were_only_reused(
    tmp_path, changed, culprits
):
    x = normal(30, 30)
    run = HandMade(tmp_path).add("x", "Data", [], half(x), dumped=False)
    run.add("reader", "Custom", ["x"], half(x), dumped=False)
    written, read = (
        Tensor.of(half(values)[0])._replace(address=4096)
        for values in (x, setting(changed, 7)(x.copy()))
    )
    npu = tmp_path / "npu"
    write_dump(npu / dump_name("Data", "x", 0, TIME), "x", [], [written])
    write_dump(npu / dump_name("Custom", "reader", 1, TIME + 1), "reader", [read], [written])
    assert blamed(run.compare(graph=False)) == culprits
