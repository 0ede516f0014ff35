"""ATC's fusions in a quantised model: a product, its dequantiser and the next quantiser are one."""

from collections.abc import Callable

from opdiff.emulation.kernel import Kernel
from opdiff.emulation.operators import lower
from opdiff.emulation.patterns import Pattern, PatternMatch
from opdiff.emulation.trace import Trace

PRODUCTS = ("Conv", "Gemm", "MatMul")


def _fused(match: PatternMatch, trace: Trace) -> Kernel | None:
    """As in ATC's graphs, the quantiser's scale is not among the operator's attributes."""
    nodes = tuple(match.nodes.values())
    head = next((node for node in nodes if node.op_type in PRODUCTS), nodes[0])
    kernel = lower(head, trace)
    if head.op_type in PRODUCTS and kernel.layouts == "plain":
        return None
    inputs = [match.values.get("codes", head.input[0]), *kernel.inputs[1:]]
    inputs += [node.input[1] for node in nodes if node.op_type == "AscendDequant"]
    if addend := match.values.get("addend"):
        shape = trace[head.output[0]].shape
        fitting = [shape] if kernel.layouts == "convolution" else [shape, shape[-1:]]
        if trace[addend].shape not in fitting or trace.producer(addend) in nodes:
            return None
        inputs.append(addend)
    return kernel._replace(
        name="".join(node.name for node in nodes[nodes.index(head) :]),
        originals=nodes,
        body=nodes,
        inputs=tuple(inputs),
        attrs={name: value for name, value in kernel.attrs.items() if name != "offset_x"},
    )


def _converter(match: PatternMatch, trace: Trace) -> Kernel | None:
    """Its scale stays in float32, as an attribute."""
    (node,) = match.nodes.values()
    if not all(map(trace.is_constant, node.input[1:])):
        return None
    return lower(node, trace)._replace(inputs=(node.input[0],), layouts="any")


def _ended(cores: list[Pattern]) -> list[Pattern]:
    """Each with what may follow it, the longest first."""
    summed: list[Pattern] = [*(("Add", core, "addend") for core in cores), *cores]
    return [*(("Relu", each) for each in summed), *summed]


_AMCT = _ended([("AscendDequant", (kind,)) for kind in PRODUCTS])
_POOLS: list[Pattern] = [("MaxPool",), ("GlobalAveragePool",)]
_QDQ: list[Pattern] = [(kind, ("DequantizeLinear", "codes")) for kind in PRODUCTS]
_SHARING: list[Pattern] = [(kind,) for kind in PRODUCTS]  # their dequantiser has other readers
RULES: list[tuple[Pattern, Callable[[PatternMatch, Trace], Kernel | None]]] = [
    *((("AscendQuant", each), _fused) for each in (*_AMCT, *_POOLS)),
    *((each, _fused) for each in _AMCT),
    *((("QuantizeLinear", each), _fused) for each in (*_QDQ, *_SHARING)),
    *(((kind,), _converter) for kind in ("QuantizeLinear", "DequantizeLinear")),
]
