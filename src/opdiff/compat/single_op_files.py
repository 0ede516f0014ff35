"""The files of a single operator's comparison, which all begin with one prefix."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opdiff.compat.element_files import ElementColumns, append
from opdiff.compat.file_names import fits, safe_name
from opdiff.core.elements import Elements
from opdiff.core.errors import OpdiffError
from opdiff.core.files import output_folder, publish, publishing, read_text, stamp
from opdiff.core.messages import Message
from opdiff.core.view import View
from opdiff.formats.npy_writing import write_header

EARLIER = "earlier"
_LONG_NAMES = "simple_op_mapping.csv"
_LONGEST_PREFIX = 254 - len("_absolute_error_topn.csv")
_ENDINGS = r"(\.npy|_summary\.txt|_([0-9]+|(absolute|relative)_error_topn)\.csv)"


class SingleOpFiles:
    def __init__(self, folder: Path, tensor_name: str) -> None:
        self._folder = folder
        self._intended = self._prefix = safe_name(tensor_name)
        if not fits(self._prefix, _LONGEST_PREFIX):
            import uuid

            self._prefix = uuid.uuid3(uuid.NAMESPACE_DNS, ascii(tensor_name)).hex
        self.written: dict[str, str] = {}

    def set_earlier_aside(self, inputs: Collection[str]) -> None:
        """All of them, into a folder: this run may write fewer files, or fail."""
        ours = re.compile(re.escape(self._prefix) + _ENDINGS)
        earlier = [path for path in self._folder.iterdir() if ours.fullmatch(path.name)]
        sources = {os.path.realpath(path) for path in inputs} if earlier else ()
        for path in earlier:
            if os.path.realpath(path) in sources:
                raise OpdiffError(Message("single_op.input_named_as_result", path=path))
        if earlier:
            written = stamp(max(path.lstat().st_mtime for path in earlier))
            kept = tempfile.mkdtemp(prefix=f"{written}_", dir=output_folder(self._folder / EARLIER))
            for path in earlier:
                path.rename(Path(kept, path.name))

    def write(self, ending: str, content: str) -> None:
        publish(self._path(ending), content)

    def saving_array(self, pieces: Iterable[Elements], view: View) -> Iterator[Elements]:
        """Pass the pieces on, and save their actual values as they go by."""
        with publishing(self._path(".npy")) as draft, draft.open("r+b") as file:
            write_header(file, view.tensor.dtype, view.shape or (1,))
            for piece in pieces:
                file.write(piece.actual.data)
                yield piece

    def saving_details(
        self, pieces: Iterable[Elements], table: ElementColumns, lines: int
    ) -> Iterator[Elements]:
        """Pass the pieces on, and write them to files of `lines` rows."""
        parts = (part for piece in pieces for part in _cut(piece, lines))
        for number, own in itertools.groupby(parts, lambda part: part.position[0] // lines):
            with (
                publishing(self._path(f"_{number * lines}.csv")) as draft,
                draft.open("r+b") as file,
                ThreadPoolExecutor(1) as writer,  # the next rows are prepared meanwhile
            ):
                file.write(f"{','.join(table.header)}\n".encode())
                writing = writer.submit(file.flush)  # Polars writes past Python's buffer
                for part in own:
                    rows = table.frame(part)
                    writing.result()
                    writing = writer.submit(append, rows, file)
                    yield part
                writing.result()

    def list_long_names(self) -> None:
        if self._prefix == self._intended:
            return
        path = self._folder / _LONG_NAMES
        lines = read_text(path).splitlines() if path.is_file() else []
        for name in map(os.path.basename, self.written.values()):
            lines.append(f"{name},{self._intended}{name.removeprefix(self._prefix)}")
        publish(path, "".join(f"{line}\n" for line in dict.fromkeys(lines)))

    def _path(self, ending: str) -> Path:
        path = self._folder / f"{self._prefix}{ending}"
        self.written[ending[1:]] = str(path)
        return path


def _cut(piece: Elements, lines: int) -> Iterator[Elements]:
    first = int(piece.position[0])
    starts = sorted({0, *range(-first % lines, piece.position.size, lines)})
    return (piece.take(slice(a, b)) for a, b in itertools.pairwise([*starts, None]))
