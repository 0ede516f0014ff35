"""An operator's constant inputs, from the compiled model's own file."""

from __future__ import annotations

from opdiff.core.graph import Graph, Op, TensorInfo
from opdiff.core.tensor import Tensor
from opdiff.core.view import View
from opdiff.pairing.shapes import logical_view


def weight(graph: Graph, op: Op, slot: int) -> View | None:
    """Input `slot` of `op` in its logical shape, if the graph holds it. No bytes are read yet."""
    producer = graph.ops.get(op.inputs[slot].op) if slot < len(op.inputs) else None
    if producer is None or (tensor := producer.value) is None:
        return None
    if tensor.layout.startswith("FRACTAL_Z"):
        tensor = tensor._replace(groups=_groups(op, tensor))
    return logical_view(tensor, *op.input_infos[slot : slot + 1])


def _groups(op: Op, filters: Tensor) -> int:
    """Groups change how filters are packed. Where the attribute was dropped, channels tell."""
    if isinstance(stated := op.attrs.get("groups"), int) and stated > 1:
        return stated
    # A transposed convolution has the filters of the convolution that reads its result.
    images = op.input_infos if op.type in ("Conv2D", "DepthwiseConv2D") else op.outputs
    channels = _channels(images[0]) if images else 0
    depth = _channels(filters)
    return channels // depth if channels and depth and channels % depth == 0 else 1


def _channels(info: TensorInfo | Tensor) -> int:
    return max(
        dict(zip(info.origin_layout or "", info.origin_shape or (), strict=False)).get("C", 0), 0
    )
