"""Tests that need `torch.compile` to compile run in a process of their own.

After some other tests it leaves a model uncompiled, even after `torch.compiler.reset()`.
"""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

_ALONE = "OPDIFF_TEST_ALONE"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "compiled" not in pyfuncitem.nodeid or os.environ.get(_ALONE):
        return None
    command = [sys.executable, "-m", "pytest", "-q", pyfuncitem.nodeid]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {_ALONE: "1"}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()
    return True
