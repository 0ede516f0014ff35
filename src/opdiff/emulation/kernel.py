"""What the emulator's compiler makes of a model's nodes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from onnx import NodeProto

# Which layouts an operator takes. "any" works in whichever its first input has.
Layouts = Literal["plain", "any", "image", "convolution", "matrix"]
Forms = tuple[tuple[str, str], ...]  # a layout and its axes: for the result, then for each input


class Lowered(NamedTuple):
    """A node as an Ascend IR operator."""

    type: str
    attrs: Mapping[str, Any]
    layouts: Layouts = "plain"
    inputs: Sequence[str] | None = None  # None: the node's own
    forms: Forms = ()


class Kernel(NamedTuple):
    """One compiled operator, before dtypes and layouts are chosen."""

    name: str
    type: str
    originals: tuple[NodeProto, ...]
    body: tuple[NodeProto, ...]  # what it computes. Constants outside `inputs` are attributes
    inputs: tuple[str, ...]
    attrs: Mapping[str, Any]
    layouts: Layouts = "plain"
    passes: tuple[str, ...] = ()  # the graph fusions that made it
    ub_pass: str = ""  # the fusion in the buffer that came after them
    forms: Forms = ()  # where `layouts` does not say enough

    @property
    def outputs(self) -> list[str]:
        return [name for name in (self.body or self.originals)[-1].output if name]


def kernel_of(name: str, lowered: Lowered, nodes: Sequence[NodeProto]) -> Kernel:
    inputs = filter(None, nodes[-1].input) if lowered.inputs is None else lowered.inputs
    body = tuple(nodes)
    kind, attrs, layouts, _, forms = lowered
    return Kernel(name, kind, body, body, tuple(inputs), attrs, layouts, forms=forms)
