"""Pieces of work that take their stages together."""

import pytest

from opdiff.core.stages import in_step


def work(name, stages, log, fails=False):
    try:
        for stage in range(stages):
            log.append(f"{name}{stage}")
            yield
        if fails:
            raise ValueError(name)
        return name
    finally:
        log.append(f"{name} ends")


def test_each_stage_is_taken_by_all_before_the_next():
    log = []
    assert in_step([work("a", 2, log), work("b", 0, log), work("c", 1, log)]) == ["a", "b", "c"]
    assert log == ["a0", "b ends", "c0", "a1", "c ends", "a ends"]


def test_a_failure_closes_the_others():
    log = []
    works = [work("a", 5, log), work("b", 1, log, fails=True)]
    with pytest.raises(ValueError, match="b"):
        in_step(works)
    assert log[-2:] == ["b ends", "a ends"]
