"""What TensorFlow's node names and types mean for a reference."""

import re
from collections.abc import Sequence
from typing import Any

from opdiff.core.graph import OUTPUT_TYPE, Port
from opdiff.core.messages import Message
from opdiff.core.optypes import Trait, traits
from opdiff.formats import notes

_EDGE = re.compile(r"(.+):([0-9]{1,4})")
_FED = re.compile(r"_arg_(.+)_([0-9]{1,4})_[0-9]+")
_HANDLES = re.compile(r"VarHandleOp|(OneShot)?Iterator(V2)?|.*Summary(V2)?|HashTable(V2)?")

_GRAPH_TYPES = {"_Arg": "Data", "_Retval": OUTPUT_TYPE, "VarHandleOp": "Variable"}
_OPTIMISER_NOTE = Message("tensorflow.optimiser_on")


def port_of(edge: str) -> Port:
    found = _EDGE.fullmatch(edge)
    return Port(found[1], int(found[2])) if found else Port(edge, 0)


def producers(node: Any) -> tuple[Port, ...]:
    """What a NodeDef reads. An edge that begins with ^ only sets the order."""
    return tuple(port_of(edge) for edge in node.input if not edge.startswith("^"))


def true_port(port: Port) -> Port:
    """A fed tensor runs under another name: `_arg_input_0_0` is output 0 of `input`."""
    found = _FED.fullmatch(port.op)
    return Port(found[1], int(found[2])) if found else port


def plain_type(op_type: str) -> str:
    return _GRAPH_TYPES.get(op_type) or re.sub("^_Mkl(Native)?", "", op_type)


def notes_about(nodes: Sequence[tuple[str, str]]) -> list[str]:
    """What to tell about a step that ran these nodes, each a name and a type."""
    optimised = any(_shows_optimiser(*node) for node in nodes)
    random = dict.fromkeys(name for name, op_type in nodes if is_random(op_type))
    return [_OPTIMISER_NOTE] * optimised + notes.about_random(list(random))


def is_random(op_type: str) -> bool:
    return bool(traits(op_type) & Trait.RANDOM)


def _shows_optimiser(node: str, op_type: str) -> bool:
    fused = op_type.startswith("_") and re.search(r"Fused(?!BatchNorm(Grad)?(V\d)?$)", op_type)
    return bool(fused) or any(
        mark in node for mark in ("ConstantFolding/", "Optimizer/", "-Layout")
    )


def is_scratch(port: Port, op_type: str) -> bool:
    return "FusedBatchNorm" in op_type and port.slot >= (3 if "Grad" in op_type else 4)


def why_unusable(port: Port, op_type: str) -> str | None:
    """The end of a sentence about an output that must not serve as a reference."""
    if port.slot == 0 and not op_type and re.search(r"(^|/)FusedBatchNorm(V\d)?[_0-9]*$", port.op):
        return Message("tensorflow.perhaps_activated")
    if port.slot == 0 and op_type.startswith("_") and op_type.endswith("FusedBatchNormEx"):
        return Message("tensorflow.fused_with_activation")
    if is_scratch(port, op_type):
        return Message("tensorflow.scratch")
    if _HANDLES.fullmatch(op_type):
        return Message("tensorflow.handle")
    return None
