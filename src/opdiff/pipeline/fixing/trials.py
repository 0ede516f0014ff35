"""Putting mends to the device: within a number of builds, and never the same question twice."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from opdiff.core.device_run import AttemptOutcome
from opdiff.core.fix import BuildTried
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.devices.children import DeviceFailed
from opdiff.devices.protocol import Arrays, BuildOptions, Built, Device, Ran, Source
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.diagnosis.outputs import losses
from opdiff.pipeline.fixing.candidates import Mends, Workshop
from opdiff.pipeline.on_device.answer import examine
from opdiff.pipeline.on_device.bench import Announce, Bench
from opdiff.pipeline.on_device.judging import Standard


class OutOfBuilds(DeviceFailed):
    """A diagnosis takes it as it takes any build that failed, and says what it can."""


class RationedBench(Bench):
    """It keeps the last build of the whole model, which a diagnosis or a confirmation can use."""

    def __init__(self, device: Device, most_builds: int, announce: Announce | None) -> None:
        super().__init__(device, announce)
        self.most_builds, self.spare = most_builds, 0  # builds that are kept back
        self.refusals = 0
        self._held: tuple[Source, BuildOptions, Built] | None = None
        self._holding = ExitStack()
        self._results: dict[int, tuple[Arrays, Ran]] = {}  # of that build, by the id of the inputs

    def hold(self, source: Source, options: BuildOptions) -> Built:
        if not (self._held and self._held[:2] == (source, options)):
            self._check_ration()
            self.release()
            built = self._holding.enter_context(super().built(source, options))
            self._held = source, options, built
        return self._held[2]

    def run(self, built: Built, source: Source, inputs: Arrays) -> Ran:
        ran = super().run(built, source, inputs)
        if self._held and built is self._held[2]:
            self._results[id(inputs)] = inputs, ran
        return ran

    def result(self, source: Source, options: BuildOptions, inputs: Arrays) -> Ran:
        """A build that is still held is not run again for the same inputs."""
        built, known = self.hold(source, options), self._results.get(id(inputs))
        return known[1] if known else self.run(built, source, inputs)

    def release(self) -> None:
        self._held, self._results = None, {}
        self._holding.close()

    @contextmanager
    def built(self, source: Source, options: BuildOptions) -> Iterator[Built]:
        if self._held and self._held[:2] == (source, options):
            yield self._held[2]
            return
        self._check_ration()
        with super().built(source, options) as built:
            yield built

    def _check_ration(self) -> None:
        if self.builds + self.spare >= self.most_builds:
            self.refusals += 1
            raise OutOfBuilds(Message("fix.out_of_builds", count=self.most_builds))


class Exercise(NamedTuple):
    """A sample, and what the user's own model gives for it on the reference."""

    inputs: Arrays
    expected: Arrays


class Score(NamedTuple):
    is_right: bool
    error: float | None  # None if the device failed
    failure: str | None = None
    worst: int = 0  # of the exercises
    seconds: float = 0.0  # for the last, by when the device is warm
    wrong: Sequence[int] = ()  # the exercises


class Blamed(NamedTuple):
    """A culprit, by the user's nodes. The likeliest come first."""

    nodes: Sequence[str]
    is_rounding: bool  # a narrow type is the cause, and no wrong kernel
    flag: str | None  # that the diagnosis advises, and that needs no file


class Trials:
    def __init__(
        self,
        bench: RationedBench,
        workshop: Workshop,
        standard: Standard,
        exercises: Sequence[Exercise],
        recalled: Mapping[str, Any],
        remember: Callable[[str, object], None],
    ) -> None:
        """`recalled` holds what an interrupted search gave to `remember`."""
        self.bench, self.workshop, self.standard = bench, workshop, standard
        self.exercises, self._recalled, self._remember = exercises, recalled, remember
        self.tried: list[BuildTried] = []
        self._known: dict[str, Any] = {}

    def score(self, mends: Mends) -> Score:
        key = self._key("score", mends)
        if key not in self._known:
            if key in self._recalled:
                self._known[key] = Score(*self._recalled[key])
            else:
                self._known[key] = self.measured(mends, self.exercises)
                if self._known[key].error is not None:  # the device may have been busy, or stopped
                    self._remember(key, self._known[key])
            self.note(self.workshop.title(mends), self._known[key], key in self._recalled)
        return self._known[key]

    def measured(self, mends: Mends, exercises: Sequence[Exercise]) -> Score:
        """Always from the device itself."""
        bench, source = self.bench, self.workshop.subject(mends).source
        bench.announce(
            Message("fix.trying", number=bench.builds + 1, mend=self.workshop.title(mends))
        )
        try:
            options = self.workshop.options(mends)
            ran = [bench.result(source, options, each.inputs) for each in exercises]
        except OutOfBuilds:
            raise
        except DeviceFailed as error:
            bench.release()
            return Score(False, None, error.message)
        pairs = [(x.outputs, y.expected) for x, y in zip(ran, exercises, strict=True)]
        badness = [self.standard.badness(*pair) for pair in pairs]
        error_of_all = min(max(error for _, error in badness), 1.0)
        worst = max(badness)
        wrong = [number for number, (is_wrong, _) in enumerate(badness) if is_wrong]
        return Score(not wrong, error_of_all, None, badness.index(worst), ran[-1].seconds, wrong)

    def note(self, mend: str, score: Score, is_recalled: bool = False) -> None:
        outcome: AttemptOutcome = "right" if score.is_right else "wrong"
        outcome = "failed" if score.error is None else outcome
        self.tried.append(BuildTried(mend, outcome, score.error, score.failure, is_recalled))

    def blamed(self, mends: Mends) -> list[Blamed]:
        """What is still wrong with these mends in place."""

        def ask() -> list[Blamed]:
            worst = self.exercises[self.score(mends).worst]
            return self._blamed_by(self.diagnosis(mends, worst.inputs), mends)

        return [Blamed(*each) for each in self._answer("blamed", mends, ask)]

    def passes(self, mends: Mends) -> tuple[str, ...]:
        """The fusion passes that can be turned off in this build."""

        def ask() -> Sequence[str]:
            source = self.workshop.subject(mends).source
            return self.bench.hold(source, self.workshop.options(mends)).passes()

        return tuple(self._answer("passes", mends, ask))

    def start_from(self, result: Comparison) -> None:
        """Take `result` as the diagnosis of the model as it is."""
        self._known[self._key("blamed", Mends())] = self._blamed_by(result, Mends())

    def _answer(self, question: str, mends: Mends, ask: Callable[[], Any]) -> Any:
        key = self._key(question, mends)
        if key not in self._known:
            self._known[key] = self._recalled[key] if key in self._recalled else ask()
            self._remember(key, self._known[key])
        return self._known[key]

    def _blamed_by(self, result: Comparison, mends: Mends) -> list[Blamed]:
        ops = {op.name: op.originals or (op.name,) for op in result.ops}
        piece = result.device.smallest.nodes if result.device and result.device.smallest else ()
        found = []
        for each in result.culprits:
            names = (x for op in (each.op, *each.span) for x in ops.get(op, ()))
            nodes = self.workshop.originals((*each.originals, *names, *piece), mends)
            is_rounding = each.cause in (*PRECISION_CAUSES, *losses.CAUSES)
            found.append(Blamed(nodes, is_rounding, None if each.remedy.file else each.remedy.flag))
        costly = (x for loss in result.losses for x in ops.get(loss.op, ()))
        if result.verdict != "agree" and (layers := self.workshop.originals(costly, mends)):
            found.append(Blamed(layers, True, None))
        return found

    def diagnosis(self, mends: Mends, inputs: Arrays) -> Comparison:
        bench, standard = self.bench, self.standard
        subject = self.workshop.subject(mends)._replace(samples=[inputs], sample_names=[""])
        options = Options(tolerance=standard.tolerance, output_kinds=standard.kinds or None)
        refusals = bench.refusals
        with tempfile.TemporaryDirectory(prefix="opdiff-") as folder:
            found, _ = examine(bench, subject, self.workshop.options(mends), Path(folder), options)
        if bench.refusals > refusals:
            raise OutOfBuilds(Message("fix.out_of_builds", count=bench.most_builds))
        return found.result

    def _key(self, question: str, mends: Mends) -> str:
        asked = question, len(self.exercises), [sorted(part) for part in mends]
        return hashlib.sha256(ascii(asked).encode()).hexdigest()
