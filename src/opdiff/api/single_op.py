"""`opdiff compare -op`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opdiff.core.elements import ElementComparison
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.options import Keywords, options_of
from opdiff.pairing.lone_files import which_tensor
from opdiff.pipeline.single_op import compare_tensor
from opdiff.pipeline.sources import read_and_plan, reference_folder

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_LINES = 1_000_000
_MOST_TOP = 10_000


def compare_op(
    actual: PathLike,
    reference: PathLike | None,
    op: str,
    graph: PathLike | None = None,
    out: PathLike | None = None,
    *,
    input: int | None = None,
    output: int | None = None,
    top: int = 20,
    max_lines: int = MAX_LINES,
    details: bool = True,
    jobs: int | None = None,
    **options: Unpack[Keywords],
) -> ElementComparison:
    """Compare one tensor of the operator `op`, by default its output 0, element by element.

    Files are written only if `out` is given. `options` are the fields of `opdiff.Options`.
    """
    if not 1 <= top <= _MOST_TOP:
        raise OpdiffError(f"The number of worst elements (-n) must be from 1 to {_MOST_TOP:,}.")
    if not 1 <= max_lines <= MAX_LINES:
        raise OpdiffError(f"The rows of a detail file (-ml) must be from 1 to {MAX_LINES:,}.")
    which = which_tensor(input, output) or ("output", 0)
    # Its coordinates need the whole tensor, and the operator is already chosen.
    settled = options_of(graph, options)._replace(max_elements=0, select=None, id_range=None)
    with reference_folder(actual, reference, out, settled) as source:
        planned, lines = read_and_plan(actual, source, settled), max_lines if details else 0
        return compare_tensor(planned, op, which, out, settled, top, lines, jobs)
