"""Compiled kernels, cached as object code.

Importing Numba and loading its own cache takes most of a second. Object code loads through
llvmlite alone, so Numba is imported only when the cache has nothing that can be trusted.
"""

import ctypes
import hashlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.waiting import waiting

_SOURCES = (
    "slots", "intrinsics", "vectors", "gather", "slabs", "tile_sums", "kernel", "compiler", "host",
)  # fmt: skip
_CHECKSUM_BYTES = 32
_TICK = 0.5  # seconds
_lock = threading.Lock()
_engines: dict[str, Any] = {}  # each owns its function's memory


@cache
def gather(dtype: str) -> int:
    """The address of the gather for `dtype`."""
    return _address(f"gather-{dtype}")


@cache
def kernel(precision: str) -> Callable[..., int]:
    """`kernel.walk_slabs`. Calls through ctypes release the GIL."""
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    return kind(_address(f"kernel-{precision}"))


@cache
def gathered_dtypes() -> tuple[str, ...]:
    """The dtypes that a gather decodes. Without hardware for float16, NumPy must."""
    from opdiff.metrics import host

    return ("float32", "float64", "bfloat16", *["float16"] * host.converts_float16())


def _address(name: str) -> int:
    import llvmlite.binding as llvm

    from opdiff.metrics import host

    with _lock:
        if name not in _engines:
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host.target_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(_read(name) or _compiled()[name]))
            engine.finalize_object()
            _engines[name] = engine
        return int(_engines[name].get_function_address(host.ENTRY))


@cache
def _compiled() -> dict[str, bytes]:
    """Compile and cache every kernel, half of them in each of two processes."""
    import subprocess

    names = ["kernel-float32", "kernel-float64", *(f"gather-{x}" for x in gathered_dtypes())]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    jobs = {
        share: subprocess.Popen(
            [sys.executable, "-m", "opdiff.metrics.compiler", *share],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=Path(__file__).parents[2],  # -m imports from here, so not a folder of user files
            env=environment,
            text=True,
        )
        for share in (tuple(names[::2]), tuple(names[1::2]))
    }
    codes: dict[str, bytes] = {}
    with waiting(Message("engine.compiling")) as tick:
        for share, job in jobs.items():
            while job.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    output, errors = job.communicate(timeout=_TICK)
                tick()
            if job.returncode:
                raise OpdiffError(Message("engine.cannot_compile", errors=errors))
            codes.update(zip(share, map(bytes.fromhex, output.split()), strict=True))
    for name, code in codes.items():
        _write(name, code)
    return codes


@cache
def _key() -> str:
    from opdiff.metrics import host

    numba = importlib.util.find_spec("numba")
    # Reading this small file is far quicker than importing Numba or the package metadata.
    sources = [Path(str(numba and numba.origin)).with_name("_version.py")]
    sources += [Path(__file__).with_name(f"{name}.py") for name in _SOURCES]
    digest = hashlib.sha256(repr((host.description(), llvmlite.__version__)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


@cache
def _private_folder() -> Path | None:
    """The cache holds code that we run, so nobody else may be able to write to it."""
    with suppress(OSError, RuntimeError):
        folder = Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opdiff", "kernels"
        )
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022):
            return folder
    return None


def _read(name: str) -> bytes | None:
    if folder := _private_folder():
        with suppress(OSError):
            content = (folder / f"{name}-{_key()}.o").read_bytes()
            code = content[_CHECKSUM_BYTES:]
            if _checksum(name, code) == content[:_CHECKSUM_BYTES]:
                return code
    return None


def _write(name: str, code: bytes) -> None:
    if folder := _private_folder():
        draft = folder / os.urandom(8).hex()
        with suppress(OSError):  # a cache that cannot be written only costs time
            try:
                draft.write_bytes(_checksum(name, code) + code)
                draft.replace(folder / f"{name}-{_key()}.o")
            finally:
                draft.unlink(missing_ok=True)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(f"{name}-{_key()}".encode() + code).digest()
