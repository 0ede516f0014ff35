"""Reading runs where the vendor's HDF5 files are accepted too."""

from __future__ import annotations

import os

from opdiff.core.files import PathLike
from opdiff.core.run import Run
from opdiff.formats import runs


def is_hdf5(path: PathLike | Run | None) -> bool:
    if path is None or isinstance(path, Run):
        return False
    return os.fspath(path).lower().endswith((".h5", ".hdf5")) and os.path.isfile(path)


def read_run(path: PathLike, merge_slices: bool = True) -> Run:
    if is_hdf5(path):
        from opdiff.compat import hdf5

        return hdf5.read_run(path)
    return runs.read_run(path, merge_slices)
