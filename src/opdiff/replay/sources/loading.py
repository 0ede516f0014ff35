"""A model's files to the back end that runs its nodes."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.core.run import ModelFiles, Run

if TYPE_CHECKING:
    from opdiff.replay.runners.network import Network
    from opdiff.replay.sources.model import Model


def load_model(reference: Run) -> tuple[Model | None, Run]:
    """The reference's model. If it cannot be had, the reference gains a note that says why.

    A model that the user named must load, unless its framework is not installed.
    """
    if (files := reference.model) is None:
        return None, reference
    from opdiff.replay.sources.model import Model

    try:
        return Model(load_network(files), reference), reference
    except OpdiffError as error:
        was_recorded = files.checksums or files.path == reference.path
        if not (was_recorded or isinstance(error.__cause__, ImportError)):
            raise
        note = Message("networks.not_replayed", path=files.path, cause=error.message)
        return None, replace(reference, model=None, notes=(*reference.notes, note))


def load_network(files: ModelFiles) -> Network:
    from opdiff.frameworks.model_files import check_remembered, framework_of, recorded_step

    path, weights = Path(files.path), Path(files.weights) if files.weights else None
    framework = framework_of(path, weights)
    if files.checksums:
        check_remembered(framework, files)
    if framework == "caffe":
        from opdiff.replay.runners.caffe_network import CaffeNetwork

        return CaffeNetwork(path, weights)
    if framework == "tensorflow":
        from opdiff.replay.runners.tensorflow_network import TensorFlowNetwork

        step = None if files.checksums else recorded_step(path)  # no capture is of a step
        return TensorFlowNetwork.of_step(step) if step else TensorFlowNetwork.load(path)
    from opdiff.frameworks.onnx_model import OnnxModel
    from opdiff.replay.runners.onnx_network import OnnxNetwork

    return OnnxNetwork(OnnxModel.load(path, is_outline=True))
