"""From a model to the answer. The unchanged run is the truth, and all else only explains it."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.device_run import Attempt, DeviceRun, SmallestModel
from opdiff.core.files import output_folder, publish
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.precision import coarsest
from opdiff.core.result import Comparison, Remedy
from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.diagnosis.ruling import CHOICES
from opdiff.engine.workers import Workers
from opdiff.formats.npy_writing import publish_array
from opdiff.frameworks.onnx_cuts import save_model
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.comparing import Diagnosed, of_dumps, of_values
from opdiff.pipeline.on_device.judging import Standard, distance, same_bits
from opdiff.pipeline.on_device.narrowing import FailingPiece, Narrower
from opdiff.pipeline.on_device.subject import CapturedValues, Subject, subject_of
from opdiff.pipeline.on_device.unchanged import Unchanged, run_unchanged
from opdiff.pipeline.on_device.watching import exposed_run, inner_tensors
from opdiff.remedies.second_run import after_second_run


class _WatchedRun(NamedTuple):
    outputs: Arrays
    diagnosed: Diagnosed


def examine(
    bench: Bench,
    subject: Subject,
    build: BuildOptions,
    folder: Path,
    options: Options = Options(),  # noqa: B008
    pool: Workers = Workers(),  # noqa: B008
) -> Diagnosed:
    """Build, run and diagnose. The tensors go into the empty `folder`, and no report is written."""
    return _Examination(bench, subject, build, folder, options, pool).answer()


class _Examination:
    def __init__(
        self,
        bench: Bench,
        subject: Subject,
        build: BuildOptions,
        folder: Path,
        options: Options,
        pool: Workers,
    ) -> None:
        self._bench, self._subject, self._build = bench, subject, build
        self._folder, self._pool, device = folder, pool, bench.device
        self._options = options._replace(toolchain=device.toolchain)
        precision = build.precision or device.default_precision or "float32"
        kinds = checked_kinds(options.output_kinds, subject.model.outputs)
        self._standard = Standard(subject.model, precision, options.tolerance, kinds)
        self._notes: list[str] = []
        self._smallest: SmallestModel | None = None

    def answer(self) -> Diagnosed:
        bench, subject = self._bench, self._subject
        builds, runs, first = bench.builds, bench.runs, len(bench.attempts)
        ran = run_unchanged(bench, subject, self._build, self._standard, self._folder)
        watched = self._watched(ran)
        wrong = [self._standard.wrong(*each) for each in ran.samples]
        attempt = Attempt(
            "unchanged", len(subject.model.nodes), 0, "wrong" if any(wrong) else "right"
        )
        bench.attempts.insert(first, attempt)

        counted = watched if watched and self._counts(watched, ran) else None
        found = counted.diagnosed if counted else self._unwatched(ran, watched)
        if counted and not same_bits(counted.outputs, ran.outputs):
            found = self._of_another_run(found, distance(counted.outputs, ran.outputs))

        failing = sorted((n for n, x in enumerate(wrong) if x), key=lambda n: n != ran.worst)
        if found.result.verdict == "agree":
            # Only a diagnosis can tell that a few ties made the difference.
            failing = list(dropwhile(partial(self._is_excused, found.result, ran), failing))
            if failing:
                found = found.changed(verdict="diverge", summary=_wrong_output(wrong[failing[0]]))
        worst = next(iter(failing), ran.worst)
        record = DeviceRun(
            device=bench.device.name,
            precision=self._standard.precision,
            builds=bench.builds - builds,
            runs=bench.runs - runs,
            attempts=tuple(bench.attempts[first:]),
            seconds=ran.seconds,
            repeats=same_bits(ran.again, ran.outputs),
            watched=None if not counted else "dumps" if ran.dumps else "outputs",
            wrong_outputs=wrong[worst] if failing else {},
            samples=len(wrong),
            worst_sample=subject.sample_names[worst],
            seeded_inputs=subject.seeded,
            build_command=self._saved_recipe(),
            smallest=self._smallest,
        )
        notes = (*_notes(record, ran, len(failing)), *self._notes, *found.result.notes)
        if found.result.verdict == "agree":
            notes += tuple(bench.device.caveats(self._build))
        # The last bits may vary while the fault itself repeats.
        varies = thresholds.CLEARLY * distance(ran.again, ran.outputs)
        is_steady = record.repeats or varies < distance(ran.outputs, ran.expected)
        culprits = tuple(after_second_run(found.result.culprits, is_steady))
        return found.changed(device=record, notes=notes, culprits=culprits)

    def _counts(self, watched: _WatchedRun, ran: Unchanged) -> bool:
        """Whether the answer may rest on the watched run."""
        result = watched.diagnosed.result
        if same_bits(watched.outputs, ran.outputs) or _is_excused_by(result, "random"):
            return True
        if result.verdict == "agree" and self._standard.wrong(ran.outputs, ran.expected):
            return False  # it has not explained them
        return self._standard.stands_for(watched.outputs, ran.outputs, ran.expected)

    def _of_another_run(self, found: Diagnosed, error: float) -> Diagnosed:
        """Say that the diagnosis is not of the very outputs that the user gets."""
        if not _is_excused_by(found.result, "random"):
            self._notes.append(Message("run.watched_near", error=error))
        elif found.result.verdict == "agree":
            return found.changed(verdict="inconclusive", summary=Message("run.random"))
        return found

    def _is_excused(self, result: Comparison, ran: Unchanged, sample: int) -> bool:
        """Whether ties or random numbers explain a sample's wrong outputs."""
        if sample != ran.worst:
            with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch:
                inputs, (outputs, _) = self._subject.samples[sample], ran.samples[sample]
                reference = CapturedValues(self._subject, inputs, Path(scratch, "reference"))
                result = self._of_values(outputs, Path(scratch, "device"), reference).result
        return result.verdict == "agree" and _is_excused_by(result, *CHOICES)

    def _watched(self, ran: Unchanged) -> _WatchedRun | None:
        """Diagnose a run that shows every tensor. It also shows the precision that is in use."""
        bench, model, reference = self._bench, self._subject.model, ran.reference
        names = [] if ran.dumps else inner_tensors(reference)
        attempt = Attempt("watched", len(model.nodes), len({*names} - {*model.outputs}))
        if ran.dumps:
            bench.announce(Message("cli.comparing"))
            values, found = (
                ran.dumps.outputs,
                of_dumps(ran.dumps, reference, self._options, self._pool),
            )
        elif exposed := exposed_run(bench, self._build, reference, names, attempt):
            values, found = exposed, self._of_values(exposed, "watched", reference)
        else:
            self._notes.append(Message("run.not_watched", error=bench.attempts[-1].error))
            return None
        shown = filter(None, set(found.result.tensor_table.columns["precision"]))
        precision = coarsest((self._standard.precision, *shown))
        self._standard = self._standard._replace(precision=precision)
        bench.note(attempt, is_wrong=bool(self._standard.wrong(values, ran.expected)))
        return _WatchedRun({name: values[name] for name in model.outputs}, found)

    def _unwatched(self, ran: Unchanged, watched: _WatchedRun | None) -> Diagnosed:
        """The best account of the unchanged run, where no run that shows everything counts."""
        self._notes += [Message("run.watched_differs")] if watched else []
        standard, by_outputs = self._standard, None
        if wrong := standard.wrong(ran.outputs, ran.expected):
            headline = _wrong_output(wrong)
        else:
            # Its outputs are of use, but a replay may find them further off than rounding explains.
            by_outputs = self._of_values(ran.outputs, "unchanged", ran.reference)
            if not by_outputs.result.culprits:
                return by_outputs
            error = distance(ran.outputs, ran.expected)
            standard = standard._replace(tolerance=error / thresholds.FLOORS)
            wrong = standard.wrong(ran.outputs, ran.expected)
            headline = Message("run.faint_error", error=error)
        if wrong and self._subject.source.framework == "onnx":
            is_hidden = watched and not standard.wrong(watched.outputs, ran.expected)
            unreliable = _differing(watched.diagnosed.result) if watched and is_hidden else ()
            narrower = Narrower(self._bench, self._build, ran.reference, standard, unreliable)
            probed, piece = narrower.narrowed(next(iter(wrong)))
            is_fusion = bool(is_hidden) and same_bits(ran.again, ran.outputs)
            if piece and (found := self._of_piece(piece, headline, is_fusion)):
                return found
            if probed and standard.stands_for(probed, ran.outputs, ran.expected):
                return self._of_values(probed, "probed", ran.reference)
        return by_outputs or self._of_values(ran.outputs, "unchanged", ran.reference)

    def _of_piece(self, piece: FailingPiece, headline: str, is_fusion: bool) -> Diagnosed | None:
        """Save the piece, and diagnose it. None if that finds nothing to blame."""
        folder, nodes = output_folder(self._folder / "smallest"), piece.cut.nodes
        save_model(piece.proto, path := folder / "model.onnx")
        files = {name: folder / f"input_{number}.npy" for number, name in enumerate(piece.inputs)}
        for name, file in files.items():
            publish_array(file, piece.inputs[name])
        subject = subject_of(path, piece.inputs)
        reference = CapturedValues(subject, piece.inputs, folder / "reference")
        found = self._of_values(piece.outputs, "smallest/device", reference)
        if not found.result.culprits:
            return None
        home = self._folder.parent
        places = {name: str(file.relative_to(home)) for name, file in files.items()}
        self._smallest = SmallestModel(str(path.relative_to(home)), places, nodes)
        fusion = Message("run.fused_advice") if is_fusion and nodes[1:] else None
        remedy = Remedy(sentences(fusion, Message("run.send_smallest")))
        return found.changed(
            summary=sentences(headline, Message("run.smallest", nodes=nodes)),
            culprits=tuple(replace(each, remedy=remedy) for each in found.result.culprits),
            outputs=(),
        )

    def _of_values(self, values: Arrays, place: str | Path, reference: CapturedValues) -> Diagnosed:
        """The dtypes that a device returns need not show its precision."""
        self._bench.announce(Message("cli.comparing"))
        precision, is_whole = self._standard.precision, reference.model is self._subject.model
        options = self._options._replace(
            precision=None if precision == "float32" else precision,
            output_kinds=self._options.output_kinds if is_whole else None,
        )
        return of_values(values, self._folder / place, reference, options, self._pool)

    def _saved_recipe(self) -> tuple[str, ...]:
        source = self._subject.source
        weights = source.weights and source.weights.absolute()
        source = source._replace(path=source.path.absolute(), weights=weights)
        recipe = self._bench.device.recipe(source, self._build)
        for name, content in recipe.files.items():
            publish(output_folder(self._folder / "build") / name, content)
        return recipe.command


def _is_excused_by(result: Comparison, *causes: str) -> bool:
    return any(each.cause in causes for each in result.excused)


def _differing(result: Comparison) -> set[str]:
    ops = (op for op in result.ops if op.state not in ("agrees", "not_compared"))
    return {name for op in ops for name in (op.name, *op.originals)}


def _wrong_output(wrong: Mapping[str, str]) -> str:
    name, reason = next(iter(wrong.items()))
    return Message("run.wrong_output", name=name, reason=reason)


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
