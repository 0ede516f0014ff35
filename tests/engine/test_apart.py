"""A call that crashes, hangs or fills the memory fails alone, and the next one works."""

import os
import signal

import numpy as np
import pytest

from opdiff.engine.apart import Failed, call_apart


def spin():
    """As a hang does, but with the rest of its time cut short."""
    assert 0 < signal.getitimer(signal.ITIMER_PROF)[0] < 10
    signal.setitimer(signal.ITIMER_PROF, 0.05)
    while True:
        pass


def test_arrays_go_there_and_back_through_one_process():
    assert call_apart(np.negative, np.arange(1 << 18)).sum() == -(1 << 17) * ((1 << 18) - 1)
    assert call_apart(os.getpid) == call_apart(os.getpid) != os.getpid()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ((signal.raise_signal, signal.SIGFPE), f"status -{signal.SIGFPE:d}"),
        ((spin,), f"status -{signal.SIGPROF:d}"),
        ((np.ones, 1 << 28), "Unable to allocate 2.00 GiB"),
        ((int, "x"), "invalid literal"),
    ],
)
def test_a_failure_stays_there(call, words):
    with pytest.raises(Failed, match=words):
        call_apart(*call)
    assert call_apart(abs, -3) == 3


def test_what_it_prints_is_no_answer():
    assert call_apart(os.write, 1, b"noise") == 5
