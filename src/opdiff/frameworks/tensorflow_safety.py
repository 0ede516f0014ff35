"""Keeping a TensorFlow graph, which is a program, away from files and the network."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from opdiff.core.errors import OpdiffError
from opdiff.core.messages import Message
from opdiff.formats import tf_nodes

# These write, print, or fill a table from a file. No node that can be replayed depends on them.
_SKIPPED = frozenset({
    "WriteFile", "Save", "SaveV2", "SaveSlices", "MergeV2Checkpoints", "PrintV2", "Abort",
    "InitializeTableFromTextFile", "InitializeTableFromTextFileV2",
})  # fmt: skip
_RESTORERS = frozenset({"Restore", "RestoreSlice", "RestoreV2"})  # their first input is a path
# Of the other operators with side effects, only these stay within the process.
_CONTAINED = (
    "Assert", "Assign", "Case", "HashTable", "If", "InitializeTable", "LookupTable", "MutableHash",
    "Print", "Random", "ReadVariableOp", "Resource", "Stack", "StatefulPartitionedCall",
    "TensorArray", "VarHandleOp", "VarIsInitializedOp", "Variable", "While", "DisableCopyOnRead",
)  # fmt: skip
# Parts of the names of those that TensorFlow does not count as stateful, although they reach
# files or servers, or run code that is no node of the graph.
_UNDECLARED = (
    "Dataset", "GenerateVocabRemapping", "ImmutableConst", "MatchingFiles", "MlirPassthroughOp",
    "PyFunc", "ReadFile", "XlaCustomCall",
)  # fmt: skip


def disarm(graph_def: Any, path: Path, checkpoint: Path | None = None) -> None:
    """Blank the nodes that can be skipped, and refuse any other that reaches outside the process.

    With a `checkpoint`, nodes that restore variables read it, whatever path they name.
    """
    bodies = [(graph_def.node, ":0")]
    bodies += [(function.node_def, ":output:0") for function in graph_def.library.function]
    for nodes, first_output in bodies:
        for node in list(nodes):
            if node.op in _SKIPPED:
                node.op = "NoOp"
                node.ClearField("input")
                node.ClearField("attr")
            elif checkpoint and node.op in _RESTORERS:
                node.input[:1] = [_add_path(nodes, checkpoint) + first_output]
            elif _reaches_out(node):
                raise OpdiffError(
                    Message("frameworks.unsafe_node", path=path, name=node.name, type=node.op)
                )


def _reaches_out(node: Any) -> bool:
    from tensorflow.python.framework import op_def_registry

    if (definition := op_def_registry.get(node.op)) is None:
        return False  # a function of the graph, whose own nodes are checked
    # The debugger's nodes send tensors to files and servers.
    if "debug_urls" in node.attr or any(part in node.op for part in _UNDECLARED):
        return True
    is_contained = node.op.startswith(_CONTAINED) or tf_nodes.is_random(node.op)
    return definition.is_stateful and not is_contained


def _add_path(nodes: Any, path: Path) -> str:
    """Add a constant that holds `path`, under a name that no graph can have taken."""
    from tensorflow.core.framework.types_pb2 import DT_STRING

    node = nodes.add(name=f"checkpoint_{os.urandom(8).hex()}", op="Const")
    node.attr["dtype"].type = node.attr["value"].tensor.dtype = DT_STRING
    node.attr["value"].tensor.string_val.append(os.fsencode(path))
    return str(node.name)
