"""Watching a whole training run: statistics of every step, and some steps in full."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, vacated
from opdiff.core.messages import Message
from opdiff.formats import calls, run_log
from opdiff.formats.recording import recording
from opdiff.formats.run_log import LoggedStep, LogHeader, LogWriter
from opdiff.frameworks.torch_loop import Loop
from opdiff.frameworks.torch_recorder import check_model
from opdiff.frameworks.torch_rerun import KeptStep
from opdiff.frameworks.torch_settings import rank, ranks
from opdiff.tools.record_step import recording_step

FIRST_NAN = "nan"


@contextmanager
def recording_run(
    model: Any,
    out: PathLike,
    modules: Sequence[str],
    steps: Container[int] | None,
    full: Iterable[int | str],
    first_step: int,
) -> Iterator[Path]:
    check_model(model)
    full = set(full)
    are_steps = all(x == FIRST_NAN or (isinstance(x, Integral) and x >= 0) for x in full)
    is_choice = steps is None or (isinstance(steps, Container) and not isinstance(steps, str))
    if not (are_steps and is_choice and isinstance(first_step, int) and first_step >= 0):
        raise OpdiffError(Message("drift.bad_steps"))
    with ExitStack() as closing:
        saver = _Saver(model, Path(out).absolute(), full, closing)
        loop = Loop(model, modules, steps, first_step, saver)
        with loop.followed():
            yield output_folder(out)
    if not saver.writer:
        raise OpdiffError(Message("drift.no_step", count=loop.number + 1 - first_step))


class _Saver:
    def __init__(self, model: Any, out: Path, full: set[int | str], closing: ExitStack) -> None:
        self._model, self._out, self._full, self._closing = model, out, full, closing
        self._recording = ExitStack()
        self._kept: KeptStep | None = None
        self.writer: LogWriter | None = None

    def began(self, number: int) -> bool:
        if number in self._full:
            self._recording.enter_context(recording_step(self._model, self._folder(number)))
        elif FIRST_NAN in self._full:
            self._kept = KeptStep(self._model)
        return number in self._full

    def around(self, module: Any, args: Any, kwargs: Any, call: Any) -> Any:
        return self._kept.around(module, args, kwargs, call) if self._kept else call()

    def saw_nan(self, number: int) -> None:
        self._full.discard(FIRST_NAN)
        if not (kept := self._kept):
            return
        if ranks() == 1 and kept.batches:
            with kept.rewound(), recording_step(self._model, self._folder(number)):
                kept.run()
        else:
            with recording(self._folder(number), calls.FRAMEWORK, "") as written:
                kept.save_start(written)

    def ended(self) -> None:
        self._kept = None
        try:
            self._recording.close()
        except OpdiffError as error:  # a step that cannot be saved must not end the training
            warnings.warn(error.message, stacklevel=1)

    def log(self, header: LogHeader, step: LoggedStep) -> None:
        if not self.writer:
            path = vacated(output_folder(self._out / f"rank{rank()}") / run_log.NAME)
            self.writer = LogWriter(self._closing.enter_context(path.open("xb")), header)
        self.writer.add(step)

    def _folder(self, number: int) -> Path:
        return self._out / f"step{number}" / f"rank{rank()}"
