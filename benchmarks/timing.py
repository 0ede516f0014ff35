"""Timing whole processes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

VENDOR = Path(__file__).resolve().parents[2] / "shared" / "tools" / "vendor-msaccucmp"
MIB = 1 << 20
# A small parent, because a child's peak memory starts from its parent's.
_LAUNCH = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, usage.ru_utime + usage.ru_stime,
      os.waitstatus_to_exitcode(status))
"""


class RunFailed(Exception):
    pass


class Timing(NamedTuple):
    seconds: float
    peak: int  # resident bytes of the largest process
    busy: float  # seconds of processor time

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak / MIB:,.0f} MiB"


def timed(*command, codes=(0,), env=None):
    """One whole run. `{out}` stands for a new, empty folder."""
    with tempfile.TemporaryDirectory() as out:
        words = [str(word).replace("{out}", out) for word in command]
        launch = [sys.executable, "-S", "-c", _LAUNCH, *words]
        seconds, peak, busy, code = map(float, subprocess.check_output(launch, env=env).split())
        if code not in codes or ("{out}" in command and not os.listdir(out)):
            raise RunFailed(f"Exit code {code:.0f}, or no output, from: {' '.join(words)}")
    return Timing(seconds, int(peak) * (1 if sys.platform == "darwin" else 1024), busy)


def best_of(runs):
    """Whatever else the machine does can only add time."""
    seconds, peaks, busy = zip(*runs, strict=True)
    return Timing(min(seconds), max(peaks), min(busy))


def files_in(*folders):
    return [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]


def evict(files):
    """Drop files from the page cache, so that the next read comes from the disk."""
    os.sync()
    for path in files:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")
