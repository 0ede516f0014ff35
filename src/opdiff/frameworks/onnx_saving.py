"""Handing a model to the user. This module imports onnx."""

import copy
import tempfile
from pathlib import Path

from onnx import ModelProto

from opdiff.core.files import publishing
from opdiff.frameworks.onnx_cuts import save_model


def publish_model(proto: ModelProto, path: Path) -> Path:
    """A large model's weights go beside it. A different file of either name is kept."""
    with tempfile.TemporaryDirectory(prefix=".opdiff-", dir=path.parent) as scratch:
        save_model(copy.deepcopy(proto), Path(scratch, path.name))  # which may take its weights
        for file in Path(scratch).iterdir():
            with publishing(path.with_name(file.name)) as draft:
                file.chmod(draft.stat().st_mode)
                file.replace(draft)
    return path
