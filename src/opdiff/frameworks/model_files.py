"""The files that each framework's model consists of."""

import os
from collections.abc import Iterator
from pathlib import Path

from opdiff.core import limits
from opdiff.core.errors import OpdiffError
from opdiff.core.files import check_size
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles
from opdiff.formats import tf_debug_dump
from opdiff.formats.checksums import checksum

_FRAMEWORKS = {
    ".onnx": "onnx",
    **dict.fromkeys((".pb", ".keras", ".h5", ".hdf5"), "tensorflow"),
    **dict.fromkeys((".prototxt", ".caffemodel"), "caffe"),
}


def framework_of(path: Path, weights: Path | None = None) -> str:
    if not path.exists():
        raise OpdiffError(Message("capture.no_model", path=path))
    if weights:
        return "caffe"
    if (path / "saved_model.pb").is_file() or recorded_step(path):
        return "tensorflow"
    if path.suffix.lower() not in _FRAMEWORKS:
        raise OpdiffError(Message("capture.unknown_model", path=path))
    return _FRAMEWORKS[path.suffix.lower()]


def recorded_step(path: Path) -> Path | None:
    """The one step that a DumpingDebugHook wrote in `path`, or in a folder of it."""
    steps = [x for x in (path, *path.glob("run_*")) if tf_debug_dump.graph_files(x)]
    if steps[1:]:
        raise OpdiffError(Message("networks.several_steps", path=path, step=min(steps)))
    return steps[0] if steps else None


def caffe_files(path: Path, weights: Path | None) -> tuple[Path, Path]:
    """The network's text and its weights, whichever of the two was named first."""
    if path.suffix.lower() == ".caffemodel":
        return weights or path.with_suffix(".prototxt"), path
    return path, weights or path.with_suffix(".caffemodel")


def model_files(framework: str, path: Path, weights: Path | None) -> ModelFiles:
    """Of a model that has just been loaded, with their checksums."""
    checksums = {str(file): checksum(str(file)) for file in parts_of(framework, path, weights)}
    if framework == "caffe":
        path, weights = caffe_files(path, weights)
    elif path.name == "saved_model.pb":
        path = path.parent
    return ModelFiles(str(path), str(weights) if weights else None, checksums)


def parts_of(framework: str, path: Path, weights: Path | None) -> list[Path]:
    """The file that was named, and those that it leads to."""
    if framework == "caffe":
        return list(caffe_files(path, weights))
    if framework == "onnx":
        return list(dict.fromkeys([path, *_external_weights(path)]))
    if path.is_dir() or path.name == "saved_model.pb":
        folder = path if path.is_dir() else path.parent
        return [folder / "saved_model.pb", *checkpoint_files(folder)]
    return [path]


def checkpoint_files(saved_model: Path) -> list[Path]:
    """Those that hold a SavedModel's variables. Its assets are never read."""
    return sorted(filter(Path.is_file, saved_model.glob("variables/variables.*")))


def check_remembered(framework: str, files: ModelFiles) -> None:
    """Refuse a remembered model that leads to a file whose checksum was not recorded.

    A reference may come from a stranger, who can state the checksums only of files that they have.
    """
    path, weights = Path(files.path), Path(files.weights) if files.weights else None
    recorded = set(map(os.path.realpath, files.checksums))
    # A file that was not recorded is not even opened to find its parts.
    is_openable = path.is_dir() or os.path.realpath(path) in recorded
    for part in parts_of(framework, path, weights) if is_openable else [path]:
        if os.path.realpath(part) not in recorded:
            raise OpdiffError(Message("networks.not_recorded", path=part))


def _external_weights(path: Path) -> Iterator[Path]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto

    from opdiff.frameworks.onnx_file import read_outline
    from opdiff.frameworks.onnx_weights import stored_tensors

    try:
        check_size(path, limits.GRAPH_BYTES)
        proto = read_outline(path)[0]
    except DecodeError:
        return  # loading the model reports it
    for tensor in stored_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield from (path.parent / x.value for x in tensor.external_data if x.key == "location")
