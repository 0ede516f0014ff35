"""Recording one step in full: its tensors, its settings, and a trial of its compiled code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opdiff.core.calls import Scalar
from opdiff.core.files import PathLike
from opdiff.core.setup import Compilation, Setup
from opdiff.formats import calls
from opdiff.formats.recording import recording
from opdiff.formats.setup import write_setup
from opdiff.frameworks.torch_compiled import bypassing
from opdiff.frameworks.torch_recorder import check_model, watching
from opdiff.frameworks.torch_settings import settings_of
from opdiff.frameworks.torch_start import saving_state


@contextmanager
def recording_step(model: Any, out: PathLike) -> Iterator[Path]:
    check_model(model)
    settings: dict[str, Scalar] = {}

    def note_settings(*_: object) -> None:
        settings.update(settings or settings_of(model))

    with recording(out, calls.FRAMEWORK, type(model).__name__) as written:
        with (
            bypassing() as bypassed,
            model.register_forward_pre_hook(note_settings),
            saving_state(model, written) as state,
            watching(model, written),
        ):
            yield written.folder
        note_settings()
        compilation = Compilation()
        if bypassed.calls:
            from opdiff.diagnosis.torch_compiler import tried_both_ways

            compilation = tried_both_ways(bypassed, model)
        written.files.append(write_setup(written.folder, Setup(settings, compilation), state))
