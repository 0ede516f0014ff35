"""`opdiff dump-config`: choosing what a device dumps, and saying so in each runtime's way."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from opdiff.core.arguments import check_choice, listed
from opdiff.core.errors import OpdiffError, nearest
from opdiff.core.files import PathLike, output_folder, publish
from opdiff.core.graph import CONSTANT_TYPES, OUTPUT_TYPE, Graph, Op, TensorInfo
from opdiff.core.messages import Message, sentences
from opdiff.formats import acl_config
from opdiff.formats.acl_config import MODES as MODES
from opdiff.formats.acl_config import acl_json
from opdiff.formats.graphs import read_graph
from opdiff.pairing.originals import bare
from opdiff.tools.dump_config_acl import Remark, check_path
from opdiff.tools.dump_config_check import check_file

TARGETS = ("acl", "mindspore-lite", "tensorflow")


class Size(NamedTuple):
    """Of one step's dump."""

    operators: int
    nbytes: int
    unknown: int  # tensors left out, as their shapes are dynamic or unstated


@dataclass(frozen=True)
class DumpConfig:
    files: tuple[Path, ...]  # none for TensorFlow, whose `text` goes into a script
    text: str
    model_name: str
    layers: tuple[str, ...] | None  # None: every operator
    dump_path: str
    dump_path_exists: bool  # on this machine
    size: Size | None


def dump_config(
    graph: PathLike | None = None,
    out: PathLike = ".",
    *,
    target: str = "acl",
    layers: Sequence[str] = (),
    types: Sequence[str] = (),
    around: Sequence[str] = (),
    depth: int = 1,
    mode: str = "all",
    dump_path: PathLike | None = None,
    steps: str = "0",
) -> DumpConfig:
    """Write the configuration that makes a device dump the operators of a compiled `graph`.

    `layers` are names or shell patterns. `around` adds operators within `depth` steps of each.
    """
    check_choice("target", target, TARGETS)
    check_choice("mode", mode, MODES)
    layers, types, around = listed(layers), listed(types), listed(around)
    if depth < 0:
        raise OpdiffError(Message("dump_config.depth", depth=depth))
    if not acl_config.steps_are_valid(steps, least_span=1):
        raise OpdiffError(Message("dump_config.steps", steps=steps, most=acl_config.MOST_STEPS))
    remarks = () if dump_path is None else check_path("dump_path", os.fspath(dump_path))
    if fault := next((each for each in remarks if each.is_fault), None):
        raise OpdiffError(fault.text)
    if graph is None and (target != "tensorflow" or layers or types or around):
        raise OpdiffError(Message("dump_config.no_graph"))
    compiled = None if graph is None else read_graph(graph)
    chosen = choose(compiled, layers, types, around, depth) if compiled else None
    name = compiled.name if compiled else ""
    files: list[Path] = []
    if target == "tensorflow":
        where = os.fspath(dump_path or "npu_dumps")
        text = tensorflow_setup(chosen, where, mode, steps)
    else:
        if not name:
            raise OpdiffError(Message("dump_config.no_name", graph=graph))
        folder = output_folder(out)
        where = os.fspath(dump_path or (folder / "npu_dumps").resolve())
        # A path with no parent here is the device's, and is not ours to build.
        if Path(where).is_absolute() and os.access(Path(where).parent, os.W_OK):
            output_folder(where)
        text = acl_json(name, chosen, where, mode)
        files.append(publish(folder / ("acl.json" if target == "acl" else "dump.json"), text))
        if target == "mindspore-lite":
            # A relative path would be resolved against the folder of the process.
            ini = f"[ascend_context]\ndump_config_file={files[0].resolve()}\n"
            files.append(publish(folder / "config.ini", ini))
    return DumpConfig(
        tuple(files),
        text,
        name,
        None if chosen is None else tuple(chosen),
        where,
        os.path.isdir(where),
        expected_size(compiled, chosen, mode) if compiled else None,
    )


def check_dump_config(config: PathLike, graph: PathLike | None = None) -> list[Remark]:
    """What is wrong with acl.json, MindSpore Lite's INI file, or MindSpore's or msprobe's JSON."""
    return check_file(Path(config), None if graph is None else read_graph(graph))


def choose(
    graph: Graph,
    patterns: Sequence[str],
    types: Sequence[str],
    suspects: Sequence[str],
    depth: int,
) -> list[str] | None:
    """The layer list for the operators that any of the choices picks. None: all of them."""
    if not (patterns or types or suspects):
        return None
    chosen = acl_config.around(graph, {n for name in suspects for n in _named(graph, name)}, depth)
    for pattern in patterns:
        chosen.update(_named(graph, pattern))
    for kind in types:
        typed = [op.name for op in graph.ops.values() if op.type.casefold() == kind.casefold()]
        if not typed:
            known = {op.type for op in graph.ops.values()}
            raise OpdiffError(
                sentences(
                    Message("dump_config.no_type", path=graph.path, kind=kind), nearest(kind, known)
                )
            )
        chosen.update(typed)
    layers = acl_config.layers_for(graph, chosen)
    if not any(acl_config.runs_on_device(graph.ops[name]) for name in layers):
        raise OpdiffError(Message("dump_config.not_on_device"))
    return layers


def _named(graph: Graph, pattern: str) -> list[str]:
    """Compiled operators, by their own names or by those of the layers that they replace."""
    if pattern in graph.ops:
        return [pattern]
    found = [
        op.name
        for op in graph.ops.values()
        if any(
            pattern == spelled or fnmatchcase(spelled, pattern)
            for name in (op.name, *op.original_names)
            for spelled in (name, bare(name))
        )
    ]
    if not found:
        raise OpdiffError(
            sentences(
                Message("dump_config.no_operator", path=graph.path, pattern=pattern),
                nearest(pattern, graph.ops),
            )
        )
    return found


def expected_size(graph: Graph, layers: Collection[str] | None, mode: str) -> Size:
    chosen = graph.ops.values() if layers is None else [graph.ops[name] for name in layers]
    ops = [op for op in chosen if op.type not in CONSTANT_TYPES | {OUTPUT_TYPE}]
    gears = {op.subgraph for op in ops if bare(op.name) != op.name}
    # A step runs only one gear, so this is the size of the largest.
    choices = [[op for op in ops if op.subgraph not in gears - {gear}] for gear in gears] or [ops]
    return max((_size(graph, each, mode) for each in choices), key=lambda size: size.nbytes)


def _size(graph: Graph, ops: Sequence[Op], mode: str) -> Size:
    infos = [info for op in ops for info in op.outputs if mode != "input"]
    infos += [info for op in ops for info in _inputs(graph, op) if mode != "output"]
    sizes = [
        info.dtype.nbytes(math.prod(info.shape))
        for info in infos
        if info.dtype and info.shape is not None and min(info.shape, default=0) >= 0
    ]
    return Size(len(ops), sum(sizes), len(infos) - len(sizes))


def _inputs(graph: Graph, op: Op) -> Sequence[TensorInfo]:
    outputs = ((graph.ops[name].outputs if name in graph.ops else (), k) for name, k in op.inputs)
    return op.input_infos or [infos[k] if k < len(infos) else TensorInfo() for infos, k in outputs]


def tensorflow_setup(layers: Sequence[str] | None, dump_path: str, mode: str, steps: str) -> str:
    """Python for a training script. Every value is a string literal, whatever it holds."""
    options = {"dump_path": dump_path, "dump_step": steps, "dump_mode": mode}
    if layers is not None:
        options["dump_layer"] = " ".join(layers)
    literals = {key: ascii(value) for key, value in options.items()}
    parameters = "".join(
        f'npu.parameter_map["{key}"].s = tf.compat.as_bytes({text})\n'
        for key, text in literals.items()
    )
    arguments = "".join(f", {key}={text}" for key, text in literals.items())
    return f"""\
# First of all. GE then saves each compiled graph, without weights, as ge_proto_*_Build.txt.
import os
os.environ["DUMP_GE_GRAPH"] = "2"
os.environ["DUMP_GRAPH_LEVEL"] = "3"
os.environ["DUMP_GRAPH_PATH"] = os.path.join({literals["dump_path"]}, "graphs")
os.makedirs(os.environ["DUMP_GRAPH_PATH"], exist_ok=True)

# With tf.Session(config=config). If config already has an NpuOptimizer, set these on that one.
npu = config.graph_options.rewrite_options.custom_optimizers.add()
npu.name = "NpuOptimizer"
npu.parameter_map["use_off_line"].b = True
npu.parameter_map["enable_dump"].b = True
{parameters}\
config.graph_options.rewrite_options.remapping = config.graph_options.rewrite_options.OFF

# With an Estimator, instead:
# NPURunConfig(dump_config=DumpConfig(enable_dump=True{arguments}))
"""
