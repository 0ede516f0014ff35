"""From a model to the answer. The unchanged run is the truth, and all else only explains it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opdiff.core.device_run import DeviceRun
from opdiff.core.files import output_folder, publish
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.devices.protocol import BuildOptions
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.diagnosis.ruling import CHOICES
from opdiff.engine.workers import Workers
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.comparing import Diagnosed
from opdiff.pipeline.on_device.explaining import Investigation, is_excused_by, wrong_output
from opdiff.pipeline.on_device.judging import Standard, distance
from opdiff.pipeline.on_device.subject import CapturedValues, Subject
from opdiff.pipeline.on_device.unchanged import Unchanged, run_unchanged, turned_to


def examine(
    bench: Bench,
    subject: Subject,
    build: BuildOptions,
    folder: Path,
    options: Options = Options(),  # noqa: B008
    pool: Workers = Workers(),  # noqa: B008
) -> tuple[Diagnosed, Standard]:
    """Build, run and diagnose. It also gives the standard that the outputs were held to.

    The tensors go into the empty `folder`, and no report is written.
    """
    device, builds, runs, first = bench.device, bench.builds, bench.runs, len(bench.attempts)
    options = options._replace(toolchain=device.toolchain)
    kinds = checked_kinds(options.output_kinds, subject.model.outputs)
    precision = build.precision or device.default_precision or "float32"
    stated = Standard(subject.model, precision, options.tolerance, kinds)

    ran = run_unchanged(bench, subject, build, stated, folder)
    cleared: set[int] = set()
    while True:
        explained = Investigation(bench, subject, build, stated, ran, folder, options, pool)
        failing = _failing_samples(explained, subject, ran, cleared)
        if not failing or ran.worst in failing or explained.found.result.verdict != "agree":
            break
        # The worst sample was chosen before the precision and the ties were known.
        cleared.add(ran.worst)
        shutil.rmtree(folder)
        ran = turned_to(failing[0], ran, bench, subject, build, explained.standard, folder)

    wrong = explained.standard.wrong(ran.outputs, ran.expected) if ran.worst in failing else {}
    found = explained.found
    if wrong and (found.result.verdict == "agree" or _is_rearranged(found, ran)):
        found = found.changed(verdict="diverge", summary=wrong_output(wrong))
    elif found.result.verdict == "agree" and _is_empty(ran):
        found = found.changed(verdict="inconclusive", summary=Message("run.empty"))
    record = DeviceRun(
        device=device.name,
        precision=explained.standard.precision_of(subject.model.outputs),
        builds=bench.builds - builds,
        runs=bench.runs - runs,
        attempts=tuple(bench.attempts[first:]),
        seconds=ran.seconds,
        repeats=ran.repeats,
        watched=None if not explained.is_watched else "dumps" if ran.dumps else "outputs",
        wrong_outputs=wrong,
        samples=len(ran.samples),
        worst_sample=subject.sample_names[ran.worst],
        seeded_inputs=subject.seeded,
        build_command=_saved_recipe(bench, subject, build, folder),
        smallest=explained.smallest,
    )
    notes = (*_notes(record, ran, len(failing)), *explained.notes, *found.result.notes)
    if found.result.verdict == "agree":
        notes += tuple(device.caveats(build))
    return found.changed(device=record, notes=notes), explained.standard


def _failing_samples(
    explained: Investigation, subject: Subject, ran: Unchanged, cleared: set[int]
) -> list[int]:
    """Those with a wrong output, the worst first.

    While ties or random numbers explain the first of them, it is moved to `cleared`.
    """

    def is_excused(sample: int) -> bool:
        result = explained.found.result
        if sample != ran.worst:
            with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch:
                inputs, (outputs, _) = subject.samples[sample], ran.samples[sample]
                reference = CapturedValues(subject, inputs, Path(scratch, "reference"))
                result = explained.of_values(outputs, Path(scratch, "device"), reference).result
        return result.verdict == "agree" and is_excused_by(result, *CHOICES)

    badness = [explained.standard.badness(*each) for each in ran.samples]
    failing = [n for n, (is_wrong, _) in enumerate(badness) if is_wrong and n not in cleared]
    failing.sort(key=lambda n: (n == ran.worst, badness[n]), reverse=True)
    while failing and explained.found.result.verdict == "agree" and is_excused(failing[0]):
        cleared.add(failing.pop(0))
    return failing


def _is_rearranged(found: Diagnosed, ran: Unchanged) -> bool:
    """In a dump, the same count in another shape may be a layout. In an output it is a fault."""
    pairs = ((ran.outputs[name], x) for name, x in ran.expected.items())
    is_odd = any(ours.size == theirs.size and ours.shape != theirs.shape for ours, theirs in pairs)
    return is_odd and found.result.verdict == "inconclusive"


def _is_empty(ran: Unchanged) -> bool:
    """An empty batch gives empty outputs on any device."""
    has_values = all(x.size for x in ran.reference.inputs.values())
    return not (has_values or any(x.size for x in ran.expected.values()))


def _saved_recipe(
    bench: Bench, subject: Subject, build: BuildOptions, folder: Path
) -> tuple[str, ...]:
    recipe = bench.device.recipe(subject.source.absolute(), build)
    for name, content in recipe.files.items():
        publish(output_folder(folder / "build") / name, content)
    return recipe.command


def _notes(run: DeviceRun, ran: Unchanged, wrong_samples: int) -> Sequence[str]:
    notes: list[str] = []
    if run.seeded_inputs:
        notes.append(Message("run.seeded", names=run.seeded_inputs))
    if run.samples > 1:
        said = Message("run.samples", count=run.samples, wrong=wrong_samples, name=run.worst_sample)
        notes.append(said)
    if not run.repeats:
        notes.append(Message("run.not_repeated", error=distance(ran.again, ran.outputs)))
    return notes
