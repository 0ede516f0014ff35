"""The vendor's files of a whole comparison: which columns they have, and writing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from opdiff.compat import csv_file
from opdiff.compat.csv_file import Columns
from opdiff.compat.raw_codes import with_raw_codes
from opdiff.compat.runs import is_hdf5
from opdiff.core.files import publish, set_aside
from opdiff.core.options import Options
from opdiff.core.result import Comparison
from opdiff.core.run import Run
from opdiff.pairing.planning import Planned

NAME = "result_{time}.csv"
_ADVISOR = "advisor_summary.txt"


def result_table(
    result: Comparison, planned: Planned, options: Options, metrics: list[str]
) -> Callable[[], Iterator[bytes]] | None:
    """What makes the file `NAME`. Two HDF5 files have tables of their own instead."""
    if _are_hdf5(planned):
        return None
    layout = csv_columns(planned, options, metrics)
    return partial(csv_file.results, with_raw_codes(result, planned.plan), layout)


def write_others(
    result: Comparison, folder: Path, planned: Planned, options: Options, metrics: list[str]
) -> dict[str, Path]:
    files = {}
    if _are_hdf5(planned):
        from opdiff.compat import hdf5_table

        files = hdf5_table.write(result, folder, planned[:2], metrics, options.save_suspects)
    if options.advisor:
        from opdiff.compat import advisor

        files["advisor"] = publish(folder / _ADVISOR, advisor.summary(result))
    else:
        with suppress(FileNotFoundError):  # an earlier run's must not pass for this one's
            set_aside(folder / _ADVISOR)
    return files


def _are_hdf5(planned: Planned) -> bool:
    return is_hdf5(planned.actual.path) and is_hdf5(planned.reference.path)


def csv_columns(planned: Planned, options: Options, metrics: list[str]) -> Columns:
    def has_addresses(run: Run) -> bool:
        return not any(op.path.endswith(".npy") for op in run.ops)

    addresses = has_addresses(planned.actual), has_addresses(planned.reference)
    return Columns(
        metrics,
        legacy=options.columns == "legacy",
        sequence=options.select is not None or options.id_range is not None,
        overflow=(options.overflow_column or options.advisor) and addresses[0],
        addresses=addresses,
        reference_graph=planned.plan.reference_graph,
    )
