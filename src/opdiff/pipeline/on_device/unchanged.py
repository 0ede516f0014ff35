"""The model just as the user has it, run on every sample. These outputs are the truth."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opdiff.core.files import output_folder
from opdiff.core.messages import Message
from opdiff.devices.protocol import Arrays, BuildOptions, DeviceDumps
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.judging import Standard
from opdiff.pipeline.on_device.subject import CapturedValues, Subject, reference_outputs


class Unchanged(NamedTuple):
    samples: Sequence[tuple[Arrays, Arrays]]  # the device's outputs, and the reference's
    worst: int  # the sample that all below is about
    again: Arrays  # of its other run, which was no worse
    seconds: float
    reference: CapturedValues
    dumps: DeviceDumps | None

    @property
    def outputs(self) -> Arrays:
        return self.samples[self.worst][0]

    @property
    def expected(self) -> Arrays:
        return self.samples[self.worst][1]


def run_unchanged(
    bench: Bench, subject: Subject, build: BuildOptions, standard: Standard, folder: Path
) -> Unchanged:
    """The worst sample runs twice, and once more with the device's own dumps."""
    source, samples, reference = subject.source, subject.samples, None
    bench.announce(Message("run.capturing"))
    if samples[1:]:
        expected = [reference_outputs(subject.model, each) for each in samples]
    else:
        reference = CapturedValues(subject, samples[0], folder / "reference")
        expected = [reference.outputs()]
    bench.announce(Message("run.building", device=bench.device.name))
    with bench.built(source, build) as built:
        results = []
        for number, inputs in enumerate(samples, 1):
            bench.announce(Message("run.running", number=number, count=len(samples)))
            results.append(bench.run(built, source, inputs).outputs)
        badness = list(map(standard.badness, results, expected))
        worst = badness.index(max(badness))
        again, seconds = bench.run(built, source, samples[worst])
        if standard.badness(again, expected[worst]) > badness[worst]:
            results[worst], again = again, results[worst]
        bench.announce(Message("run.watching"))
        dumps = bench.dump(built, source, samples[worst], output_folder(folder / "watched"))
    reference = reference or CapturedValues(subject, samples[worst], folder / "reference")
    pairs = list(zip(results, expected, strict=True))
    return Unchanged(pairs, worst, again, seconds, reference, dumps)
