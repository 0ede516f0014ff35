"""For `compare`, which has no device: the model with an equivalent graph for each wrong node."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opdiff.core.messages import Message, sentences
from opdiff.core.result import Comparison, Finding
from opdiff.core.run import Run
from opdiff.diagnosis.culprits import PRECISION_CAUSES
from opdiff.remedies.advice import CAUSES

FILE = "equivalent.onnx"
_MISREAD = ("resize_mode", "gelu_form", "epsilon")
_MOST_CULPRITS = 8


def with_equivalent_model(
    result: Comparison, reference: Run, folder: Path
) -> tuple[Comparison, dict[str, Path]]:
    """The result, whose advice names the file; and that file, if there is one."""
    wanted = [each for each in result.culprits if _may_be_avoided(each)][:_MOST_CULPRITS]
    if not (wanted and (files := reference.model)):
        return result, {}
    from opdiff.frameworks.model_files import framework_of

    path, weights = Path(files.path), Path(files.weights) if files.weights else None
    is_usable = path.is_file() and path.resolve() != (folder / FILE).resolve()
    if not is_usable or framework_of(path, weights) != "onnx":
        return result, {}
    advice = _written(wanted, reference, folder / FILE)
    culprits = tuple(
        replace(x, remedy=replace(x.remedy, advice=sentences(x.remedy.advice, advice.get(x.op))))
        for x in result.culprits
    )
    return result.changed(culprits=culprits), {FILE: folder / FILE} if advice else {}


def _may_be_avoided(culprit: Finding) -> bool:
    """One node is to blame, and no build option is known to mend it."""
    if culprit.span or culprit.originals[1:]:
        return False
    if culprit.cause in PRECISION_CAUSES:
        return not culprit.remedy.flag
    return CAUSES[culprit.cause] == "kernel" or culprit.cause in _MISREAD


def _written(culprits: list[Finding], reference: Run, path: Path) -> dict[str, str]:
    """What to say of each culprit that has a graph."""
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
        publish_model(rewriting.rewritten(network.model, found.values()).proto, path)
    unconfirmed = Message("equivalent.unconfirmed", file=FILE)
    return {op: sentences(graph.words, unconfirmed) for op, graph in found.items()}
