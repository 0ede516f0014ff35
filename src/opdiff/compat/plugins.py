"""Plug-ins written for the vendor's tool. They are code, so they load only from the -c folder."""

import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opdiff.core import layouts
from opdiff.core.dtypes import BY_NAME, Array
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import TensorInfo
from opdiff.core.layouts import Shape
from opdiff.core.messages import Message
from opdiff.core.tensor import Tensor
from opdiff.formats.dump import spelled_layout

_LOADING = threading.RLock()


class PluginError(OpdiffError):
    """A plug-in failed. That costs only the tensors that it was given."""


class Plugin(NamedTuple):
    """One function in one file, imported when first called. It pickles, to reach a cluster."""

    path: str
    function: str

    def __call__(self, *args: Any) -> Any:
        try:
            with _LOADING:
                function = _load(*self)
            return function(*args)
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise PluginError(
                Message("compat.plugin_failed", name=os.path.basename(self.path), cause=cause)
            ) from error


class Plugins(NamedTuple):
    layouts: dict[tuple[str, str], Plugin]  # convert_X_to_Y.py, by (X, Y)
    metrics: dict[str, Plugin]  # alg_X.py, by X

    def as_stated(self, tensor: Tensor, stated: TensorInfo) -> Tensor:
        """`tensor` in the original shape that it or its graph states, if a plug-in converts it."""
        shape = stated.origin_shape if tensor.origin_shape is None else tensor.origin_shape
        if shape is None:
            return tensor
        layout = tensor.origin_layout or stated.origin_layout
        return self.plain_tensor(tensor, layout, shape) or tensor

    def plain_tensor(self, tensor: Tensor, layout: str | None, shape: Shape) -> Tensor | None:
        """`tensor` as the logical `shape` in `layout`, or None if no plug-in converts it.

        The plug-in runs when the tensor is opened, and raises PluginError there if it fails.
        """
        plugin = self.layouts.get((tensor.layout, layout or "ND"))
        if plugin is None:
            return None
        fetch = partial(_logical_bytes, plugin, tensor, shape)
        return tensor._replace(
            offset=0,
            shape=shape,
            layout=layout or "ND",
            origin_shape=shape,
            origin_layout=layout,
            groups=1,
            big_endian=False,
            fortran=False,
            fetch=fetch,
        )


def find_plugins(folder: PathLike | None) -> Plugins:
    """List the plug-ins in `folder`, without running any."""
    if folder is None:
        return Plugins({}, {})
    root = Path(folder).absolute()
    converters = _listed(root / "format_convert", "convert_", "convert")
    pairs = {}
    for name, plugin in converters.items():
        source, _, target = name.partition("_to_")
        pairs[spelled_layout(source) or source, spelled_layout(target) or target] = plugin
    found = Plugins(pairs, _listed(root / "algorithm", "alg_", "compare"))
    if not (found.layouts or found.metrics):
        raise OpdiffError(Message("compat.no_plugin", folder=folder))
    return found


def _listed(folder: Path, prefix: str, function: str) -> dict[str, Plugin]:
    files = [
        file for suffix in ("pyc", "py") for file in sorted(folder.glob(f"{prefix}*.{suffix}"))
    ]
    return {file.stem.removeprefix(prefix): Plugin(str(file), function) for file in files}


@cache
def _load(path: str, function: str) -> Callable[..., Any]:
    root = str(Path(path).parents[1])
    if root not in sys.path:
        sys.path.append(root)  # for the plug-in's own imports
    name = f"{Path(path).parent.name}.{Path(path).stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader):
        raise ImportError("not a Python module")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)


def convert(plugin: Plugin, tensor: Tensor, shape: Shape, crop: bool = True) -> Array:
    """What a layout plug-in makes of `tensor`, less any padding beyond `shape`."""
    name = os.path.basename(plugin.path)
    groups = [tensor.groups] if "_to_FRACTAL_Z" in name and tensor.groups > 1 else []
    result = plugin(list(tensor.shape), list(shape), tensor.stored().ravel(), *groups)
    if not isinstance(result, np.ndarray) or result.dtype.name not in BY_NAME:
        raise PluginError(Message("compat.plugin_no_array", name=name))
    if not (crop and shape):
        return result
    if layouts.squeezed(result.shape) == layouts.squeezed(shape):
        return result.reshape(shape)
    if result.ndim != len(shape) or any(map(int.__lt__, result.shape, shape)):
        raise PluginError(
            Message(
                "compat.plugin_shape",
                name=name,
                returned=layouts.show(result.shape),
                shape=layouts.show(shape),
            )
        )
    return result[tuple(map(slice, shape))]


def _logical_bytes(plugin: Plugin, tensor: Tensor, shape: Shape) -> bytes:
    result, dtype = convert(plugin, tensor, shape or (1,)), tensor.dtype
    with np.errstate(invalid="ignore"):
        encoded = dtype.encode(result)
    is_exact = dtype.kind in ("int", "bool")
    if is_exact and not np.array_equal(dtype.decode(encoded, result.size), result.ravel()):
        name = os.path.basename(plugin.path)
        raise PluginError(Message("compat.plugin_values", name=name, dtype=dtype))
    return encoded.tobytes()
