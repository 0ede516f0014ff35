"""`opdiff extract`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opdiff.core.errors import OpdiffError
from opdiff.core.files import PathLike
from opdiff.core.graph import Graph
from opdiff.core.messages import Message
from opdiff.core.options import Keywords
from opdiff.engine.workers import workers
from opdiff.pipeline.checks import checked_options
from opdiff.pipeline.comparison import compare_on
from opdiff.pipeline.sources import read_and_plan, reference_folder
from opdiff.replay.sources.loading import load_model
from opdiff.tools.reproducer import Reproducer, save_reproducer

if TYPE_CHECKING:
    from typing_extensions import Unpack


def extract(
    actual: PathLike,
    reference: PathLike | None,
    out: PathLike,
    op: str | None = None,
    *,
    graph: PathLike | Graph | None = None,
    **options: Unpack[Keywords],
) -> Reproducer:
    """Save an operator's inputs, both sides' outputs and, with a model, its ONNX subgraph.

    `op` is a compiled operator or one of its original nodes; by default, the first culprit.
    """
    chosen = checked_options(actual, reference, graph, out, options)
    with reference_folder(actual, reference, None, chosen) as source:
        if not op:
            with workers() as pool:
                result = compare_on(pool, actual, source, None, chosen)
            if not result.culprits:
                raise OpdiffError(Message("extract.no_culprit", summary=result.summary))
            op = result.tensor(result.culprits[0].tensor).op  # the culprit may lie in its gap
        planned = read_and_plan(actual, source, chosen)
        return save_reproducer(planned, op, load_model(planned.reference)[0], out)
