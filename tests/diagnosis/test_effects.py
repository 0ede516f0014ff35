import pytest

from tests.diagnosis.runs import HandMade, half, normal


def test_a_sum_that_is_zero_by_construction_is_not_a_culprits_effect(tmp_path):
    terms = normal(64, 64)
    terms -= terms.mean(0)
    ours = half(1.25 * terms)[0]
    run = HandMade(tmp_path).add("x", "Data", [], half(-terms))
    run.add("dy", "Neg", ["x"], (ours, terms)).add("result", "Neg", ["dy"], (-ours, -terms))
    run.add("bias", "BiasAddGrad", ["dy"], (half(ours.sum(0, "f4"))[0], terms.sum(0)))
    (culprit,) = run.compare(jobs=1).culprits
    assert (culprit.op, culprit.effect) == ("dy", pytest.approx(0.25, rel=0.01))
