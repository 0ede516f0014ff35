"""Quantised models: names through the quantiser's rules, and tensors that hold integer codes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

from opdiff.core.codes import Scale
from opdiff.core.dtypes import DType
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.run import OpRecord, Run, mangle
from opdiff.core.tensor import Tensor
from opdiff.pairing.groups import number_groups
from opdiff.pairing.origins import Origins, output_info

# The names that quantisers give their nodes. A model's own `vae.quant_conv` is none of them.
_QUANTISES = re.compile(
    r"(?<!anti)_quant_layer|(^|/)Ascend(Weight)?Quant|\.(weight_)?quant[_\d]*$|(^|_)QuantizeLinear"
)
_DEQUANTISES = re.compile(
    r"_(de|anti_)quant_layer|(^|/)(AscendDequant|(Ascend)?AntiQuant)|\.(de|anti_)quant[_\d]*$"
    r"|(^|_)DequantizeLinear"
)


def is_added(name: str) -> bool:
    """Whether the quantiser added the node of this name."""
    return bool(_QUANTISES.search(name) or _DEQUANTISES.search(name))


def quantises(op: Op) -> bool:
    return any(map(_QUANTISES.search, _names(op)))


def holds_codes(run: Run, graph: Graph) -> bool:
    """Whether it is a run of the quantised model."""
    names = (name for op in run.ops for name in (op.name, op.type) if "uant" in name)
    listed = (x for op in graph.ops.values() for x in op.original_names if "uant" in x)
    return run.is_quantised or any(map(is_added, chain(names, filter(run.find, listed))))


def stated_scale(op: Op) -> Scale | None:
    """The scale of the codes that `op` makes. AscendQuant's `scale` is the step's inverse."""
    prefix = "" if op.type == "AscendQuant" else "quant_"
    scale, offset = (op.attrs.get(prefix + name) for name in ("scale", "offset"))
    if not (isinstance(scale, float) and scale > 0 and isinstance(offset, int | float)):
        return None
    return Scale(scale ** (-2 if op.attrs.get(prefix + "sqrt_mode") else -1), float(offset))


def is_quantised(reference: Run, rules: Graph) -> bool:
    """Whether the reference is of the quantised model itself, whose names need no rules."""
    added = (op for op in rules.ops.values() if is_added(op.name) or is_added(op.type))
    return reference.is_quantised or any(reference.find(op.name) for op in added)


def quantised_model(rules: Graph) -> Graph:
    """The graph behind a quantised model's own tensors: the rules, less what they lead to."""

    def plain(op: Op) -> Op:
        outputs = tuple(info._replace(origin=None) for info in op.outputs or (TensorInfo(),))
        return op._replace(originals=None, is_multiop=False, outputs=outputs)

    return replace(rules, ops={name: plain(op) for name, op in rules.ops.items()})


def through_rules(graph: Graph, rules: Graph, origin_of: Callable[[Op, int], Port | None]) -> Graph:
    """The compiled graph, naming the original model's nodes where it named the quantised one's.

    `origin_of` gives an output's name in the quantised model.
    """

    stated = Origins(rules, number_groups(rules), {})

    def rename(op: Op) -> Op:
        if not any(name in rules.ops for name in op.original_names) and op.originals != ():
            return op
        # A quantiser belongs to the next layer, but ATC fuses it into the one before.
        *own, last = op.original_names or ("",)
        own += [last] * bool(last and not (own and _QUANTISES.search(last)))
        names = (x for name in own for x in _originals(rules, name))
        outputs = [
            _rename_output(x, origin_of(op, i), rules, stated) for i, x in enumerate(op.outputs)
        ]
        originals = tuple(dict.fromkeys(names))
        attrs = op.attrs
        if last in rules.ops and (scale := stated_scale(rules.ops[last])):
            attrs = {"quant_scale": 1 / scale.step, "quant_offset": scale.zero, **attrs}
        return op._replace(originals=originals, outputs=tuple(outputs), l1_group=None, attrs=attrs)

    return replace(graph, ops={name: rename(op) for name, op in graph.ops.items()})


def _originals(rules: Graph, name: str) -> tuple[str, ...]:
    return rules.ops[name].original_names if name in rules.ops else (name,)


def _rename_output(
    info: TensorInfo, quantised: Port | None, rules: Graph, origins: Origins
) -> TensorInfo:
    if quantised is None or quantised.op not in rules.ops:
        return info._replace(origin=quantised)
    rule = rules.ops[quantised.op]
    if quantises(rule._replace(originals=())) and rule.inputs and rule.inputs[0].op in rules.ops:
        quantised = rule.inputs[0]  # its codes stand for the values that it read
        rule = rules.ops[quantised.op]
    if not info.origin_layout:
        stated = output_info(rule, quantised.slot)
        info = info._replace(origin_layout=stated.origin_layout, origin_shape=stated.origin_shape)
    origin = origins.own(rule, quantised.slot)
    if not origin and "dequant" in rule.name.lower() and len(set(rule.original_names)) == 1:
        origin = Port(rule.original_names[0], quantised.slot)  # it ends its layer's group
    return info._replace(origin=origin or quantised)


def before_quantising(graph: Graph, reference: Run) -> Graph:
    """The graph for a float reference: the quantiser's outputs name the values that they hold."""
    ops = dict(graph.ops)
    named = {mangle(name) for op in ops.values() for name in (op.name, *op.original_names)}
    # The quantiser may have folded such nodes, as BatchNorm, into a product. Only its rules tell.
    has_folded = any(x.outputs and mangle(x.name) not in named for x in reference.ops)

    def origin(op: Op, slot: int) -> Port | None:
        stated = output_info(op, slot).origin
        names = [stated.op] if stated else op.original_names[-1:]
        if not any(map(is_added, names)):
            return stated or (Port(names[0], slot) if len(op.original_names) == 1 else None)
        if own := [name for name in op.original_names if not is_added(name)]:
            is_product = any(
                map(_DEQUANTISES.search, op.original_names[op.original_names.index(own[-1]) :])
            )
            return None if is_product and has_folded else Port(own[-1], 0)
        source = op.inputs[0] if op.inputs and op.inputs[0].op in ops else None
        if not source or (has_folded and op.type == "AscendDequant") or _is_reshaped(op, ops):
            return None
        return held.get(source)

    held: dict[Port, Port | None] = {}
    for op in graph.order:
        outputs = list(op.outputs)
        for slot, info in enumerate(outputs):
            port, is_inserted = Port(op.name, slot), op.originals == () and op.inputs
            held[port] = held.get(op.inputs[0]) if is_inserted else origin(op, slot)
            if held[port] and is_added(info.origin.op if info.origin else op.type):
                outputs[slot] = info._replace(origin=held[port])
        ops[op.name] = op._replace(outputs=tuple(outputs))
    return replace(graph, ops=ops)


def _is_reshaped(op: Op, ops: Mapping[str, Op]) -> bool:
    """Whether the compiler dropped a Reshape just before it."""
    made = output_info(ops[op.inputs[0].op], op.inputs[0].slot).origin_shape
    return any(info.origin_shape not in (None, made) for info in op.input_infos[:1] if made)


def regions(
    graph: Graph, records: Mapping[str, OpRecord], rules: Graph | None = None
) -> tuple[set[Port], set[str]]:
    """The tensors that hold codes, not values; and the operators that compute with codes."""
    marked = [op for op in graph.ops.values() if "uant" in "".join(_names(op))]
    opening = {op.name for op in marked if quantises(op)}
    closing = {op.name for op in marked if any(map(_DEQUANTISES.search, _names(op)))}
    coded: set[Port] = set()
    touched = set(closing)
    for op in graph.order if opening or closing else ():
        inside = not coded.isdisjoint(op.inputs)
        if not (inside or op.name in opening):
            continue
        dtypes = _output_dtypes(op, records.get(op.name))
        has_integers = any(dtype and dtype.kind == "int" for dtype in dtypes.values())
        closes = op.name in closing
        for slot, dtype in dtypes.items():
            origin = output_info(op, slot).origin
            if dtype and dtype.kind == "int":  # after a dequantiser, wide ones are indices
                is_coded = not closes or dtype.bits <= 16
            elif origin and is_added(origin.op):
                is_coded = bool(closing and _QUANTISES.search(origin.op))
            else:  # simulated quantisation keeps its codes in floats, until a dequantiser
                is_coded = bool(closing) and not closes and not has_integers
            if is_coded:
                coded.add(Port(op.name, slot))
            if is_coded or inside:
                touched.add(op.name)
    # In a QDQ model, what reads dequantised values has quantised constants too.
    readers = [op.name for op in marked if op.type == "DequantizeLinear"]
    for name in readers:
        touched.update(graph.consumers[name])
        readers += [
            x for x in graph.consumers[name] if graph.ops[x].originals == () and x not in readers
        ]
    if rules:  # a compiler may absorb the quantiser's nodes without listing them
        layers = regions(rules, {})[1]
        touched |= {x.name for x in graph.ops.values() if not layers.isdisjoint(x.original_names)}
    return coded, touched


def shares_all_losses(graph: Graph, constants: frozenset[str], reference: Run) -> bool:
    """Whether only weights are quantised, and the reference was given the same ones.

    Both sides then compute in floats from the same values, and no tolerance need be wider.
    """
    added = [op for op in graph.ops.values() if "uant" in "".join(_names(op))]
    added = [op for op in added if any(map(is_added, _names(op)))]
    are_weights = bool(added) and all(op.name in constants or not op.inputs for op in added)
    return are_weights and (reference.is_quantised or all(reference.find(x.name) for x in added))


def _names(op: Op) -> tuple[str, ...]:
    return (op.type, op.name, *(op.originals or ()))


def _output_dtypes(op: Op, record: OpRecord | None) -> dict[int, DType | None]:
    dtypes = {slot: info.dtype for slot, info in enumerate(op.outputs)}
    for slot, tensor in record.outputs.items() if record else ():
        if isinstance(tensor, Tensor):
            dtypes[slot] = dtypes.get(slot) or tensor.dtype
    return dtypes or {0: None}
