"""Writing .npy files, whole or piece by piece."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from opdiff.core.dtypes import Array, DType
from opdiff.core.files import publishing
from opdiff.core.layouts import Shape


def publish_array(path: Path, values: Array) -> None:
    with publishing(path) as draft, draft.open("wb") as file:
        np.save(file, values, allow_pickle=False)


def write_header(file: BinaryIO, dtype: DType, shape: Shape) -> None:
    """For decoded values, which must follow in logical order."""
    header = {"descr": np.dtype(dtype.decoded).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
