"""From a model to the files that make it right: the first diagnosis, the search, the result."""

from __future__ import annotations

import hashlib
import shlex
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opdiff import __version__
from opdiff.core.files import output_folder, publish, vacated
from opdiff.core.fix import Fix
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.result import Remedy
from opdiff.devices.protocol import BuildOptions
from opdiff.engine.checkpoints import fingerprint, recalled, remembering
from opdiff.engine.workers import Workers
from opdiff.frameworks.onnx_saving import publish_model
from opdiff.pipeline.comparison import reported
from opdiff.pipeline.fixing.candidates import Mends, Workshop
from opdiff.pipeline.fixing.exercises import given_exercises
from opdiff.pipeline.fixing.search import Mended, MendSearch
from opdiff.pipeline.fixing.trials import RationedBench, Trials
from opdiff.pipeline.on_device.answer import examine
from opdiff.pipeline.on_device.judging import Standard
from opdiff.pipeline.on_device.subject import Subject

MODEL, SCRIPT, JOURNAL = "fixed.onnx", "build_fixed.sh", "fix_journal.jsonl"
_TENSORS = "device_run"
REPLACED = (MODEL, SCRIPT, _TENSORS)  # those of an earlier run must not pass for this one's
_READS = "# It reads: "  # in the script, before the names of the files that came with it


def set_aside_earlier(folder: Path, build: BuildOptions) -> None:
    """An earlier search's files. An option file stays if the user edited it, or now names it."""
    names: list[str] = []
    with suppress(OSError, ValueError):
        script = folder / SCRIPT
        lines, written = script.read_text("utf-8").splitlines(), script.stat().st_mtime_ns
        listed = [x for line in lines if line.startswith(_READS) for x in line.split()]
        files = (x for x in folder.iterdir() if x.name in listed)
        names = [x.name for x in files if x.lstat().st_mtime_ns <= written]
    for name in (*REPLACED, *(x for x in names if x not in " ".join(build.arguments))):
        vacated(folder / name)


def fixed(
    bench: RationedBench,
    subject: Subject,
    build: BuildOptions,
    folder: Path,
    options: Options,
    pool: Workers,
    can_vary: bool,
) -> Fix:
    """Nothing in `folder` may have a name of `REPLACED`."""
    tensors = output_folder(folder / _TENSORS)
    bench.announce(Message("run.building", device=bench.device.name))
    bench.hold(subject.source, build)
    (result, planned), standard = examine(bench, subject, build, tensors, options, pool)
    assert result.device
    standard = standard._replace(precision=result.device.precision)
    worst = list(subject.sample_names).index(result.device.worst_sample)
    exercises, held_back = given_exercises(subject, worst)

    journal, job = folder / JOURNAL, _job(bench, subject, build, standard)
    earlier = {k.removeprefix(job): v for k, v in recalled(journal).items() if k.startswith(job)}
    with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch, remembering(journal) as remember:
        workshop = Workshop(subject, build, exercises[0].inputs, Path(scratch))
        trials = Trials(
            bench, workshop, standard, exercises, earlier, lambda k, v: remember(job + k, v)
        )
        before = trials.score(Mends())
        trials.start_from(result)
        found = MendSearch(trials, held_back, can_vary).mended()
        fix = Fix(
            is_confirmed=False,
            summary=found if isinstance(found, str) else "",
            diagnosis=result.summary,
            error_before=1.0 if before.error is None else before.error,
            seconds_before=result.device.seconds,
            builds=bench.builds,
            runs=bench.runs,
            tried=tuple(trials.tried),
        )
        if isinstance(found, Mended):
            fix = _written(fix, found, trials, folder)
    if not bench.refusals:  # else a search with more builds goes on from here
        journal.unlink()

    # Beside what the device confirmed, the diagnosis's untested files would only mislead.
    culprits = tuple(
        replace(each, remedy=Remedy(_advice(each.remedy, fix))) for each in result.culprits
    )
    files = reported(
        result.changed(culprits=culprits, fix=fix), planned, folder, options, pool
    ).files
    return replace(fix, files={**fix.files, **{Path(x).name: x for x in files.values()}})


def _advice(remedy: Remedy, fix: Fix) -> str:
    return sentences(*fix.mends) or (fix.summary if remedy.file else remedy.advice)


def _job(bench: RationedBench, subject: Subject, build: BuildOptions, standard: Standard) -> str:
    """It changes with all that a trial's result depends on, as far as that can be seen."""
    values = hashlib.sha256()
    for array in (each for sample in subject.samples for each in sample.values()):
        values.update(array.tobytes())
    source, device = subject.source, bench.device
    command = device.recipe(source, build).command
    settings = __version__, device.name, command, build, standard[1:], source.shapes
    return fingerprint(filter(None, (source.path, source.weights)), (settings, values.hexdigest()))


def _written(fix: Fix, found: Mended, trials: Trials, folder: Path) -> Fix:
    workshop, bench, mends = trials.workshop, trials.bench, found.mends
    options, graphs = workshop.options(mends), workshop.graphs(mends)
    subject, files = workshop.subject(mends), dict[str, Path]()
    source = subject.source.absolute()
    if graphs:
        files[MODEL] = publish_model(subject.model.proto, folder / MODEL)
        source = source._replace(path=files[MODEL].absolute())
    recipe = bench.device.recipe(source, options)
    for name, content in recipe.files.items():
        files[name] = publish(folder / name, content)
    if recipe.command:
        reads = f"{_READS}{' '.join(recipe.files)}\n" * bool(recipe.files)
        script = f'#!/bin/sh\n{reads}cd "$(dirname "$0")" && exec {shlex.join(recipe.command)}\n'
        files[SCRIPT] = publish(folder / SCRIPT, script)
    notes = [*bench.device.caveats(options)]
    if found.faults_left:
        notes.append(Message("fix.faults_left", nodes=found.faults_left))
    if bench.refusals:
        notes.append(Message("fix.may_be_shorter"))
    device, count = bench.device.name, found.new_samples
    summary = Message("fix.fixed" if any(mends) else "fix.was_right", device=device, count=count)
    return replace(
        fix,
        is_confirmed=bool(count),
        summary=summary if count else Message("fix.no_new_inputs", device=device),
        error_after=found.score.error,
        seconds_after=found.score.seconds,
        new_samples=count,
        mends=tuple(workshop.words(mends)),
        keep_float32=options.keep_float32,
        keep_unquantised=options.keep_unquantised,
        passes_off=options.passes_off,
        replaced=tuple(name for each in graphs for name in each.replaced),
        added_nodes=sum(len(each.nodes) for each in graphs),
        model=str(files[MODEL]) if graphs else None,
        command=recipe.command,
        files={name: str(path) for name, path in files.items()},
        notes=tuple(notes),
    )
