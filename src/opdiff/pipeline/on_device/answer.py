"""From a model to the answer. The unchanged run is the truth, and all else only explains it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from opdiff.core.device_run import Attempt, DeviceRun, SmallestModel
from opdiff.core.files import output_folder, publish
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.precision import coarsest
from opdiff.core.result import Comparison, Remedy
from opdiff.devices.children import DeviceFailed
from opdiff.devices.protocol import Arrays, BuildOptions, DeviceDumps
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.diagnosis.ruling import CHOICES
from opdiff.engine.workers import Workers
from opdiff.formats.npy_writing import publish_array
from opdiff.frameworks.onnx_cuts import save_model
from opdiff.pairing.planning import Planned
from opdiff.pipeline.comparison import diagnosed
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.judging import Standard, distance, same_bits
from opdiff.pipeline.on_device.narrowing import FailingPiece, Narrower
from opdiff.pipeline.on_device.subject import CapturedValues, Subject, reference_outputs, subject_of
from opdiff.pipeline.on_device.watching import exposed_run, inner_tensors, save_values
from opdiff.pipeline.sources import read_and_plan


class Diagnosed(NamedTuple):
    result: Comparison
    planned: Planned  # which the reports read


class _Unchanged(NamedTuple):
    results: Sequence[Arrays]  # of each sample
    expected: Sequence[Arrays]
    worst: int
    again: Arrays  # the worst sample's other run, which is no worse
    seconds: float
    reference: CapturedValues  # of the worst sample
    dumps: DeviceDumps | None


class _WatchedRun(NamedTuple):
    how: Literal["dumps", "outputs"]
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

    def answer(self) -> Diagnosed:
        bench, subject, first = self._bench, self._subject, len(self._bench.attempts)
        builds, runs = bench.builds, bench.runs
        ran = self._unchanged()
        watched = self._watched(ran)
        outputs, expected = ran.results[ran.worst], ran.expected[ran.worst]
        wrong = list(map(self._standard.wrong, ran.results, ran.expected))
        outcome: Literal["right", "wrong"] = "wrong" if any(wrong) else "right"
        bench.attempts.insert(first, Attempt("unchanged", outcome, len(subject.model.nodes)))

        smallest = None
        if watched and self._standard.stands_for(watched.outputs, outputs, expected):
            found, how = watched.diagnosed, watched.how
            if not same_bits(watched.outputs, outputs):
                error = distance(watched.outputs, outputs)
                self._notes.append(Message("run.watched_near", error=error))
        else:
            self._notes += [Message("run.watched_differs")] if watched else []
            (found, smallest), how = self._unwatched(ran, watched, wrong[ran.worst]), None

        shown = ran.worst if wrong[ran.worst] or not any(wrong) else [*map(bool, wrong)].index(True)
        record = DeviceRun(
            device=bench.device.name,
            precision=self._standard.precision,
            builds=bench.builds - builds,
            runs=bench.runs - runs,
            attempts=tuple(bench.attempts[first:]),
            seconds=ran.seconds,
            repeats=same_bits(ran.again, outputs),
            watched=how,
            wrong_outputs=wrong[shown],
            samples=len(wrong),
            worst_sample=subject.sample_names[shown],
            seeded_inputs=subject.seeded,
            build_command=self._saved_recipe(),
            smallest=smallest,
        )
        notes = [*_notes(record, sum(map(bool, wrong)), distance(ran.again, outputs)), *self._notes]
        result = found.result.changed(device=record, notes=(*notes, *found.result.notes))
        # Only the diagnosis can tell that a few ties made the difference, and it saw one run.
        is_excused = (
            any(each.cause in CHOICES for each in result.excused)
            and not any(wrong[: ran.worst] + wrong[ran.worst + 1 :])
            and not (how and watched and not same_bits(watched.outputs, outputs))
        )
        if any(wrong) and result.verdict == "agree" and not is_excused:
            result = result.changed(verdict="diverge", summary=_wrong_output(wrong[shown]))
        return found._replace(result=result)

    def _unchanged(self) -> _Unchanged:
        """Run every sample, the worst one twice, and that one with the device's own dumps."""
        bench, subject, standard = self._bench, self._subject, self._standard
        source, samples, reference = subject.source, subject.samples, None
        bench.announce(Message("run.capturing"))
        if samples[1:]:
            expected = [reference_outputs(subject.model, each) for each in samples]
        else:
            reference = CapturedValues(subject, samples[0], self._folder / "reference")
            expected = [reference.outputs()]
        bench.announce(Message("run.building", device=bench.device.name))
        with bench.built(source, self._build) as built:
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
            dumps = bench.dump(
                built, source, samples[worst], output_folder(self._folder / "watched")
            )
        reference = reference or CapturedValues(subject, samples[worst], self._folder / "reference")
        return _Unchanged(results, expected, worst, again, seconds, reference, dumps)

    def _watched(self, ran: _Unchanged) -> _WatchedRun | None:
        """Compare a run that shows every tensor. It also shows the precision that is in use."""
        bench, model, reference = self._bench, self._subject.model, ran.reference
        names = [] if ran.dumps else inner_tensors(reference)
        size = len(model.nodes), len(set(names) - set(model.outputs))
        if dumps := ran.dumps:
            bench.announce(Message("cli.comparing"))
            options = self._options._replace(graph=dumps.graph, quant_rules=dumps.quant_rules)
            watched = _WatchedRun(
                "dumps", dumps.outputs, self._compared(dumps.folder, reference, options)
            )
        else:
            try:
                values = exposed_run(bench, self._build, reference, names)
            except DeviceFailed as error:
                bench.attempts.append(Attempt("watched", "failed", *size, error.message))
                self._notes.append(Message("run.not_watched", error=error))
                return None
            outputs = {name: values[name] for name in model.outputs}
            watched = _WatchedRun("outputs", outputs, self._of_values("watched", reference, values))
        shown = watched.diagnosed.result.tensor_table.columns["precision"]
        precision = coarsest((self._standard.precision, *filter(None, set(shown))))
        self._standard = self._standard._replace(precision=precision)
        is_wrong = self._standard.wrong(watched.outputs, ran.expected[ran.worst])
        bench.attempts.append(Attempt("watched", "wrong" if is_wrong else "right", *size))
        return watched

    def _unwatched(
        self, ran: _Unchanged, watched: _WatchedRun | None, wrong: Mapping[str, str]
    ) -> tuple[Diagnosed, SmallestModel | None]:
        """The best account of the unchanged run, where no run that shows everything counts."""
        values = ran.results[ran.worst]
        if wrong and self._subject.source.framework == "onnx":
            output, unreliable = next(iter(wrong)), set[str]()
            if watched and not self._standard.wrong(watched.outputs, ran.expected[ran.worst]):
                ops = watched.diagnosed.result.ops
                differing = (op for op in ops if op.state not in ("agrees", "not_compared"))
                unreliable = {name for op in differing for name in (op.name, *op.originals)}
            narrower = Narrower(self._bench, self._build, ran.reference, self._standard, unreliable)
            probed, piece = narrower.narrowed(output)
            if piece and (found := self._of_piece(piece, wrong)):
                return found
            if probed and self._standard.stands_for(probed, values, ran.expected[ran.worst]):
                values = probed
        return self._of_values("unchanged", ran.reference, values), None

    def _of_piece(
        self, piece: FailingPiece, wrong: Mapping[str, str]
    ) -> tuple[Diagnosed, SmallestModel] | None:
        """Save the piece, and diagnose it. None if that finds nothing to blame."""
        folder = output_folder(self._folder / "smallest")
        save_model(piece.proto, path := folder / "model.onnx")
        files = {name: folder / f"input_{number}.npy" for number, name in enumerate(piece.inputs)}
        for name, file in files.items():
            publish_array(file, piece.inputs[name])
        reference = CapturedValues(
            subject_of(path, piece.inputs), piece.inputs, folder / "reference"
        )
        found = self._of_values("smallest/device", reference, piece.outputs, is_whole=False)
        if not found.result.culprits:
            return None
        nodes = piece.cut.nodes
        summary = sentences(_wrong_output(wrong), Message("run.smallest", nodes=nodes))
        advice = Message("run.fused_advice" if nodes[1:] else "run.lone_advice", path=path)
        culprits = tuple(replace(each, remedy=Remedy(advice)) for each in found.result.culprits)
        result = found.result.changed(summary=summary, culprits=culprits, outputs=())
        saved = SmallestModel(str(path), {name: str(x) for name, x in files.items()}, nodes)
        return found._replace(result=result), saved

    def _of_values(
        self, place: str, reference: CapturedValues, values: Arrays, is_whole: bool = True
    ) -> Diagnosed:
        """Diagnose tensors that a device returned. Their dtypes need not show its precision."""
        self._bench.announce(Message("cli.comparing"))
        folder = save_values(self._folder / place, reference.model, reference.inputs, values)
        precision = self._standard.precision
        options = self._options._replace(
            precision=None if precision == "float32" else precision,
            output_kinds=self._options.output_kinds if is_whole else None,
        )
        return self._compared(folder, reference, options)

    def _compared(self, actual: Path, reference: CapturedValues, options: Options) -> Diagnosed:
        planned = read_and_plan(actual, reference.run, options, self._pool)
        # The emulator stands for Ascend, and can confirm no remedy for another device.
        result = diagnosed(planned, options, self._pool, with_trials=bool(options.toolchain))
        return Diagnosed(result, planned)

    def _saved_recipe(self) -> tuple[str, ...]:
        source = self._subject.source
        weights = source.weights and source.weights.absolute()
        source = source._replace(path=source.path.absolute(), weights=weights)
        recipe = self._bench.device.recipe(source, self._build)
        for name, content in recipe.files.items():
            publish(output_folder(self._folder / "build") / name, content)
        return recipe.command


def _wrong_output(wrong: Mapping[str, str]) -> str:
    name, reason = next(iter(wrong.items()))
    return Message("run.wrong_output", name=name, reason=reason)


def _notes(run: DeviceRun, wrong_samples: int, between_runs: float) -> list[str]:
    notes: list[str] = []
    if run.seeded_inputs:
        notes.append(Message("run.seeded", names=run.seeded_inputs))
    if run.samples > 1:
        said = Message("run.samples", count=run.samples, wrong=wrong_samples, name=run.worst_sample)
        notes.append(said)
    if not run.repeats:
        notes.append(Message("run.not_repeated", error=between_runs))
    return notes
