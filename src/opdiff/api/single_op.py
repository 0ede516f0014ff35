"""`opdiff compare -op`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opdiff.core.elements import ElementComparison
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.messages import Message
from opdiff.core.options import Keywords
from opdiff.pairing.lone_files import which_tensor
from opdiff.pipeline.checks import checked_options, refuse_junit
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
        raise OpdiffError(Message("single_op.top", most_top=_MOST_TOP))
    if not 1 <= max_lines <= MAX_LINES:
        raise OpdiffError(Message("single_op.max_lines", max_lines=MAX_LINES))
    which = which_tensor(input, output) or ("output", 0)
    settled = checked_options(actual, reference, graph, out, options)
    refuse_junit(settled)
    if settled.select is not None or settled.id_range is not None:
        raise OpdiffError(Message("checks.op_alone"))
    settled = settled._replace(max_elements=0)  # its coordinates need the whole tensor
    with reference_folder(actual, reference, out, settled) as source:
        planned, lines = read_and_plan(actual, source, settled), max_lines if details else 0
        return compare_tensor(planned, op, which, out, settled, top, lines, jobs)
