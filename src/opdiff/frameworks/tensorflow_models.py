"""TensorFlow's three kinds of model file, each loaded as one frozen graph."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import limits
from opdiff.core.dtypes import Array
from opdiff.core.errors import OpdiffError, import_extra
from opdiff.core.files import check_size
from opdiff.core.messages import Message
from opdiff.formats import tf_nodes
from opdiff.frameworks.inputs import Input
from opdiff.frameworks.model_files import checkpoint_files
from opdiff.frameworks.tensorflow_safety import disarm


class Frozen(NamedTuple):
    graph_def: Any
    results: list[str]  # tensor names; empty where the file does not say


def tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return import_extra("tensorflow", "tensorflow")


def load(path: Path) -> Frozen:
    tensorflow()
    if path.name == "saved_model.pb":
        path = path.parent
    is_keras = path.suffix.lower() in (".keras", ".h5", ".hdf5")
    try:
        return (_saved_model if path.is_dir() else _keras if is_keras else _frozen)(path)
    except (OpdiffError, MemoryError):
        raise
    except Exception as error:  # TensorFlow's and Keras's errors share no narrower base
        raise OpdiffError(
            Message("frameworks.tensorflow_cannot_load", path=path, error=summary(error))
        ) from error


def step_graph(files: Iterable[str]) -> Any:
    """The graph of a recorded step. It is not disarmed, so run only disarmed parts of it."""
    from google.protobuf.message import DecodeError

    v1 = tensorflow().compat.v1
    graph_def = v1.GraphDef()
    for file in files:
        try:
            graph_def.MergeFromString(v1.Event.FromString(Path(file).read_bytes()).graph_def)
        except DecodeError as error:
            raise failure(Path(file), error) from error
    for node in graph_def.node:
        if node.op.startswith("_Mkl"):
            node.op = tf_nodes.plain_type(node.op)
    return graph_def


def plain_session(graph: Any) -> Any:
    """On the CPU, and with nothing folded or fused."""
    v1 = tensorflow().compat.v1
    config = v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


def declared(placeholder: Any) -> Input:
    tf, attr = tensorflow(), placeholder.attr
    stated = tf.TensorShape(attr["shape"].shape if "shape" in attr else None)
    extents = None if stated.rank is None else stated.as_list()
    shape = None if extents is None else tuple("?" if n is None else n for n in extents)
    return Input(placeholder.name, np.dtype(tf.as_dtype(attr["dtype"].type).as_numpy_dtype), shape)


def constant(node: Any, path: Path) -> Array:
    try:
        return np.asarray(tensorflow().make_ndarray(node.attr["value"].tensor))
    except (ValueError, TypeError, LookupError) as error:
        raise OpdiffError(
            Message("frameworks.damaged_constant", path=path, name=node.name, error=error)
        ) from error


def failure(path: Path, error: Exception, node: str | None = None) -> OpdiffError:
    said = Message("networks.at_node", name=node, error=summary(error)) if node else summary(error)
    return OpdiffError(Message("frameworks.tensorflow_fails", path=path, error=said))


def summary(error: Exception) -> str:
    """TensorFlow's message, without the Python stack that it quotes."""
    if error.args and isinstance(error.args[0], Message):
        return error.args[0]
    lines = str(getattr(error, "message", error)).partition("Original stack trace")[0].split("\n")
    said = (line.strip() for line in lines if line.strip() and not line.startswith("    File "))
    return " ".join(said)[:600]


def _frozen(path: Path) -> Frozen:
    check_size(path, limits.MESSAGE_BYTES)
    graph_def = tensorflow().compat.v1.GraphDef.FromString(path.read_bytes())
    if not graph_def.node:
        raise ValueError(Message("frameworks.no_graph"))
    if variables := [n.name for n in graph_def.node if n.op.startswith(("Variable", "VarHandle"))]:
        raise OpdiffError(Message("frameworks.not_frozen", path=path, name=variables[0]))
    disarm(graph_def, path)
    return Frozen(graph_def, [])


def _saved_model(path: Path) -> Frozen:
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    check_size(path / "saved_model.pb", limits.MESSAGE_BYTES)
    saved = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    # Loading already runs parts of the graph, so what is loaded is a disarmed copy.
    with tempfile.TemporaryDirectory() as copy:
        (variables := Path(copy, "variables")).mkdir()
        for file in checkpoint_files(path):
            shutil.copyfile(file, variables / file.name)
        for meta_graph in saved.meta_graphs:
            disarm(meta_graph.graph_def, path, variables / "variables")
        Path(copy, "saved_model.pb").write_bytes(saved.SerializeToString())
        tags = ["serve"] if len(saved.meta_graphs) > 1 else None
        loaded = tensorflow().saved_model.load(copy, tags)
        signatures = dict(loaded.signatures)
        if "serving_default" not in signatures and len(signatures) != 1:
            raise OpdiffError(
                Message("frameworks.no_default_signature", path=path, count=len(signatures))
            )
        return _freeze(signatures.get("serving_default") or signatures.popitem()[1])


def _keras(path: Path) -> Frozen:
    tf, keras = tensorflow(), import_extra("keras", "tensorflow")
    model = keras.saving.load_model(path, compile=False, safe_mode=True)
    specs = [tf.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs]
    structure = getattr(model, "input", None) if len(specs) > 1 else specs[0]

    def infer(*inputs: Any) -> Any:
        return model(tf.nest.pack_sequence_as(structure, inputs), training=False)

    frozen = _freeze(tf.function(infer, autograph=False).get_concrete_function(*specs))
    disarm(frozen.graph_def, path)
    return frozen


def _freeze(function: Any) -> Frozen:
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    return Frozen(frozen.graph.as_graph_def(), [tensor.name for tensor in frozen.outputs])
