"""Two HDF5 files of old PyTorch dumps, with the vendor's table for them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from opdiff.compat import csv_file
from opdiff.compat.csv_file import Hdf5Row
from opdiff.compat.hdf5 import Hdf5Run
from opdiff.core.files import output_folder, publish, publish_timed
from opdiff.core.result import Comparison, TensorResult
from opdiff.core.run import Run
from opdiff.core.tensor import Tensor
from opdiff.formats.npy_writing import publish_array
from opdiff.pairing.lone_files import slots_of

_LOW_COSINE = 0.95
_SIDE_FOLDERS = ("my_dump", "gold_dump")


def write(
    result: Comparison, folder: Path, runs: Sequence[Run], metrics: list[str], save_suspects: bool
) -> dict[str, Path]:
    """`save_suspects` also lists apart, and saves, the tensors that did not clearly agree."""
    calls = list(_calls(result, runs))
    files = {"csv": publish_timed(folder, "result_{time}.csv", csv_file.calls(calls, metrics))}
    if save_suspects:
        suspects = [call for call in calls if _is_suspect(call.tensor)]
        own = output_folder(folder / f"{files['csv'].stem}_filtered")
        files["filtered"] = publish(own / "filtered_result.csv", csv_file.calls(suspects, metrics))
        for call in suspects:
            _save(call, runs, own)
    return files


def _calls(result: Comparison, runs: Sequence[Run]) -> Iterator[Hdf5Row]:
    datasets = [run.datasets if isinstance(run, Hdf5Run) else {} for run in runs]
    after_all = 1 + max(record.timestamp for record in runs[0].ops)
    for tensor in result.tensors:
        key = (tensor.op, tensor.direction or "", tensor.slot)
        ours, theirs = (side.get(key) for side in datasets)
        if record := runs[0].find(tensor.op):
            yield Hdf5Row(record.timestamp, record.type, ours, theirs, tensor)
        elif record := runs[1].find(tensor.op):
            yield Hdf5Row(after_all, "", None, f"/{record.type}/{record.timestamp}", tensor)


def _is_suspect(tensor: TensorResult) -> bool:
    cosine = tensor.stats.cosine if tensor.stats else None
    return tensor.status != "agrees" or cosine is None or cosine <= _LOW_COSINE


def _save(call: Hdf5Row, runs: Sequence[Run], folder: Path) -> None:
    name, direction, slot = call.tensor.op, call.tensor.direction, call.tensor.slot
    for run, dataset, side in zip(runs, (call.actual, call.reference), _SIDE_FOLDERS, strict=True):
        record = run.find(name)
        tensor = slots_of(record, direction).get(slot) if record and direction else None
        if dataset and isinstance(tensor, Tensor):
            *parents, last = map(_folder_name, dataset.strip("/").split("/"))
            path = output_folder(folder.joinpath(side, *parents)) / f"{last}.npy"
            publish_array(path, tensor.read())


def _folder_name(part: str) -> str:
    """HDF5 allows names, such as `..`, that would lead out of the folder."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", part)[:200]
