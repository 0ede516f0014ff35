"""Writing a recording, one tensor at a time. `manifest` reads it back."""

from __future__ import annotations

import itertools
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from opdiff.core import stored_messages
from opdiff.core.dtypes import BFLOAT16, BY_NAME, Array, DType
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish, publishing, reserve
from opdiff.core.graph import OUTPUT_TYPE, Port
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles
from opdiff.formats import manifest, names
from opdiff.formats.folder import find_dumps

Entry = Mapping[str, Any]  # a tensor, as the manifest lists it

_UNPORTABLE = re.compile(r"[^\w-]")
_WRITERS = 3  # writing takes longer than computing, and each holds a tensor in memory
_WORTH_A_THREAD = 1 << 20  # bytes


def unusable(reason: str, damaged: bool = False) -> Entry:
    return {"unusable": reason, "damaged": damaged}


def file_name(op: str, slot: int, timestamp: int) -> str:
    """The vendor's name for a reference, less what Windows or a shell would choke on."""
    return names.reference_name(_UNPORTABLE.sub("_", op), slot, timestamp)


class Recording:
    def __init__(self, folder: Path, name_file: Callable[[str, int, int], str] = file_name) -> None:
        self.folder, self._name_file = folder, name_file
        self.notes: list[str] = []
        self.files: list[Path] = []
        self.nbytes = 0
        self.ops: dict[str, dict[str, Any]] = {}
        # A time of its own keeps apart files whose names collide, or differ only in case.
        self._times = itertools.count(time.time_ns() // 1000)
        self._writers: ThreadPoolExecutor | None = None
        self._pending: deque[Future[None]] = deque()

    @contextmanager
    def writing_behind(self) -> Iterator[None]:
        """Large files are written while the caller goes on. It must not change their arrays."""
        try:
            with ThreadPoolExecutor(_WRITERS) as self._writers:
                yield
            while self._pending:
                self._pending.popleft().result()
        finally:
            self._writers = None

    def save(self, op: str, slot: int, values: object) -> Entry:
        """Write an array to a file of its own."""
        if not isinstance(values, np.ndarray) or values.dtype.name not in BY_NAME:
            return unusable(Message("manifest.not_numbers", op=op, slot=slot))
        dtype = BY_NAME[values.dtype.name]
        return self.save_bytes(op, slot, dtype, values.shape, dtype.encode(values))

    def save_bytes(self, op: str, slot: int, dtype: DType, shape: Shape, raw: Array) -> Entry:
        if dtype is BFLOAT16:
            description = "<V2"  # as ml_dtypes spells it
        else:
            raw = dtype.decode(raw, math.prod(shape))  # widens the types that .npy cannot name
            description = raw.dtype.str
        header = {"descr": description, "fortran_order": False, "shape": tuple(shape)}
        path = names.fitting_path(self.folder, self._name_file(op, slot, next(self._times)))
        self.files.append(path)
        if self._writers is None or raw.nbytes < _WORTH_A_THREAD:
            _write(path, header, raw)
        else:
            if len(self._pending) == _WRITERS:
                self._pending.popleft().result()
            self._pending.append(self._writers.submit(_write, path, header, raw))
        self.nbytes += raw.nbytes
        return {"file": path.name, "dtype": dtype.name}

    def add(
        self,
        name: str,
        kind: str,
        outputs: Mapping[int, Entry],
        producers: Sequence[Port] = (),
        inputs: Mapping[int, Entry] | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        """List an operator. Without tensors it is only part of the dataflow.

        `facts` are its `parent`, `source` and `attrs`.
        """
        self.ops[name] = {
            "name": name,
            "type": kind,
            "producers": [list(port) for port in producers],
            "inputs": _listed(inputs or {}),
            "outputs": _listed(outputs),
            **{
                key: _as_utf8(value) if isinstance(value, str) else value
                for key, value in (facts or {}).items()
                if value
            },
        }

    def add_arrays(
        self, name: str, kind: str, values: Mapping[int, object], producers: Sequence[Port] = ()
    ) -> None:
        outputs = {slot: self.save(name, slot, array) for slot, array in values.items()}
        self.add(name, kind, outputs, producers)

    def add_results(self, ports: Sequence[Port]) -> None:
        self.add(self.free_name(f"Node_{OUTPUT_TYPE}"), OUTPUT_TYPE, {}, ports)

    def texts(self) -> Iterator[str]:
        """What a reader may be told."""
        yield from self.notes
        for op in self.ops.values():
            entries = filter(None, (*op["inputs"], *op["outputs"]))
            yield from (entry["unusable"] for entry in entries if "unusable" in entry)

    def free_name(self, name: str) -> str:
        while name in self.ops:
            name += "_"
        return name


@contextmanager
def recording(
    out: PathLike,
    framework: str,
    model: str,
    inputs_from_device: bool = False,
    files: ModelFiles | None = None,
) -> Iterator[Recording]:
    """The manifest comes last. A failed recording is removed, lest half pass for the whole."""
    written = Recording(output_folder(out))
    _refuse_dumps(written.folder)
    try:
        yield written
        content = manifest.encode(
            list(written.ops.values()),
            framework=framework,
            model=_as_utf8(model),
            model_files=files and _seen_from(written.folder, files),
            inputs_from_device=inputs_from_device,
            notes=[_as_utf8(note) for note in written.notes],
            messages=stored_messages.of_texts(x for x in written.texts() if x == _as_utf8(x)),
        )
        publish(written.folder / manifest.NAME, content)
    except BaseException:
        for path in written.files:
            path.unlink(missing_ok=True)
        raise


def _write(path: Path, header: dict[str, Any], raw: Array) -> None:
    with publishing(path) as draft, draft.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        reserve(stream, raw.nbytes)
        stream.write(raw.data)


def _seen_from(folder: Path, model: ModelFiles) -> dict[str, object]:
    """Relative paths, so that a model and its reference can be moved together."""

    def place(path: str) -> str:
        # The last link is kept: in a model hub's cache, only it has the model's name.
        real = Path(path).parent.resolve() / Path(path).name
        return _as_utf8(Path(os.path.relpath(real, folder.resolve())).as_posix())

    return {
        "path": place(model.path),
        "weights": model.weights and place(model.weights),
        "checksums": {place(path): value for path, value in model.checksums.items()},
    }


def _refuse_dumps(folder: Path) -> None:
    """A manifest would hide them, and the reference would then be compared with itself."""
    if parent := find_dumps(folder):
        raise OpdiffError(Message("manifest.would_hide", folder=folder, parent=parent))


def _listed(slots: Mapping[int, Entry]) -> list[Entry | None]:
    return [slots.get(slot) for slot in range(max(slots, default=-1) + 1)]


def _as_utf8(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
