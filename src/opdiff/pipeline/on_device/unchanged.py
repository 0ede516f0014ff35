"""The model just as the user has it, run on every sample. These outputs are the truth."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opdiff.core.files import output_folder
from opdiff.core.messages import Message
from opdiff.devices.children import DeviceFailed
from opdiff.devices.protocol import Arrays, BuildOptions, Built, DeviceDumps
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.judging import Standard, same_bits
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

    @property
    def repeats(self) -> bool:
        return same_bits(self.again, self.outputs)


def run_unchanged(
    bench: Bench, subject: Subject, build: BuildOptions, standard: Standard, folder: Path
) -> Unchanged:
    source, samples, reference = subject.source, subject.samples, None
    bench.announce(Message("run.capturing"))
    if samples[1:]:
        expected = [reference_outputs(subject.model, each) for each in samples]
    else:
        reference = CapturedValues(subject, samples[0], folder / "reference")
        expected = [reference.outputs()]
    bench.announce(Message("run.building", device=bench.device.name))
    with bench.built(source, build) as built:
        pairs: list[tuple[Arrays, Arrays]] = []
        for number, inputs in enumerate(samples):
            bench.announce(Message("run.running", number=number + 1, count=len(samples)))
            pairs.append((bench.run(built, source, inputs).outputs, expected[number]))
        # Of equals, an empty one would show least.
        ranks = [(standard.badness(x, y), any(z.size for z in y.values())) for x, y in pairs]
        worst = ranks.index(max(ranks))
        _refuse_stale(worst, pairs, subject, standard, bench.device.name)
        return _repeated(worst, pairs, reference, bench, built, subject, standard, folder)


def turned_to(
    sample: int,
    ran: Unchanged,
    bench: Bench,
    subject: Subject,
    build: BuildOptions,
    standard: Standard,
    folder: Path,
) -> Unchanged:
    """The same runs, with another sample as the worst. It takes a new build."""
    bench.announce(Message("run.building", device=bench.device.name))
    with bench.built(subject.source, build) as built:
        pairs, folder = list(ran.samples), output_folder(folder)
        return _repeated(sample, pairs, None, bench, built, subject, standard, folder)


def _refuse_stale(
    worst: int,
    pairs: Sequence[tuple[Arrays, Arrays]],
    subject: Subject,
    standard: Standard,
    device: str,
) -> None:
    """No operator is to blame for the right outputs of a sample that has no input in common."""
    outputs, inputs, names = pairs[worst][0], subject.samples[worst], subject.sample_names
    # Classes, or one value throughout, may be the same by chance.
    is_telling = any(x.dtype.kind == "f" and x.size and x.min() < x.max() for x in outputs.values())
    for other, pair in enumerate(pairs) if is_telling else ():
        if other == worst or not same_bits(pair[0], outputs):
            continue
        shares = any(same_bits(subject.samples[other], {name: x}) for name, x in inputs.items())
        if not shares and standard.wrong(*pairs[worst]) and not standard.wrong(*pair):
            said = Message("run.stale", device=device, sample=names[worst], other=names[other])
            raise DeviceFailed(said)


def _repeated(
    worst: int,
    pairs: list[tuple[Arrays, Arrays]],
    reference: CapturedValues | None,
    bench: Bench,
    built: Built,
    subject: Subject,
    standard: Standard,
    folder: Path,
) -> Unchanged:
    """Run the worst sample again, and once more with the device's own dumps."""
    inputs, (outputs, expected) = subject.samples[worst], pairs[worst]
    again, seconds = bench.run(built, subject.source, inputs)
    if standard.badness(again, expected) > standard.badness(outputs, expected):
        pairs[worst], again = (again, expected), outputs
    bench.announce(Message("run.watching"))
    dumps = bench.dump(built, subject.source, inputs, output_folder(folder / "watched"))
    reference = reference or CapturedValues(subject, inputs, folder / "reference")
    return Unchanged(pairs, worst, again, seconds, reference, dumps)
