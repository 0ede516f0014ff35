"""`opdiff.check`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.pipeline.answers import replacing_answer
from opdiff.report import writing


class CheckedRun:
    def __init__(self) -> None:
        self._result: Comparison | None = None

    @property
    def result(self) -> Comparison:
        if self._result is None:
            raise OpdiffError(Message("check.not_finished"))
        return self._result


@contextmanager
def check(
    out: PathLike | None = None,
    *,
    calls: int | None = 3,
    references: Mapping[str, Callable[..., Any]] | None = None,
) -> Iterator[CheckedRun]:
    """Compute each PyTorch operator that runs in the block again on the CPU, from the same inputs.

        with opdiff.check() as run:
            loss_of(model(batch)).backward()
        run.result

    `calls` is how many calls of each operator and shape are checked; None checks them all.
    `references` gives CPU functions for operators that have none, by names like "npu.npu_swiglu".
    Reports and reproducers go into `out`. Without it, reproducers go into a temporary folder.
    """
    import_extra("torch", "torch")
    import_extra("torch._dynamo", "torch")  # now, so that code compiled in the block is seen too
    from opdiff.frameworks.torch_compiled import bypassing
    from opdiff.pipeline.torch_check import checking
    from opdiff.pipeline.torch_compiler import with_compiled

    if calls is not None and calls < 1:
        raise OpdiffError(Message("check.bad_calls"))
    with replacing_answer(out, None):
        run, folder = CheckedRun(), None if out is None else output_folder(out)
        with bypassing() as bypassed, checking(folder, calls, references or {}) as conclude:
            yield run
        result = with_compiled(conclude(), bypassed)
        files = writing.write_whole(result, folder) if folder else {}
        run._result = writing.finished(result, files, Options())
