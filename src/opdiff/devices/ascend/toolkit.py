"""Finding CANN's programs, and giving them paths that they take."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message, sentences

_HOMES = ("ASCEND_TOOLKIT_HOME", "ASCEND_HOME_PATH")
_PROGRAMS = ("bin", "compiler/bin", "atc/bin")
_INSTALLED = ("/usr/local/Ascend", "~/Ascend")
_SCRIPTS = ("cann/set_env.sh", "ascend-toolkit/set_env.sh")
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./\u4e00-\u9fa5-]+")


def find_atc() -> str:
    homes = filter(None, map(os.environ.get, _HOMES))
    folders = [os.path.join(home, below) for home in homes for below in _PROGRAMS]
    if found := shutil.which("atc", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return os.path.abspath(found)
    raise _missing("atc")


def check_acl() -> None:
    if not importlib.util.find_spec("acl"):
        raise _missing("acl")


def _missing(part: str) -> OpdiffError:
    scripts = (os.path.expanduser(f"{root}/{name}") for root in _INSTALLED for name in _SCRIPTS)
    script = next(filter(os.path.isfile, scripts), None)
    advice = Message("ascend.source", script=script) if script else Message("ascend.install")
    return OpdiffError(
        sentences(Message("ascend.no_toolkit", part=part), advice, Message("ascend.other_devices"))
    )


def is_plain(path: Path) -> bool:
    """CANN refuses a path with a space or a bracket, even behind a link."""
    return _PLAIN_PATH.fullmatch(os.path.realpath(path)) is not None


@contextmanager
def plain_folder(near: Path) -> Iterator[Path]:
    """A temporary folder that CANN takes: in `near` if it can be, as what it holds is large."""
    with tempfile.TemporaryDirectory(dir=near if is_plain(near) else None) as folder:
        yield Path(folder).absolute()
