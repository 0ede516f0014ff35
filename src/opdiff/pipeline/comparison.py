"""One run against its reference: read, pair, measure, diagnose, report."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from opdiff.compat import columns
from opdiff.core.files import PathLike, output_folder
from opdiff.core.messages import Message
from opdiff.core.options import Options
from opdiff.core.result import Comparison, Moment
from opdiff.core.run import Run
from opdiff.diagnosis.plots import with_plots
from opdiff.engine.workers import Progress, Workers
from opdiff.pairing.planning import Planned
from opdiff.pairing.summarised import measure_any
from opdiff.pipeline.checks import settings_of
from opdiff.pipeline.confirming import build_of
from opdiff.pipeline.diagnosing import diagnose
from opdiff.pipeline.equivalent_model import with_equivalent_model
from opdiff.pipeline.ports import with_port_findings
from opdiff.pipeline.pytorch import replaying
from opdiff.pipeline.reports import write_reports
from opdiff.pipeline.sources import read_and_plan, reference_folder
from opdiff.replay.sources.loading import load_model
from opdiff.report import writing


def compare_on(
    pool: Workers,
    actual: PathLike | Run,
    reference: PathLike | None,
    out: PathLike | None,
    options: Options,
    progress: Progress | None = None,
    moment: Moment | None = None,
    is_brief: bool = False,
) -> Comparison:
    """Compare one run with its reference, and write the reports to `out`.

    `moment` is the run's place in a series. If `is_brief`, a run that agrees writes only its
    report.json.
    """
    settings_of(options)  # refused before anything is read
    plugins = {}
    if options.plugins:
        from opdiff.compat.plugins import find_plugins

        plugins = find_plugins(options.plugins).metrics
    usual = columns.LEGACY_METRICS if options.columns == "legacy" else tuple(columns.METRICS)
    metrics, unknown = columns.choose(options.metrics, usual, plugins)
    folder = None if out is None else output_folder(out)
    is_alone = not (reference or options.model)
    with nullcontext() if is_alone else reference_folder(actual, reference, out, options) as source:
        planned = read_and_plan(actual, source, options, pool)
        result = diagnosed(planned, options, pool, progress)
        result, models = with_plots(result, planned.plan), dict[str, Path]()
        if folder and not moment:  # a series would write one for each step
            result, models = with_equivalent_model(result, planned.reference, folder)
        if custom := {name: plugins[name] for name in metrics if name in plugins}:
            from opdiff.compat.custom_metrics import with_custom_metrics

            arguments = options.metric_options or {}
            result = with_custom_metrics(result, planned.plan, custom, arguments, pool)
    notes = [Message("compat.no_column", word=word) for word in unknown]
    result = result.changed(notes=(*result.notes, *notes), moment=moment)
    files = {}
    if folder is not None and is_brief and result.verdict == "agree":
        files = {"json": writing.write_json(result, folder)}
    elif folder is not None:
        files = write_reports(result, folder, planned, options, metrics, pool)
    return writing.finished(result, files | models, options)


def reported(
    result: Comparison, planned: Planned, folder: Path | None, options: Options, pool: Workers
) -> Comparison:
    """A diagnosed run with its plots, and with the usual reports if there is a `folder`."""
    result, metrics = with_plots(result, planned.plan), list(columns.METRICS)
    files = write_reports(result, folder, planned, options, metrics, pool) if folder else {}
    return writing.finished(result, files, options)


def diagnosed(
    planned: Planned,
    options: Options,
    pool: Workers,
    progress: Progress | None = None,
    with_trials: bool = True,
) -> Comparison:
    """The one judgement of a run, whichever command asks. Trials confirm its remedies."""
    outcomes = measure_any(planned.plan.rows, pool, progress)
    # Diagnosis reads little, and needs the whole plan, so it stays on this machine.
    local = Workers() if pool.is_remote else pool
    model, reference = load_model(planned.reference)
    runs = (planned.actual, reference)
    notes = reference.notes[len(planned.reference.notes) :]  # why there is no model
    plan = replace(planned.plan, notes=(*planned.plan.notes, *notes))
    build = build_of(options.toolchain, model if with_trials else None)
    with replaying(planned, options) as recorded:
        settings, is_selected = settings_of(options), bool(options.select or options.id_range)
        found = diagnose(plan, outcomes, runs, settings, model, local, build, recorded, is_selected)
    return with_port_findings(found, planned)
