"""The files that each framework's model consists of."""

from collections.abc import Iterator
from pathlib import Path

from opdiff.core.run import ModelFiles
from opdiff.formats.checksums import checksum


def model_files(framework: str, path: Path, weights: Path | None) -> ModelFiles:
    """Of a model that has just been loaded, with their checksums."""
    if framework == "caffe":
        if path.suffix.lower() == ".caffemodel":
            path, weights = weights or path.with_suffix(".prototxt"), path
        files = [path, weights := weights or path.with_suffix(".caffemodel")]
    elif framework == "onnx":
        files = [path, *_external_weights(path)]
    elif path.is_dir() or path.name == "saved_model.pb":
        path = path if path.is_dir() else path.parent
        parts = [*path.glob("variables/**/*"), *path.glob("assets/**/*")]
        files = [path / "saved_model.pb", *sorted(filter(Path.is_file, parts))]
    else:
        files = [path]
    checksums = {str(file): checksum(str(file)) for file in dict.fromkeys(files)}
    return ModelFiles(str(path), str(weights) if weights else None, checksums)


def _external_weights(path: Path) -> Iterator[Path]:
    from onnx import ModelProto, TensorProto

    from opdiff.frameworks.onnx_weights import stored_tensors

    for tensor in stored_tensors(ModelProto.FromString(path.read_bytes()).graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield from (path.parent / x.value for x in tensor.external_data if x.key == "location")
