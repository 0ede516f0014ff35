"""What a device showed, diagnosed as `compare` diagnoses any run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.result import REPLAYED, Comparison, Remedy
from opdiff.core.run import Run
from opdiff.devices.protocol import Arrays, DeviceDumps
from opdiff.engine.workers import Workers
from opdiff.formats.recording import recording
from opdiff.pairing.planning import Planned
from opdiff.pipeline.comparison import diagnosed
from opdiff.pipeline.on_device.judging import as_declared
from opdiff.pipeline.on_device.ranks import with_exact_ranks
from opdiff.pipeline.on_device.still_fused import formulas_of
from opdiff.pipeline.on_device.subject import CapturedValues
from opdiff.pipeline.sources import read_and_plan


class Diagnosed(NamedTuple):
    result: Comparison
    planned: Planned  # which the reports read

    def changed(self, **changes: Any) -> Diagnosed:
        return self._replace(result=self.result.changed(**changes))


def of_dumps(
    dumps: DeviceDumps, reference: CapturedValues, options: Options, pool: Workers
) -> Diagnosed:
    """Dumps show their own precision."""
    options = options._replace(graph=dumps.graph, quant_rules=dumps.quant_rules, precision=None)
    return _compared(dumps.folder, reference, options, pool)


def of_values(
    values: Arrays, folder: Path, reference: CapturedValues, options: Options, pool: Workers
) -> Diagnosed:
    """Save tensors that the device returned in `folder`, under the reference's names."""
    model = reference.model
    values = {
        name: as_declared(array, like.dtype.name) if (like := reference.tensor(name)) else array
        for name, array in values.items()
    }
    with recording(folder, "onnx", Path(model.path).name) as written, written.writing_behind():
        for name, array in reference.inputs.items():
            written.add_arrays(model.input_name(name), "Data", {0: array})
        for node in model.nodes:
            if known := {slot: values[x] for slot, x in enumerate(node.output) if x in values}:
                written.add_arrays(node.name, node.op_type, known)
    found = _compared(folder, reference, options, pool)
    found = _as_fused(found, reference, options, pool) or found
    # The usual advice is to dump them, which the user of `run` cannot do.
    seen, unseen = {x.op for x in found.planned.plan.rows if x.actual}, Message("run.unseen")
    groups = found.result.to_check
    return found.changed(
        to_check=tuple(
            replace(x, remedy=Remedy(unseen)) if seen.isdisjoint(x.ops) else x for x in groups
        )
    )


def _as_fused(
    found: Diagnosed, reference: CapturedValues, options: Options, pool: Workers
) -> Diagnosed | None:
    """The diagnosis of a run with right outputs, if each culprit is sound as a formula's last step.

    A fused GELU does not read the Erf that was returned. Its own erf has other roundings.
    """
    result, actual = found.result, found.planned.actual
    blamed = {each.op for each in result.culprits}
    if not blamed or not (inner := formulas_of(blamed, reference) - blamed):
        return None
    outputs = {f"{port.op}:output:{port.slot}" for port in found.planned.plan.outputs}
    if any(x.status != "agrees" for x in result.tensor_table if x.name in outputs):
        return None
    ops = [record for record in actual.ops if record.name not in inner]
    fused = _compared(replace(actual, ops=ops), reference, options, pool)
    cleared = {x.name for x in fused.result.op_table if x.check == "sound" and x.basis in REPLAYED}
    if fused.result.verdict != "agree" or not blamed <= cleared:
        return None
    note = Message("still_fused.note", nodes=sorted(blamed))
    return fused.changed(notes=(*fused.result.notes, note))


def _compared(
    actual: Path | Run, reference: CapturedValues, options: Options, pool: Workers
) -> Diagnosed:
    planned = read_and_plan(actual, reference.run, options, pool)
    if not planned.actual.is_device:
        planned = planned._replace(plan=with_exact_ranks(planned.plan))
    # The emulator stands for Ascend, and can confirm no remedy for another device.
    result = diagnosed(planned, options, pool, with_trials=bool(options.toolchain))
    return Diagnosed(result, planned)
