"""Dumps alone do not say what was fused behind a product."""

from tests.diagnosis.runs import compared, demo_emulator


def test_a_fused_convolution_is_replayed_as_it_is_with_the_graph(tmp_path):
    demo_emulator().write_run(tmp_path, [])
    results = [compared(tmp_path, graph=graph) for graph in (True, False)]
    bases = [{op.name: op.basis for op in x.ops if op.type == "Conv2D"} for x in results]
    assert [x.verdict for x in results] == ["agree", "agree"]
    assert bases[0] == bases[1]
    assert set(bases[1].values()) == {"operator"}
