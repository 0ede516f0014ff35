"""Why one sample's outputs are as they are: by a watched run if it counts, else by a search."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opdiff.core import thresholds
from opdiff.core.device_run import Attempt, SmallestModel
from opdiff.core.files import output_folder
from opdiff.core.messages import Message, sentences
from opdiff.core.options import Options
from opdiff.core.result import Comparison, Finding, Remedy
from opdiff.devices.protocol import Arrays, BuildOptions
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.engine.workers import Workers
from opdiff.formats.npy_writing import publish_array
from opdiff.frameworks.onnx_cuts import save_model
from opdiff.pipeline.on_device.bench import Bench
from opdiff.pipeline.on_device.comparing import Diagnosed, of_dumps, of_values
from opdiff.pipeline.on_device.judging import Standard, distance, same_bits
from opdiff.pipeline.on_device.narrowing import FailingPiece, Narrower
from opdiff.pipeline.on_device.subject import CapturedValues, Subject, subject_of
from opdiff.pipeline.on_device.unchanged import Unchanged
from opdiff.pipeline.on_device.watching import exposed_run, inner_tensors
from opdiff.remedies.second_run import after_second_run


class _WatchedRun(NamedTuple):
    outputs: Arrays
    diagnosed: Diagnosed


class Investigation:
    """Of the worst sample of `ran`. To make it runs the device, and writes into `folder`."""

    def __init__(
        self,
        bench: Bench,
        subject: Subject,
        build: BuildOptions,
        standard: Standard,
        ran: Unchanged,
        folder: Path,
        options: Options,
        pool: Workers,
    ) -> None:
        self._bench, self._subject, self._build, self._ran = bench, subject, build, ran
        self._folder, self._options, self._pool = folder, options, pool
        self.standard = standard  # which the watched run refines
        self.notes: list[str] = []
        self.smallest: SmallestModel | None = None
        self._is_fusion = False

        first = len(bench.attempts)
        watched = self._watched()
        self._wrong = self.standard.wrong(ran.outputs, ran.expected)
        attempt = Attempt("unchanged", len(subject.model.nodes))
        bench.attempts.insert(first, replace(attempt, outcome="wrong" if self._wrong else "right"))
        counted = watched if watched and self._counts(watched) else None
        self.is_watched = bool(counted)
        found = self._of_watched(counted) if counted else self._unwatched(watched)
        self.found = found.changed(culprits=self._advised(found.result))

    def of_values(self, values: Arrays, place: str | Path, reference: CapturedValues) -> Diagnosed:
        """The dtypes that a device returns need not show its precision."""
        self._bench.announce(Message("cli.comparing"))
        precision, is_whole = (
            self.standard.precision_of(values),
            reference.model is self._subject.model,
        )
        options = self._options._replace(
            # Unless the user asked for float32, the values may show a coarser one.
            precision=self._build.precision if precision == "float32" else precision,
            output_kinds=self._options.output_kinds if is_whole else None,
        )
        return of_values(values, self._folder / place, reference, options, self._pool)

    def _watched(self) -> _WatchedRun | None:
        """Diagnose a run that shows every tensor. It also shows the precision that is in use."""
        bench, ran, model = self._bench, self._ran, self._subject.model
        names = [] if ran.dumps else inner_tensors(ran.reference)
        attempt = Attempt("watched", len(model.nodes), len({*names} - {*model.outputs}))
        if ran.dumps:
            bench.announce(Message("cli.comparing"))
            values = ran.dumps.outputs
            found = of_dumps(ran.dumps, ran.reference, self._options, self._pool)
        elif exposed := exposed_run(bench, self._build, ran.reference, names, attempt):
            values, found = exposed, self.of_values(exposed, "watched", ran.reference)
        else:
            self.notes.append(Message("run.not_watched", error=bench.attempts[-1].error))
            return None
        self.standard = self.standard.shown_by(found.result)
        bench.note(attempt, is_wrong=bool(self.standard.wrong(values, ran.expected)))
        return _WatchedRun({name: values[name] for name in model.outputs}, found)

    def _counts(self, watched: _WatchedRun) -> bool:
        """Whether the answer may rest on the watched run."""
        result, ran, stands_for = watched.diagnosed.result, self._ran, self.standard.stands_for
        if same_bits(watched.outputs, ran.outputs) or is_excused_by(result, "random"):
            return True
        if self._wrong and result.verdict == "agree":
            return False  # it has not explained them
        only_accuses = result.culprits and not self._wrong
        if only_accuses and not stands_for(ran.outputs, watched.outputs, ran.expected):
            return False  # watching made that fault
        return stands_for(watched.outputs, ran.outputs, ran.expected)

    def _of_watched(self, watched: _WatchedRun) -> Diagnosed:
        """Its diagnosis, with a word if that is not of the very outputs that the user gets."""
        found = watched.diagnosed
        if same_bits(watched.outputs, self._ran.outputs):
            return found
        if not is_excused_by(found.result, "random"):
            error = distance(watched.outputs, self._ran.outputs)
            self.notes.append(Message("run.watched_near", error=error))
        elif found.result.verdict == "agree":
            return found.changed(verdict="inconclusive", summary=Message("run.random"))
        return found

    def _unwatched(self, watched: _WatchedRun | None) -> Diagnosed:
        """The best account of the unchanged run, where no run that shows everything counts."""
        self.notes += [Message("run.watched_differs")] if watched else []
        ran, standard, by_outputs = self._ran, self.standard, None
        if wrong := self._wrong:
            headline = wrong_output(wrong)
        else:
            # Its outputs are of use, but a replay may find them further off than rounding explains.
            by_outputs = self.of_values(ran.outputs, "unchanged", ran.reference)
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
            if piece and (found := self._of_piece(piece, headline)):
                self._is_fusion = bool(is_hidden and ran.repeats and piece.cut.nodes[1:])
                return found
            if probed and standard.stands_for(probed, ran.outputs, ran.expected):
                return self.of_values(probed, "probed", ran.reference)
        return by_outputs or self.of_values(ran.outputs, "unchanged", ran.reference)

    def _of_piece(self, piece: FailingPiece, headline: str) -> Diagnosed | None:
        """Save the piece, and diagnose it. None if that finds nothing to blame."""
        folder, nodes = output_folder(self._folder / "smallest"), piece.cut.nodes
        save_model(piece.proto, path := folder / "model.onnx")
        files = {name: folder / f"input_{number}.npy" for number, name in enumerate(piece.inputs)}
        for name, file in files.items():
            publish_array(file, piece.inputs[name])
        subject = subject_of(path, piece.inputs)
        reference = CapturedValues(subject, piece.inputs, folder / "reference")
        found = self.of_values(piece.outputs, "smallest/device", reference)
        if not found.result.culprits:
            shutil.rmtree(folder)  # or it would be sent to the makers as a fault
            return None
        home = self._folder.parent
        places = {name: str(file.relative_to(home)) for name, file in files.items()}
        self.smallest = SmallestModel(str(path.relative_to(home)), places, nodes)
        summary = sentences(headline, Message("run.smallest", nodes=nodes))
        return found.changed(summary=summary, outputs=())

    def _advised(self, result: Comparison) -> tuple[Finding, ...]:
        """The culprits, with the advice that follows from the runs."""
        if self._is_fusion:
            remedy = Remedy(sentences(Message("run.fused_advice"), Message("run.send_smallest")))
            return tuple(replace(each, remedy=remedy) for each in result.culprits)
        # The last bits may vary while the fault itself repeats.
        ran = self._ran
        varies = thresholds.CLEARLY * distance(ran.again, ran.outputs)
        is_steady = ran.repeats or varies < distance(ran.outputs, ran.expected)
        culprits = after_second_run(result.culprits, is_steady)
        return tuple(map(_to_be_sent, culprits) if self.smallest else culprits)


def is_excused_by(result: Comparison, *causes: str) -> bool:
    return any(each.cause in causes for each in result.excused)


def wrong_output(wrong: Mapping[str, str]) -> str:
    name, reason = next(iter(wrong.items()))
    return Message("run.wrong_output", name=name, reason=reason)


def _to_be_sent(finding: Finding) -> Finding:
    """What a narrow type breaks is no fault of the runtime."""
    if finding.cause in PRECISION_CAUSES:
        return finding
    advice = sentences(finding.remedy.advice, Message("run.send_smallest"))
    return replace(finding, remedy=replace(finding.remedy, advice=advice))


def _differing(result: Comparison) -> set[str]:
    ops = (op for op in result.ops if op.state not in ("agrees", "not_compared"))
    return {name for op in ops for name in (op.name, *op.originals)}
