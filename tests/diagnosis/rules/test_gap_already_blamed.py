"""The rule `gap_already_blamed`: where it must answer, and where it must not."""

import numpy as np

from tests.diagnosis.runs import HandMade, half
from tests.diagnosis.small_runs import SQUARE


def along_a_trunk(folder, wrong, dumped=()):
    """Three branches leave a trunk, whose first operator is far behind the last."""
    run = HandMade(folder).add("trunk0", "Data", [], half(SQUARE))
    for n in range(1, 121):
        values = 1.3 * SQUARE if "trunk" in wrong else SQUARE
        sides = values.astype(np.float16), SQUARE
        run.add(f"trunk{n}", "Custom", [f"trunk{n - 1}"], sides, dumped=n in dumped)
        if n % 40 == 0:
            values = 1.5 * values if n in wrong else values
            sides = values.astype(np.float16), SQUARE
            run.add(f"branch{n}", "Custom", [f"trunk{n}"], sides, with_inputs=False)
    return run.compare()


def test_a_fault_in_an_undumped_trunk_is_one_culprit_however_many_branches_show_it(tmp_path):
    result = along_a_trunk(tmp_path, {"trunk"})
    assert [(each.op, each.span[0]) for each in result.culprits] == [("branch40", "trunk1")]
    later = {(op.state, op.check) for op in result.ops if op.name in ("branch80", "branch120")}
    assert later == {("inherits", "unchecked")}


def test_faults_in_gaps_that_do_not_overlap_are_two_culprits(tmp_path):
    result = along_a_trunk(tmp_path, {40, 120}, dumped={60})
    assert {each.op for each in result.culprits} == {"branch40", "branch120"}
