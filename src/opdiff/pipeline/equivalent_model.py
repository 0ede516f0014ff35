"""For `compare`, which has no device: the model with an equivalent graph for each wrong node."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opdiff.core.files import vacated
from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, Finding
from opdiff.core.run import Run
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.remedies.advice import CAUSES
from opdiff.report.earlier import has_mark

FILE = "equivalent.onnx"
_MARK = "Changed by opdiff, and not confirmed on a device."  # it starts the model's description
_MISREAD = ("resize_mode", "gelu_form", "epsilon")
_MOST_CULPRITS = 8


def with_equivalent_model(
    result: Comparison, reference: Run, folder: Path
) -> tuple[Comparison, dict[str, Path]]:
    """The result, whose advice names the file; and that file, if there is one."""
    path, files = folder / FILE, reference.model
    if files and Path(files.path).resolve() == path.resolve():
        return result, {}  # the user is now testing that very file
    wanted = [each for each in result.culprits if _may_be_avoided(each)][:_MOST_CULPRITS]
    if not (advice := _written(wanted, reference, path) if wanted else {}):
        if has_mark(path, _MARK.encode()):  # an earlier run's must not pass for this one's
            vacated(path)
        return result, {}
    culprits = tuple(
        replace(x, remedy=replace(x.remedy, advice=sentences(x.remedy.advice, advice.get(x.op))))
        for x in result.culprits
    )
    return result.changed(culprits=culprits), {FILE: path}


def _may_be_avoided(culprit: Finding) -> bool:
    """One node is to blame, and no build option is known to mend it."""
    if culprit.span or culprit.originals[1:]:
        return False
    if culprit.cause in PRECISION_CAUSES:
        return not culprit.remedy.flag
    return CAUSES[culprit.cause] == "kernel" or culprit.cause in _MISREAD


def _written(culprits: list[Finding], reference: Run, path: Path) -> dict[str, str]:
    """What to say of each culprit that has a graph."""
    from opdiff.frameworks.model_files import framework_of

    if not ((files := reference.model) and Path(files.path).is_file()):
        return {}
    if framework_of(Path(files.path), Path(files.weights) if files.weights else None) != "onnx":
        return {}
    from opdiff.frameworks.onnx_saving import publish_model
    from opdiff.remedies.equivalents import rewriting
    from opdiff.remedies.equivalents.specimen import Specimen
    from opdiff.replay.runners.onnx_network import OnnxNetwork
    from opdiff.replay.sources.loading import load_model

    model, _ = load_model(reference)
    if not (model and isinstance(network := model.network, OnnxNetwork)):
        return {}
    specimen = Specimen(network.outline, lambda x: y.read() if (y := model.reference(x)) else None)
    found: dict[str, rewriting.Rewrite] = {}
    for culprit in culprits:
        if node := model.node(next(iter(culprit.originals), culprit.op)):
            is_range = culprit.cause in PRECISION_CAUSES
            table = rewriting.FOR_RANGES if is_range else rewriting.WITHOUT_TRIAL
            taken = {name for each in found.values() for name in each.replaced}
            graphs = rewriting.equivalents(specimen, node.name, table)
            if graph := next((x for x in graphs if taken.isdisjoint(x.replaced)), None):
                found[culprit.op] = graph
    if found:
        proto = rewriting.rewritten(network.model, found.values()).proto
        proto.doc_string = f"{_MARK} {proto.doc_string}".strip()
        publish_model(proto, path)
    unconfirmed = Message("equivalent.unconfirmed", file=FILE)
    return {op: sentences(graph.words, unconfirmed) for op, graph in found.items()}
