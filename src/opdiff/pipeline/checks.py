"""What every verb of comparison checks, before it reads or writes anything."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from opdiff.core.arguments import check_choice, listed
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, check_writable
from opdiff.core.graph import Graph
from opdiff.core.messages import Message, sentences
from opdiff.core.options import TOOLCHAINS, Keywords, Options
from opdiff.diagnosis.outputs.kinds import checked_kinds
from opdiff.diagnosis.tolerance.settings import Settings


def options_of(graph: PathLike | Graph | None, keywords: Keywords) -> Options:
    for name in keywords:
        if name not in Options._fields:
            unknown = Message("checks.unknown_option", name=name)
            raise TypeError(sentences(unknown, nearest(name, Options._fields)))
    # Scripts pass an empty string for a file that they do not have.
    given: dict[str, Any] = {"graph": graph, **keywords}
    options = Options(
        **{name: x for name, x in given.items() if not (isinstance(x, str) and not x)}
    )
    check_choice("columns", options.columns, ("current", "legacy"))
    check_choice("toolchain", options.toolchain or "atc", TOOLCHAINS)
    if options.max_elements < 0:
        raise OpdiffError(Message("checks.max_elements"))
    if options.id_range is not None and len(options.id_range) != 3:
        raise OpdiffError(Message("checks.id_range"))
    return options._replace(metrics=listed(options.metrics))


def checked_options(
    actual: PathLike,
    reference: PathLike | None,
    graph: PathLike | Graph | None,
    out: PathLike | None,
    keywords: Keywords,
) -> Options:
    """A model that would silently go unused is refused."""
    options = options_of(graph, keywords)
    if out is not None:
        check_writable(out)
    is_module = hasattr(options.model, "named_modules")
    if is_module or options.step:
        if not (is_module and callable(options.step)):
            raise OpdiffError(Message("recordings.model_and_step"))
        return options
    if not (model := options.model):
        if options.weights:
            raise OpdiffError(Message("networks.weights_alone"))
        return options
    if reference and not options.use_model:
        raise OpdiffError(Message("checks.model_and_no_model"))
    from opdiff.frameworks.model_files import framework_of

    framework_of(Path(model), Path(options.weights) if options.weights else None)
    if not reference and out and Path(out).resolve().is_relative_to(Path(actual).resolve()):
        raise OpdiffError(Message("checks.out_inside_actual", out=out, actual=actual))
    return options


def settings_of(options: Options) -> Settings:
    checked_kinds(options.output_kinds)
    return Settings(
        options.precision, options.tolerance, options.min_coverage, options.output_kinds
    ).checked()


def refuse_junit(options: Options) -> None:
    if options.junit:
        raise OpdiffError(Message("checks.junit"))
