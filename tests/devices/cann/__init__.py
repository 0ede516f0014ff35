"""Stand-ins for CANN's `atc` and `acl`, on top of the emulator.

They refuse what the vendor's manuals and sources say that the real ones refuse. Set
STAND_IN_FAULTY_PASS to a fusion pass, and each operator that it makes is 25% too large.
STAND_IN_EXECUTE makes a run `crash`, `fail`, or dump `nothing`.
"""

import json
import os
import shlex
import sys
from pathlib import Path

from tests.support import ROOT

CHIP = "Ascend310P3"


class Toolkit:
    """Installs the stand-ins into `home`, and sets the environment as set_env.sh does."""

    def __init__(self, home, monkeypatch):
        self.atc, self._log = home / "compiler/bin/atc", home / "calls"
        self.atc.parent.mkdir(parents=True)
        python, root = shlex.quote(sys.executable), shlex.quote(str(ROOT))
        self.atc.write_text(
            f'#!/bin/sh\nPYTHONPATH={root} exec {python} -m tests.devices.cann.atc "$@"\n'
        )
        self.atc.chmod(0o755)
        (home / "acl.py").write_text("from tests.devices.cann.acl import *\n")
        self._log.touch()
        monkeypatch.setenv("ASCEND_TOOLKIT_HOME", str(home))
        monkeypatch.syspath_prepend(ROOT)
        monkeypatch.syspath_prepend(home)

    def calls(self, name):
        """The arguments of each call of `atc`, or of a function of `acl`."""
        logged = map(json.loads, self._log.read_text().splitlines())
        return [arguments for called, arguments in logged if called == name]


def log(name, arguments):
    with Path(os.environ["ASCEND_TOOLKIT_HOME"], "calls").open("a") as file:
        print(json.dumps([name, arguments]), file=file)
