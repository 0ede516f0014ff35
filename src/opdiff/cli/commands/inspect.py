import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

import numpy as np

from opdiff.cli.console import Exit, complain, in_words, say
from opdiff.core.layouts import show
from opdiff.core.messages import Message
from opdiff.tools.inspect import Inspection, Operator, TensorRow, inspect

EXAMPLE = """\
  opdiff inspect npu_dumps --name conv1 --values 0,0,:4,:4
  opdiff inspect npu_dumps --type ScatterNdUpdate -i 1 --values    # the indices of each
  opdiff inspect model.om --type Conv2D"""

_HEADINGS = ("tensor", "dtype", "layout", "stored", "shape")
_RANGE_HEADINGS = ("min", "max", "mean", "NaN", "inf")
_VALUES_SHOWN = 1000


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a dump, a .npy file, a folder of either, or a graph")
    texts = {"-op --name": "operators whose name holds this", "--type": "operators of this type"}
    for flags, text in texts.items():
        add(*flags.split(), action="append", default=[], help=f"only {text}; * and ? are wildcards")
    for role in ("input", "output"):
        flags = f"-{role[0]} --{role}_tensor"
        add(
            *flags.split(),
            action="append",
            default=[],
            type=int,
            metavar="K",
            help=f"only {role} K",
        )
    add("--values", nargs="?", const="...", metavar="SLICE", help="print values, such as 0,:3")
    add("--full", action="store_true", help=f"print all of a slice above {_VALUES_SHOWN} values")
    add("--headers", action="store_true", help="skip minimum, maximum, mean, NaN and inf")
    add("-j", "--jobs", type=int, metavar="N", help="threads (default: one per usable core)")


def run(args: Namespace) -> Exit:
    result = inspect(
        args.path,
        names=args.name,
        types=args.type,
        inputs=args.input_tensor,
        outputs=args.output_tensor,
        values=args.values,
        measure=not args.headers,
        jobs=args.jobs,
    )
    with np.printoptions(threshold=sys.maxsize if args.full else _VALUES_SHOWN, linewidth=96):
        say("\n".join(map(in_words, _lines(result, result.model is None and not args.headers))))
    for note in result.notes:
        complain(note)
    is_damaged = any(op.damage or any(t.is_damaged for t in op.tensors) for op in result.operators)
    return Exit.INCONCLUSIVE if is_damaged else Exit.DONE


def _lines(result: Inspection, has_ranges: bool) -> Iterator[str]:
    headings = [*_HEADINGS, *(_RANGE_HEADINGS if has_ranges else ()), "from"]
    table = [[_cells(row, has_ranges) for row in op.tensors] for op in result.operators]
    columns = zip(headings, *(cells for rows in table for cells in rows), strict=True)
    widths = [max(map(len, column)) for column in columns]

    def aligned(cells: list[str]) -> str:
        return f"  {'  '.join(map(str.ljust, cells, widths))}".rstrip()

    model = "" if result.model is None else Message("cli.model", name=result.model)
    count = (
        Message("cli.one_operator")
        if result.total == 1
        else Message("cli.operators", total=result.total)
    )
    if len(table) != result.total:
        count = Message("cli.some_of", shown=len(table), count=count)
    yield Message("cli.inspected", path=result.path, model=model, count=count)
    yield aligned(headings)
    for op, rows in zip(result.operators, table, strict=True):
        yield _title(op)
        if op.damage:
            yield f"  {in_words(op.damage)}"
        for row, cells in zip(op.tensors, rows, strict=True):
            yield aligned(cells)
            if row.problem:
                yield f"    {in_words(row.problem)}"
            if row.values is not None:
                yield textwrap.indent(np.array2string(row.values), "    ")


def _title(op: Operator) -> str:
    title = f"{op.name} ({op.type})" if op.type else op.name
    if op.originals in (None, (op.name,)):
        return title
    return (
        Message("cli.compiled_from", title=title, originals=op.originals)
        if op.originals
        else Message("cli.inserted", title=title)
    )


def _cells(row: TensorRow, has_ranges: bool) -> list[str]:
    shapes = ["-" if shape is None else show(shape) for shape in (row.stored_shape, row.shape)]
    numbers: list[float | None] = [None for _ in _RANGE_HEADINGS if has_ranges]
    if values := row.range:
        numbers = [values.min, values.max, values.mean, values.nan, values.inf]
    texts = ["-" if n is None else str(n) if isinstance(n, int) else f"{n:.6g}" for n in numbers]
    label = f"{row.role} {row.slot}"
    return [label, row.dtype or "-", row.layout or "-", *shapes, *texts, row.source or ""]
