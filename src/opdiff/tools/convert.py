"""`opdiff convert`: dumps to ordinary files, named as the vendor's tool names them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from opdiff.compat.plugins import PluginError, Plugins, find_plugins
from opdiff.core.boxes import read_boxes
from opdiff.core.errors import DamagedFile, LayoutError, OpdiffError, import_extra, nearest
from opdiff.core.files import PathLike, output_folder, publish
from opdiff.core.layouts import TILED, Shape
from opdiff.core.messages import Message, sentences
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.engine.workers import Progress, workers
from opdiff.formats import names, tree
from opdiff.formats.containers import read_dump
from opdiff.formats.dump import LAYOUTS, Dump, shape_fault, spelled_layout
from opdiff.pairing.lone_files import which_tensor
from opdiff.tools import array_files, relayout
from opdiff.tools.array_files import TYPES

FILE_TYPES = tuple(TYPES)
FAILED_LIST = "convert_failed_file_list.txt"
_WORTH_THREADS = 1 << 17  # bytes in an average file; below it, threads only wait for each other
_NEVER_DUMPS = (".bin", ".pt", ".txt", ".log", ".json", ".csv", ".om")


class Wanted(NamedTuple):
    file_type: str = "npy"
    layout: str | None = None
    shape: Shape | None = None
    only: tuple[str, int] | None = None  # "input" or "output", and which
    plugins: Plugins = Plugins({}, {})


class Saved(NamedTuple):
    path: Path
    keeps_padding: bool = False  # it was untiled without knowing its original shape


class Failure(NamedTuple):
    file: str
    tensor: str | None  # such as "output:0"; None for the whole file
    reason: str


@dataclass(frozen=True)
class Conversion:
    files: tuple[Path, ...]
    failures: tuple[Failure, ...]
    padded: tuple[Path, ...]  # the files that keep padding, for want of an original shape


def convert(
    dumps: PathLike | Sequence[PathLike],
    out: PathLike = ".",
    *,
    file_type: str = "npy",
    layout: str | None = None,
    shape: Sequence[int] | None = None,
    input: int | None = None,
    output: int | None = None,
    plugins: PathLike | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Save the tensors of dump files, or of whole trees of them, as ordinary files in `out`.

    Tensors stay as stored unless `layout` is given. One that fails costs only itself.
    """
    paths = [os.fspath(p) for p in ([dumps] if isinstance(dumps, str | os.PathLike) else dumps)]
    if file_type not in TYPES:
        raise OpdiffError(Message("convert.file_type", file_type=file_type, types=list(TYPES)))
    if file_type == "pt":
        import_extra("torch", "torch")
    request = Wanted(
        file_type,
        layout and _layout(layout),
        _shape(shape, layout, paths),
        which_tensor(input, output),
        find_plugins(plugins),
    )
    sources = [source for path in paths for source in _sources(path, Path(out), request)]
    if not sources:
        raise OpdiffError(Message("convert.no_dumps", paths=paths))
    for folder in dict.fromkeys([Path(out), *(folder for _, folder in sources)]):
        output_folder(folder)
    size = sum(os.path.getsize(path) for path, _ in sources if os.path.isfile(path))
    with workers(jobs if size > _WORTH_THREADS * len(sources) else 1) as pool:
        tasks = (partial(convert_file, path, folder, request) for path, folder in sources)
        outcomes: list[Saved | Failure] = []
        for done, part in enumerate(pool.run(tasks), 1):
            outcomes += part
            if progress:
                progress(done, len(sources))
    saved = [outcome for outcome in outcomes if isinstance(outcome, Saved)]
    failures = tuple(outcome for outcome in outcomes if isinstance(outcome, Failure))
    if failures and (len(paths) > 1 or os.path.isdir(paths[0])):
        publish(Path(out, FAILED_LIST), _failed_list(failures, with_tensors=bool(layout)))
    padded = tuple(file.path for file in saved if file.keeps_padding)
    return Conversion(tuple(file.path for file in saved), failures, padded)


def _layout(name: str) -> str:
    if layout := spelled_layout(name):
        return layout
    raise OpdiffError(sentences(Message("convert.layout", name=name), nearest(name, LAYOUTS)))


def _shape(
    shape: Sequence[int] | None, layout: str | None, paths: list[str]
) -> tuple[int, ...] | None:
    if not shape:
        return None
    if not layout or len(paths) != 1 or os.path.isdir(paths[0]):
        raise OpdiffError(Message("convert.shape_alone"))
    if min(shape) < 1 or shape_fault(shape):
        raise OpdiffError(Message("convert.shape", shape=str(list(shape))))
    return tuple(shape)


def _sources(path: str, out: Path, request: Wanted) -> Iterator[tuple[str, Path]]:
    """Each file to convert, and its folder in `out`, which mirrors the tree."""
    if os.path.isfile(path):
        yield path, out
        return
    own_output = os.path.realpath(out)
    for parent, files, folders in tree.walk(path):
        folders[:] = [f for f in folders if os.path.realpath(Path(parent, f)) != own_output]
        folder = out / os.path.relpath(parent, path)
        for name in sorted(files):
            if _is_source(file := os.path.join(parent, name), name.lower(), request):
                yield file, folder


def _is_source(path: str, name: str, request: Wanted) -> bool:
    if name.startswith(".") or name.endswith(_NEVER_DUMPS):
        return False
    if name.endswith(".npy"):
        return request.file_type not in ("npy", "msnpy")
    if names.parse(name) or names.looks_hashed(name):
        return True
    try:
        read_dump(path)
    except DamagedFile:
        return False  # a stray file
    return True


def _failed_list(failures: Sequence[Failure], with_tensors: bool) -> str:
    lines: dict[str, list[str]] = {}
    for file, tensor, _ in failures:
        cells = lines.setdefault(file, [os.path.abspath(file)])
        cells += [tensor] if tensor and with_tensors else []
    return "".join(f"{','.join(cells)}\n" for cells in lines.values())


def convert_file(path: str, folder: Path, request: Wanted) -> list[Saved | Failure]:
    name = names.parse(names.real_name(path))
    try:
        dump = read_dump(path, name.thread if name else None)
    except DamagedFile as error:
        return [Failure(path, None, error.message)]
    is_record = name is not None and name.kind == "overflow"
    outcomes: list[Saved | Failure] = []
    for role, slot, tensor in _selected(dump, request):
        try:
            if isinstance(tensor, Unreadable):
                raise DamagedFile(tensor.reason)
            if is_record:
                outcomes.append(Saved(array_files.save_record(tensor, slot, folder)[0]))
            elif role in ("input", "output"):
                stem = f"{_stem(path, dump, request)}.{role}.{slot}"
                outcomes.append(_save_tensor(tensor, stem, folder, request))
            else:
                outcomes.append(Saved(_save_area(tensor, role, slot, folder, request)))
        except (LayoutError, PluginError) as error:
            # A plug-in's failure is a whole sentence already.
            end = "" if error.message.endswith(".") else Message("convert.full_stop")
            reason = Message(
                "convert.failed",
                file=os.path.basename(path),
                role=role,
                slot=slot,
                error=error,
                end=end,
            )
            outcomes.append(Failure(path, f"{role}:{slot}", reason))
            if request.file_type == "msnpy" and isinstance(tensor, Tensor):
                outcomes.append(_save_tensor(tensor, stem, folder, request._replace(layout=None)))
        except DamagedFile as error:
            outcomes.append(Failure(path, f"{role}:{slot}", error.message))
    return outcomes


def _selected(dump: Dump, request: Wanted) -> Iterator[tuple[str, int, Tensor | Unreadable]]:
    parts = {"input": dump.inputs, "output": dump.outputs}
    if request.only:
        role, slot = request.only
        absent = Unreadable(
            Message("convert.no_such_tensor", role=role, slot=slot, count=len(parts[role]))
        )
        yield role, slot, parts[role].get(slot, absent)
        return
    if not request.layout:
        parts |= {"l1buffer": dump.buffers, "space": dump.workspaces}
    for role, tensors in parts.items():
        for slot, tensor in tensors.items():
            yield role, slot, tensor


def _stem(path: str, dump: Dump, request: Wanted) -> str:
    fields = os.path.basename(path).split(".")
    if request.file_type == "msnpy" and len(fields) == 5 and dump.op_name:
        fields[1] = dump.op_name.rpartition("/")[2]
    return ".".join(fields)


def _save_tensor(tensor: Tensor, stem: str, folder: Path, request: Wanted) -> Saved:
    file_type, layout, shape, _, plugins = request
    if layout is None:
        return Saved(array_files.save(folder, stem, relayout.as_stored(tensor), file_type, False))
    plan = relayout.plan(tensor, layout, shape, plugins.layouts.get((tensor.layout, layout)))
    is_untiled = tensor.layout in TILED and layout != tensor.layout
    keeps_padding = is_untiled and not (shape or tensor.origin_shape)
    return Saved(array_files.save(folder, stem, plan, file_type, True), keeps_padding)


def _save_area(area: Tensor, role: str, slot: int, folder: Path, request: Wanted) -> Path:
    file, plan = os.path.basename(area.path), relayout.as_stored(area)
    if role != "space" or request.file_type != "txt":
        name = f"{file}.{role}.{slot}.bin"
        return array_files.save_with(folder, name, partial(array_files.write_raw, plan))

    def write_log(log: BinaryIO) -> None:
        log.writelines(part.tobytes().replace(b"\0", b"") for _, part in read_boxes(plan.source))

    return array_files.save_with(folder, f"{file}.{slot}.log", write_log)
