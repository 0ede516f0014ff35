"""Times every path through opdiff, beside the last release and the vendor, for the manual.

    python -m benchmarks.speed [PATH or TABLE ...] [--quick] [--no-vendor] [--processor]

It exits 1 if a path is over 1.25 times as slow as the release, or slower than the vendor, or if it
breaks its own limit.
"""

import argparse
import sys
from contextlib import contextmanager
from functools import cache

from benchmarks.speed import steps
from benchmarks.speed.contestants import RELEASE_NAME, current, release
from benchmarks.speed.paths import FULL, PATHS, QUICK, TABLES
from benchmarks.timing import MIB, VENDOR, RunFailed, best_of, heading, row, timed

SLOWER = 1.25  # times the release's time
# A path has at least the fewest rounds, and more while it has taken less than these seconds.
_FEWEST_ROUNDS, _ROUNDS, _PATIENCE = 3, 9, 3.0


class Race:
    def __init__(self, options):
        self.options, self.size = options, QUICK if options.quick else FULL
        self.failures = []

    def table(self, title, names):
        heading(
            title, "opdiff", RELEASE_NAME, "msaccucmp", "Ratio", "Against its plain run", "Goal"
        )
        for name in names:
            with self._going_on(name):
                self._path(name)

    def pytorch(self):
        heading("PyTorch", "opdiff", RELEASE_NAME, "msprobe", "Plain steps", "Must", "Target")
        for model in steps.MODELS:
            with self._going_on(model):
                self._step(model)

    def _path(self, name):
        path, (ours, released) = PATHS[name], self._timings(name)
        vendors = self._vendors(*path.command(self.size)) if path.has_vendor else None
        ratio = vendors and f"{vendors.seconds / ours.seconds:.1f}×"
        against = ours.seconds / self._timings(path.plain)[0].seconds if path.plain else 0
        cells = released, vendors, ratio, against and f"{against:.2f}×", path.goal
        row(path.title, ours, *(cell or "" for cell in cells))
        self._judge(name, *(x and x.seconds for x in (ours, released, vendors)))
        self._require(ours.peak <= path.most_mebibytes * MIB, name, "takes too much memory")
        self._require(against <= path.most_against, name, f"is far slower than {path.plain}")

    def _step(self, model):
        ours = steps.seconds_of(current(), model, self.size, self.options.vendor)
        released = steps.seconds_of(release(), model, self.size, False)
        for way, (title, must, target) in steps.WAYS.items():
            name, count = f"{model} {way}", ours[way] / ours["plain"]
            times = ours[way], released[way], ours.get("msprobe") if way == "record" else None
            seconds = (f"{x:.1f} s" if x else "" for x in times)
            row(f"{model}: {title}", *seconds, f"{count:.1f}", must or "", target or "")
            if must:
                self._judge(name, *times)
                self._require(count <= must or self.options.quick, name, "takes too many steps")

    @contextmanager
    def _going_on(self, name):
        """One path that breaks costs no other its figures."""
        try:
            yield
        except RunFailed as error:
            self.failures.append(f"{name} failed. {error}")

    @cache  # noqa: B019
    def _timings(self, name):
        """Ours and the release's. They take turns, so that a slow moment hits both."""
        path, sides = PATHS[name], [current()] if PATHS[name].is_new else [current(), release()]
        runs = [[] for _ in sides]
        for is_retry in (False, True):
            for number in range(_ROUNDS):
                spent = sum(x.seconds for x in runs[0][-number:])
                if number >= _FEWEST_ROUNDS and spent > _PATIENCE:
                    break
                for side, done in zip(sides, runs, strict=True):
                    done.append(self._clocked(side.timed(path, self.size)))
            ours, *released = map(best_of, runs)
            if is_retry or not released or ours.seconds <= SLOWER * released[0].seconds:
                break
        return ours, next(iter(released), None)

    @cache  # noqa: B019
    def _vendors(self, *words):
        """It exits 2 whenever a constant has no dump. A long run is timed once."""
        if not self.options.vendor:
            return None
        if "--model" in words:  # which it lacks
            return self._vendors(*words[: words.index("--model")])
        runs = [self._clocked(timed(VENDOR, *words, codes=(0, 2)))]
        while len(runs) < _ROUNDS and sum(x.seconds for x in runs) < _PATIENCE:
            runs.append(self._clocked(timed(VENDOR, *words, codes=(0, 2))))
        return best_of(runs)

    def _clocked(self, timing):
        return timing._replace(seconds=timing.busy) if self.options.processor else timing

    def _judge(self, name, ours, released, vendors):
        self._require(ours <= SLOWER * (released or ours), name, f"is slower than {RELEASE_NAME}")
        self._require(ours <= (vendors or ours), name, "is slower than the vendor")

    def _require(self, holds, name, complaint):
        if not holds:
            self.failures.append(f"{name} {complaint}.")


def main():
    names = [*TABLES, "pytorch", *PATHS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--quick", action="store_true", help="small inputs, to try a change")
    parser.add_argument("--no-vendor", dest="vendor", action="store_false")
    parser.add_argument("--processor", action="store_true", help="its time, for a busy machine")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"no such path or table: {', '.join(sorted(unknown))}")
    race, chosen = Race(options), set(options.names or names)
    for table, (title, paths) in TABLES.items():
        if wanted := [name for name in paths if {name, table} & chosen]:
            race.table(title, wanted)
    if "pytorch" in chosen:
        race.pytorch()
    if options.quick:
        print("\nThe inputs were smaller than their titles say.")
    sys.exit("\n".join(["", *race.failures]) or 0)


if __name__ == "__main__":
    main()
