"""What a compiled graph says about its operators. ATC says much less than it knew."""

from collections.abc import Sequence
from typing import Any

from opdiff.core.graph import Op, Port
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.expansion import is_expanded
from opdiff.emulation.kernel import Kernel
from opdiff.emulation.trace import Trace


def listed_ops(steps: Sequence[Instruction], trace: Trace, suffix: str = "") -> dict[str, Op]:
    """The operators as the graph file and the dumps state them. Every node has gained `suffix`."""
    ops: dict[str, Op] = {}
    for step in steps:
        op = step.op
        if suffix:
            origins = [info.origin for info in op.outputs]
            op = _from(op, [port and port._replace(op=port.op + suffix) for port in origins])
        ops[op.name] = _listed(op, step.kernel, trace, suffix) if step.kernel else op
        if op.type == "Conv2D" and step.kernel and is_expanded(step.kernel.originals[0], trace):
            # The input of a 1-D convolution is reshaped by one of that node's own pieces.
            feeder = ops[op.inputs[0].op]
            if feeder.type == "TransData":
                ops[feeder.name] = _from(feeder, [Port(step.kernel.originals[0].name, 0)])
    return ops


def _listed(op: Op, kernel: Kernel, trace: Trace, suffix: str) -> Op:
    op = op._replace(attrs=_attributes(kernel), original_types=())
    node, *others = kernel.originals
    nowhere = [None] * len(op.outputs)
    if others:
        return op._replace(originals=_fused_names(kernel, trace, suffix))
    # A pass that turns a constant input into an attribute records the node and its output.
    was_rewritten = kernel.type.endswith("D") and kernel.layouts != "convolution"
    if is_expanded(node, trace):
        if was_rewritten and len(kernel.body) == 1 and kernel.body[0] is node:
            return op._replace(originals=(node.name, node.name))
        return _from(op, nowhere)._replace(originals=(node.name,))
    if was_rewritten or op.name != node.name + suffix:
        return op._replace(originals=(node.name + suffix,))
    return _from(op, nowhere)._replace(originals=None)


def _attributes(kernel: Kernel) -> dict[str, Any]:
    passes = [*kernel.passes, *filter(None, [kernel.ub_pass])]
    named: dict[str, Any] = {"pass_name": passes} if passes else {}
    if kernel.ub_pass:  # a new operator, which takes only its first member's type
        return {**named, "pass_name_ub": kernel.ub_pass}
    return {**kernel.attrs, **named}


def _fused_names(kernel: Kernel, trace: Trace, suffix: str) -> tuple[str, ...]:
    """In the passes' order, not the dataflow's: a bias and its Constant come before the product."""
    nodes = list(kernel.originals)
    if "MatMulBiasAddFusionPass" in kernel.passes and nodes[1].op_type == "Add":
        makers = (trace.producer(name) for name in nodes[1].input if trace.is_constant(name))
        nodes[:2] = [*filter(None, makers), nodes[1], nodes[0]]
    return tuple(node.name + ("" if is_expanded(node, trace) else suffix) for node in nodes)


def _from(op: Op, origins: Sequence[Port | None]) -> Op:
    pairs = zip(op.outputs, origins, strict=True)
    return op._replace(outputs=tuple(info._replace(origin=origin) for info, origin in pairs))
