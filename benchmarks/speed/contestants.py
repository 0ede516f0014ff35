"""This tree's opdiff, and the last release's. One interpreter runs both, on the same libraries."""

import compileall
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.timing import evict, files_in, timed

RELEASE_NAME, RELEASE_COMMIT = "0.2.2", "487ac66"
ROOT = Path(__file__).resolve().parents[2]


class Contestant(NamedTuple):
    source: Path

    @property
    def environment(self):
        """Libraries may keep their bytecode, as pip leaves them. Else each start compiles them."""
        paths = os.pathsep.join(map(str, (self.source, ROOT)))
        return os.environ | {"PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": ""}

    def timed(self, path, size):
        """The release may give another verdict, but it must write its answer too."""
        words, environment = path.command(size), self.environment
        codes = (path.code,) if self == current() else (0, 1, 2)
        module = "benchmarks.speed.from_python" if path.is_python else "opdiff"
        if path.cache == "no files":
            evict(files_in(*(x for x in words if isinstance(x, Path))))
        with tempfile.TemporaryDirectory() as empty:
            environment |= {"XDG_CACHE_HOME": empty} if path.cache == "no kernels" else {}
            return timed(sys.executable, "-m", module, *words, codes=codes, env=environment)


@cache
def current():
    return _ready(ROOT / "src")


@cache
def release():
    return _ready(checked_out(RELEASE_COMMIT) / "src")


@workloads.kept
def checked_out(folder, commit):
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def _ready(source):
    """As after installing and a first run: its modules and its kernels are compiled."""
    compileall.compile_dir(source, quiet=1)
    contestant = Contestant(source)
    words = workloads.two_files()
    timed(sys.executable, "-m", "opdiff", *words, env=contestant.environment)
    return contestant
