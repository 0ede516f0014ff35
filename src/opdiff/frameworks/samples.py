"""Inputs that are folders: one file for each sample."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.formats.tree import list_folder, numeric_order
from opdiff.frameworks.inputs import TENSOR_SUFFIXES, Given


class Sample(NamedTuple):
    name: str  # of its file; empty where no input is a folder
    inputs: Given


def samples_of(given: Given | None) -> list[Sample]:
    """In the order of their names, with numbers by value. A lone file serves every sample."""
    given = {} if given is None else given
    kinds = (str, os.PathLike, np.ndarray)
    if not (isinstance(given, Mapping) and all(isinstance(x, kinds) for x in given.values())):
        raise OpdiffError(Message("samples.not_by_name"))
    paths = {name: Path(x) for name, x in given.items() if not isinstance(x, np.ndarray)}
    listed = {name: _files(path) for name, path in paths.items() if path.is_dir()}
    if not listed:
        return [Sample("", given)]
    if len(set(map(len, listed.values()))) > 1:
        counts = [f"{paths[name]} ({len(files)})" for name, files in listed.items()]
        raise OpdiffError(Message("samples.unequal", counts=counts))
    return [
        Sample(files[0].name, {**given, **dict(zip(listed, files, strict=True))})
        for files in zip(*listed.values(), strict=True)
    ]


def _files(folder: Path) -> list[Path]:
    files = [folder / name for name in list_folder(str(folder))[0] if not name.startswith(".")]
    files = [each for each in files if each.suffix.lower() in TENSOR_SUFFIXES]
    if not files:
        raise OpdiffError(Message("samples.empty", path=folder))
    return sorted(files, key=lambda each: (numeric_order(each.name.lower()), each.name))
