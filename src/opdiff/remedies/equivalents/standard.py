"""What ONNX itself says that a node is: its defaults, its function body, its other versions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import (
    FunctionProto,
    ModelProto,
    NodeProto,
    TypeProto,
    checker,
    defs,
    helper,
    inliner,
    version_converter,
)

from opdiff.core.dtypes import Array
from opdiff.frameworks.onnx_nodes import attributes, bodies, defaults, reads
from opdiff.frameworks.onnx_weights import array_of
from opdiff.remedies.equivalents.sketch import Inapplicable, Sketch, require

Values = Mapping[str, Array]
_LOCAL = "opdiff"  # the domain in which a body is called, until it is inlined


def stated(sketch: Sketch) -> str:
    """The same node, with its defaults written out and its axes counted from the front."""
    require(not sketch.node.domain)
    attrs = dict(sketch.attrs)
    for key in {"axis", "axes"} & attrs.keys():
        attrs[key] = np.mod(attrs[key], max(sketch.input.ndim, 1)).tolist()
    require(attrs != attributes(sketch.node))
    return sketch.again(sketch.x, **attrs)


def function_body(sketch: Sketch) -> Sequence[str]:
    """The operator's definition in simpler operators, from a newer opset if need be."""
    kind, model = sketch.node.op_type, _alone(sketch)
    if sketch.node.domain not in ("", "ai.onnx"):
        require(model.functions)
        return _adopted(sketch, inliner.inline_local_functions(model))
    later = range(sketch.opset, defs.onnx_opset_version() + 1)
    found = next(((x, y) for x in later if (y := _body(sketch, kind, x))), None)
    if not found:
        raise Inapplicable
    opset, body = found
    model = _converted(model, opset)
    (call,) = (node for node in model.graph.node if node.op_type == kind)
    absent = (x for x in defaults(kind, opset).items() if x[0] not in attributes(call))
    call.attribute.extend([helper.make_attribute(*each) for each in absent])
    call.domain = body.domain = _LOCAL
    body.ClearField("opset_import")
    body.opset_import.extend(model.opset_import)
    model.opset_import.append(helper.make_opsetid(_LOCAL, 1))
    model.functions.append(body)
    return _adopted(sketch, inliner.inline_local_functions(model))


def next_version(sketch: Sketch) -> Sequence[str]:
    """What the version converter puts around the node, where its meaning has since changed."""
    require(not sketch.node.domain)
    model = _converted(_alone(sketch), defs.onnx_opset_version())
    require(sum(node.op_type != "Constant" for node in model.graph.node) > 1)
    return _adopted(sketch, model)


def _alone(sketch: Sketch) -> ModelProto:
    """The node as a model. Its inputs have a rank, but only the lengths that are not dynamic."""
    specimen, node = sketch.specimen, sketch.node
    require(not bodies(node))
    inputs = [helper.make_value_info(name, _type(sketch, name)) for name in reads(node)]
    outputs = [helper.make_value_info(name, _type(sketch, name)) for name in node.output if name]
    proto = specimen.model.proto
    return helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=proto.opset_import,
        functions=proto.functions,
    )


def _type(sketch: Sketch, name: str) -> TypeProto:
    if not name:
        return TypeProto()
    kind = helper.np_dtype_to_tensor_dtype(sketch.specimen.value(name).dtype)
    return helper.make_tensor_type_proto(kind, sketch.specimen.extents(name))


def _body(sketch: Sketch, kind: str, opset: int) -> FunctionProto | None:
    schema: Any = defs.get_schema(kind, opset)
    if usable := [x for x in schema.function_opset_versions if x <= opset]:
        return FunctionProto.FromString(schema.get_function_with_opset_version(max(usable)))
    if usable := [x for x in schema.context_dependent_function_opset_versions if x <= opset]:
        types = [_type(sketch, name).SerializeToString() for name in sketch.node.input]
        make = schema.get_context_dependent_function_with_opset_version
        body = FunctionProto.FromString(make(max(usable), sketch.node.SerializeToString(), types))
        return body if body.node else None
    return None


def _converted(model: ModelProto, opset: int) -> ModelProto:
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, checker.ValidationError) as error:
        raise Inapplicable from error


def _adopted(sketch: Sketch, model: ModelProto) -> Sequence[str]:
    """Write a model's nodes in the sketch's opset, with all that is constant already computed.

    Bodies compute their axes and cast their constants, which older compilers cannot follow.
    """
    specimen, given = sketch.specimen, reads(sketch.node)
    opset = next(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    fixed = {x.name: array_of(x) for x in model.graph.initializer}
    fixed |= {x.output[0]: array_of(x) for x in model.graph.node if x.op_type == "Constant"}
    fixed |= {name: specimen.value(name) for name in given if name in specimen.fixed}
    values = fixed | {name: specimen.value(name) for name in given}
    names, shapes = {name: name for name in (*given, "")}, set[str]()
    is_static = all(all(specimen.extents(name)) for name in given)
    for newer in (node for node in model.graph.node if node.op_type != "Constant"):
        node = _in_opset(newer, opset, sketch.opset, values, fixed)
        values |= specimen.model.run([node], values)
        kind, made = node.op_type, node.output[0]
        if kind == "Shape":
            shapes.add(made)
            sketch.pin(range(sketch.input.ndim * is_static))
        is_rank = kind == "Size" and node.input[0] in shapes
        if is_rank or (kind == "Shape" and is_static) or fixed.keys() >= set(reads(node)):
            fixed[made] = values[made]
        else:
            operands = (names[x] if x in names else fixed[x] for x in node.input)
            names[made] = sketch.add(kind, *operands, **attributes(node))
    require(all(x.name in names for x in model.graph.output))
    return [names[x.name] for x in model.graph.output]


def _in_opset(node: NodeProto, newer: int, opset: int, values: Values, fixed: Values) -> NodeProto:
    """The node as an older opset writes it, where settings such as `axes` are attributes."""
    kind, attrs, inputs = node.op_type, attributes(node), list(node.input)
    if kind == "CastLike":
        kind, attrs = "Cast", {"to": helper.np_dtype_to_tensor_dtype(values[inputs.pop()].dtype)}
    require(defs.has(kind, opset) and len(node.output) == 1 and not bodies(node))
    known = defs.get_schema(kind, opset).attributes
    for slot, formal in reversed(list(enumerate(defs.get_schema(kind, newer).inputs))):
        if formal.name in known and slot == len(inputs) - 1:
            require(inputs[slot] in fixed)
            attrs[formal.name] = fixed[inputs.pop()].tolist()
    attrs = {key: value for key, value in attrs.items() if key in known}
    return helper.make_node(kind, inputs, node.output, **attrs)
