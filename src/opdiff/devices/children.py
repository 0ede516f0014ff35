"""Child processes, so that a device that crashes or hangs ends in a clear error."""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences

_LAST_LINES = 12
_LAST_BYTES = 4000
# With the parent's path, it finds the same libraries, and no onnx.py of the current folder.
_SERVE = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from opdiff.devices.serving import serve; serve(sys.argv[1])"
)


class DeviceFailed(OpdiffError):
    """A device refused a model, crashed, hung, or did not return the model's outputs."""


class DeviceHung(DeviceFailed):
    """It was stopped at the time limit, which is too long to wait for again."""


def lacking_outputs(device: str, given: Collection[str], names: Iterable[str]) -> Message | None:
    if not (lacking := [name for name in names if name not in given]):
        return None
    returned = list(map(str, given)) or Message("frameworks.none")
    return Message("device.lacks", device=device, names=lacking, given=returned)


class Child:
    """A process and all that it starts. What it prints is kept for the error."""

    def __init__(self, name: str, command: Sequence[str], limit: float, **popen: Any) -> None:
        self._name, self._limit = name, limit
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        popen = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log, **popen}
        try:
            self.process = subprocess.Popen(command, start_new_session=True, **popen)
        except OSError as error:
            self._log.close()
            said = Message("device.cannot_start", program=command[0], cause=error.strerror)
            raise DeviceFailed(said) from error

    def finish(self) -> None:
        """Wait for its end. Raises DeviceFailed unless that is a good one."""
        try:
            status = self.process.wait(self._limit)
        except subprocess.TimeoutExpired:
            raise self.hung() from None
        if status < 0:
            cause = signal.strsignal(-status)
            raise self.failure(Message("device.crashed", device=self._name, cause=cause))
        if status:
            raise self.failure(Message("device.status", device=self._name, status=status))

    def hung(self) -> DeviceFailed:
        said = Message("device.hung", device=self._name, seconds=self._limit)
        return DeviceHung(self.failure(said).message)

    def failure(self, what: Message) -> DeviceFailed:
        lines = [*filter(str.strip, self.printed(_LAST_BYTES).splitlines())][-_LAST_LINES:]
        said = Message("device.last_lines", lines=lines) if lines else None
        return DeviceFailed(sentences(what, said))

    def printed(self, most: int = 1 << 24) -> str:
        """The end of what it has printed."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - most))
        return self._log.read().decode(errors="replace")

    def forget_printed(self) -> None:
        self._log.truncate(0)

    def close(self) -> None:
        with suppress(ProcessLookupError, BrokenPipeError), self._log, self.process:
            os.killpg(self.process.pid, signal.SIGKILL)


def run_command(
    name: str,
    command: Sequence[str],
    limit: float,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> str:
    """Run a program to its end, with no shell, and return what it printed."""
    with closing(Child(name, command, limit, cwd=cwd, env=env)) as child:
        child.finish()
        return child.printed()


class Host:
    """Calls the functions of a module in a child, which lives on so that it is imported once.

    Arguments and results are JSON. After a crash or a hang, the next call starts a new child.
    """

    def __init__(self, name: str, module: str, limit: float) -> None:
        self._name, self._module, self._limit = name, module, limit
        self._child: Child | None = None

    def call(self, function: str, **arguments: Any) -> Any:
        command = [sys.executable, "-c", _SERVE, self._module, *sys.path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child = self._child = self._child or Child(self._name, command, self._limit, **pipes)
        child.forget_printed()
        try:
            answer = self._ask(child, json.dumps([function, arguments], default=os.fspath))
        except BaseException:
            self.close()
            raise
        if "error" in answer:
            raise child.failure(Message("device.refused", device=self._name, error=answer["error"]))
        return answer["result"]

    def printed(self) -> str:
        """During the last call."""
        return self._child.printed() if self._child else ""

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _ask(self, child: Child, request: str) -> Any:
        requests, answers = child.process.stdin, child.process.stdout
        assert requests and answers
        with suppress(BrokenPipeError):
            requests.write(f"{request}\n".encode())
            requests.flush()
        if not select.select([answers], [], [], self._limit)[0]:
            raise child.hung()
        if not (line := answers.readline()):
            child.finish()
            raise child.failure(Message("device.status", device=self._name, status=0))
        return json.loads(line)
