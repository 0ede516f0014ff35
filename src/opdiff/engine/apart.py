"""Calling a function in a process of its own, where a crash, a hang or a huge array harms nothing.

It is a new interpreter and no fork, as frameworks have threads. One serves until it dies.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar, cast

T = TypeVar("T")

# What a call may use: this much, and more for each byte that it is given. The time is the
# processor's, so a busy machine gives the same answers.
_SECONDS, _SECONDS_PER_BYTE = 3.0, 1e-6
_ROOM, _ROOM_PER_BYTE = 1 << 30, 16
_LIBRARY_ROOM = 2 << 30  # for a large library, which is imported before the time is counted
# It imports from where we do, and not from the current folder.
_START = f"""import sys; sys.path[:] = sys.argv[2:]
from {__name__} import _serve; _serve(sys.argv[1])"""
_THREADS = ("OMP_NUM", "OPENBLAS_NUM", "TF_NUM_INTEROP", "TF_NUM_INTRAOP")

_lock = threading.Lock()
_children: dict[str, subprocess.Popen[bytes]] = {}  # by their large library


class Failed(Exception):
    """The function raised an exception, or its process died."""


def call_apart(function: Callable[..., T], *arguments: Any, library: str = "") -> T:
    """The result of a module's function, which may need a large `library`. Raises Failed."""
    request = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
    with _lock:
        child = _children.pop(library, None) or _started(library)
        assert child.stdin and child.stdout
        try:
            child.stdin.write(len(request).to_bytes(8, "little"))
            child.stdin.write(request)
            child.stdin.flush()
            error, result = pickle.load(child.stdout)  # only the child can write there
        except (EOFError, OSError, pickle.UnpicklingError) as lost:
            _stop(child)
            raise Failed(f"status {child.returncode}") from lost
        except BaseException:  # an interrupt leaves half a message in the pipes
            _stop(child)
            raise
        _children[library] = child
    if error:
        raise Failed(error)
    return cast(T, result)


def _started(library: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _START, library, *map(str, sys.path)]
    one_thread = {f"{name}_THREADS": "1" for name in _THREADS}
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=quiet, env=os.environ | one_thread
    )


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:
        child.kill()


@atexit.register
def _stop_all() -> None:
    while _children:
        _stop(_children.popitem()[1])


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_children.clear)  # two cannot share the pipes


def _serve(library: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries log there
    if library:
        import_module(library)
    while size := int.from_bytes(sys.stdin.buffer.read(8), "little"):
        _limit(size, _ROOM + _LIBRARY_ROOM * bool(library))
        function, arguments = pickle.loads(sys.stdin.buffer.read(size))
        try:
            answer: tuple[str, Any] = "", function(*arguments)
        except Exception as error:  # a framework's errors share no narrower base
            answer = str(error) or repr(error), None
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del arguments, answer


def _limit(size: int, least_room: int) -> None:
    """Past the time, the system ends this process. Past the room, it refuses memory."""
    if sys.platform == "win32":
        return
    import resource

    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_PER_BYTE * size)
    rooms = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: least_room + _ROOM_PER_BYTE * size}
    for kind, room in rooms.items():
        with suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(kind, (room, resource.getrlimit(kind)[1]))
