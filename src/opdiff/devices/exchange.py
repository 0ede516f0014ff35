"""Arrays on their way to and from a child process, as .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opdiff.core.dtypes import Array


def without_objects(array: Array) -> Array:
    """ONNX's strings are Python objects, which NumPy could save only by pickling."""
    return array.astype(str) if array.dtype.kind == "O" else array


def save_arrays(path: Path | str, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, which cannot take a tensor that is named `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, without_objects(array), allow_pickle=False)


def load_arrays(path: Path | str) -> dict[str, Array]:
    """As `numpy.load`, which gives the tensor `a` when it is asked for one named `a.npy`."""
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
    return arrays
