"""`opdiff file_compare`: two single tensors. Scripts call it in loops, so it imports little."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from opdiff.compat import columns
from opdiff.core.elements import TensorComparison
from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, publish_timed
from opdiff.core.messages import Message
from opdiff.core.run import OpRecord
from opdiff.core.tensor import Tensor, Unreadable
from opdiff.diagnosis.outputs.judge import Output, judge_output
from opdiff.diagnosis.tolerance.bits import shown_precision
from opdiff.diagnosis.tolerance.settings import Settings
from opdiff.formats.runs import read_records
from opdiff.metrics.measure import measure
from opdiff.pairing import lone_files, shapes
from opdiff.pairing.lone_files import Which
from opdiff.pairing.loose_files import with_shapes
from opdiff.pairing.plan import Unpaired

if TYPE_CHECKING:
    from opdiff.core.result import Verdict


def file_compare(
    actual: PathLike,
    reference: PathLike,
    out: PathLike | None = None,
    *,
    input: int | None = None,
    output: int | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
) -> TensorComparison:
    """Compare two files of a tensor each. `input` or `output` chooses among several in one."""
    settings = Settings(precision, tolerance).checked()
    wanted = lone_files.which_tensor(input, output)
    records = _records(read_records(actual), read_records(reference), output)
    records, how = with_shapes(*records, wanted)
    which = lone_files.choose(*records, wanted)
    ours = _tensor(records[0], which)
    theirs = _tensor(records[1], lone_files.choose(records[1], records[0], wanted, like=which))
    try:
        view, other, remark = shapes.align(ours, (), theirs)
    except Unpaired as why:
        raise OpdiffError(
            Message(
                "single_op.files_unpaired", actual=actual, reference=reference, reason=why.reason
            )
        ) from None
    stats = measure(view, other)
    allowed = settings.tolerances()[shown_precision(view, other, stats, infer=precision is None)]
    named = Output([record.name for record in records])
    divergence = judge_output([(view, other)], allowed, named, stats=stats).spoiled
    verdict: Verdict = "diverge" if divergence else "agree"
    if stats.is_void:
        verdict, remark = "inconclusive", Message("judge.only_nan")
    is_dump = len(lone_files.held(records[0])) > 1
    name = f"{records[0].name}:{which[0]}:{which[1]}" if is_dump else records[0].name
    result = TensorComparison(
        verdict, divergence or remark or how, name, view.shape, stats.unpacked()
    )
    if out is None:
        return result
    listing = columns.listing(stats, columns.FILE_METRICS)
    path = publish_timed(output_folder(out), "file_result_{time}.txt", listing)
    return replace(result, files={"txt": str(path)})


def _records(
    ours: Sequence[OpRecord], theirs: Sequence[OpRecord], output: int | None
) -> tuple[OpRecord, OpRecord]:
    """Of a file of several named tensors: the other file's namesake, or else number `output`."""

    def chosen(records: Sequence[OpRecord], others: Sequence[OpRecord]) -> OpRecord:
        if not records[1:]:
            return records[0]
        if not others[1:] and (named := [x for x in records if x.name == others[0].name]):
            return named[0]
        if output is None or not 0 <= output < len(records):
            names = [record.name for record in records]
            raise OpdiffError(Message("loose.choose", path=records[0].path, names=names))
        return records[output]

    first = chosen(ours, theirs)
    return first, chosen(theirs, [first])


def _tensor(record: OpRecord, which: Which) -> Tensor:
    tensor = lone_files.slots_of(record, which[0])[which[1]]
    if isinstance(tensor, Unreadable):
        raise OpdiffError(tensor.reason)
    return tensor
