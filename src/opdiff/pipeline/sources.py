"""What the user named, to a plan: both sides read, and the reference made if there is none."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike, output_folder, vacated
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.run import ModelFiles, Run
from opdiff.engine.workers import Workers
from opdiff.formats.checksums import is_unchanged
from opdiff.formats.runs import find_runs
from opdiff.pairing.planning import Planned, plan_comparison
from opdiff.pairing.recordings import are_recordings
from opdiff.pipeline.pytorch import record_reference
from opdiff.pipeline.reading import read_sides


def read_and_plan(
    actual: PathLike | Run,
    reference: PathLike | Run | None,
    options: Options,
    pool: Workers = Workers(),  # noqa: B008
) -> Planned:
    """With no reference, or the same folder on both sides, the run is set beside itself."""
    ours, theirs, options = read_sides(actual, reference, options, pool)
    planned = _planned(ours, theirs, options)
    if reference is None or (os.path.isdir(ours.path) and os.path.samefile(ours.path, theirs.path)):
        return planned._replace(plan=replace(planned.plan, is_alone=True))
    return planned


def _planned(ours: Run, theirs: Run, options: Options) -> Planned:
    if any(record.call for run in (ours, theirs) for record in run.ops[:1]):
        from opdiff.diagnosis.screening import quiet_calls
        from opdiff.pairing.calls.planning import plan_calls
        from opdiff.pairing.ports.dumps import by_values

        if planned := plan_calls(ours, theirs, options, quiet_calls, by_values):
            return planned
    if options.name_map:
        raise OpdiffError(Message("calls.map_unused"))
    theirs = _with_model(theirs, options)
    if not options.graph:
        from opdiff.pipeline.loose_runs import under_nodes

        ours, theirs = under_nodes(ours, theirs)
    if os.path.isfile(ours.path) and os.path.isfile(theirs.path) and not options.graph:
        ours, theirs = _named_alike(ours, theirs)
    if are_recordings(ours, theirs):
        from opdiff.pairing.ports.planning import plan_recordings

        return plan_recordings(ours, theirs, options)
    if theirs.model and not (theirs.graph or theirs.is_device):
        from opdiff.replay.sources.dataflow import with_model_dataflow

        theirs = with_model_dataflow(theirs)
    if not options.plugins:
        return plan_comparison(ours, theirs, options)
    from opdiff.compat.plugins import find_plugins

    return plan_comparison(ours, theirs, options, find_plugins(options.plugins).as_stated)


def _with_model(reference: Run, options: Options) -> Run:
    """The reference with the model to replay: the one given, or else its own if unchanged."""
    if not options.use_model or options.step:
        return replace(reference, model=None)
    if options.model:
        weights = os.fspath(options.weights) if options.weights else None
        return replace(reference, model=ModelFiles(os.fspath(options.model), weights))
    for path, recorded in reference.model.checksums.items() if reference.model else ():
        if not os.path.isfile(path):
            note = Message("sources.model_gone", path=path)
        elif not is_unchanged(path, recorded):
            note = Message("sources.model_changed", path=path)
        else:
            continue
        return replace(reference, model=None, notes=(*reference.notes, note))
    return reference


def _named_alike(actual: Run, reference: Run) -> tuple[Run, Run]:
    """Two files, whose names for things need not be the same."""
    from opdiff.compat import hdf5_calls
    from opdiff.compat.hdf5 import Hdf5Run
    from opdiff.pairing import lone_files

    if isinstance(actual, Hdf5Run) and isinstance(reference, Hdf5Run):
        return actual, hdf5_calls.as_twins(actual, reference)
    if len(actual.ops) == len(reference.ops) == 1:
        return lone_files.as_twins(actual, reference)
    return actual, reference


@contextmanager
def reference_folder(
    actual: PathLike | Run, reference: PathLike | None, out: PathLike | None, options: Options
) -> Iterator[PathLike]:
    """`reference`, or a capture of the model on the device's inputs, which `out` keeps."""
    if reference:
        yield reference
        return
    if options.model is None:
        raise OpdiffError(Message("sources.no_reference"))
    import tempfile

    from opdiff.tools.capture import capture

    with tempfile.TemporaryDirectory(prefix="opdiff-") as scratch:
        folder = vacated(output_folder(out or scratch) / "reference_capture")
        if options.step:
            record_reference(actual, folder, options)
        else:
            model, graph, weights = options.model, options.graph, options.weights
            capture(model, folder, inputs_from=actual, graph=graph, weights=weights)
        yield folder


def holds_several_runs(root: PathLike) -> bool:
    return os.path.isdir(root) and len(find_runs(root, most=2)) > 1
