"""`opdiff compare -map`: which file answers which, from names and headers alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opdiff.compat.mapping import Pairs, list_pairs, side_of
from opdiff.core.files import PathLike
from opdiff.core.options import Keywords
from opdiff.pipeline.checks import checked_options, refuse_junit
from opdiff.pipeline.sources import read_and_plan

if TYPE_CHECKING:
    from typing_extensions import Unpack


def map_tensors(
    actual: PathLike,
    reference: PathLike | None = None,
    graph: PathLike | None = None,
    out: PathLike | None = None,
    **options: Unpack[Keywords],
) -> Pairs:
    """Every operator, with each dumped tensor's file and its reference's. No values are read."""
    settled = checked_options(actual, reference, graph, out, options)
    refuse_junit(settled)
    settled = settled._replace(max_elements=0, use_model=False)
    planned = read_and_plan(side_of(actual, True), side_of(reference, False), settled)
    return list_pairs(planned, settled, out)
