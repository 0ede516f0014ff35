"""`atc`, for --mode=0."""

import json
import math
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

from opdiff.core.dtypes import BY_NAME
from opdiff.core.graph import Graph
from opdiff.emulation.gears import geared
from tests.devices.cann import log
from tests.devices.cann.compiled import Compiled, write_om

_FILES = ("model", "weight", "keep_dtype", "fusion_switch_file", "insert_op_conf")
_GEARS = ("dynamic_batch_size", "dynamic_image_size", "dynamic_dims")
_KNOWN = {
    *_FILES, *_GEARS, "framework", "output", "soc_version", "input_shape", "input_format", "log",
    "precision_mode", "precision_mode_v2", "input_fp16_nodes", "quant_dumpable",
}  # fmt: skip
_SUFFIXES = {"0": ".prototxt", "3": ".pb", "5": ".onnx"}


def require(condition, code, text):
    if not condition:
        print(f"ATC run failed, Please check the detail log\n{code}: {text}")
        sys.exit(255)


def _flags(arguments):
    flags = dict(word.removeprefix("--").partition("=")[::2] for word in arguments)
    require(flags.keys() <= _KNOWN, "E10003", f"Unknown flags {flags.keys() - _KNOWN}.")
    for name in ("model", "framework", "output", "soc_version"):
        require(flags.get(name), "E10004", f"Value for [--{name}] is empty.")
    require(flags["framework"] in _SUFFIXES, "E10001", "Bad --framework.")
    require(("weight" in flags) == (flags["framework"] == "0"), "E10008", "Bad --weight.")
    require(flags["soc_version"].startswith("Ascend"), "E10001", "Bad --soc_version.")
    require(not {"precision_mode", "precision_mode_v2"} <= flags.keys(), "E10001", "Two modes.")
    require(len(flags.keys() & _GEARS) < 2, "E10009", "The flags of gears exclude each other.")
    if "dynamic_dims" in flags:
        require(flags.get("input_format") == "ND", "E10001", "--dynamic_dims needs ND.")
    for name in flags.keys() & _FILES:
        require(os.path.isfile(flags[name]), "E13000", f"Path {flags[name]} is invalid.")
        is_plain = re.fullmatch(r"[\w./-]+", os.path.realpath(flags[name]))
        require(is_plain, "E10001", f"Value [{flags[name]}] for [--{name}] is invalid.")
    return flags


def _text(flags, name):
    return Path(flags[name]).read_text() if name in flags else ""


def _switches(text):
    if not text.startswith("{"):
        return dict(line.split(":") for line in text.split())
    return {k: v for section in json.loads(text)["Switch"].values() for k, v in section.items()}


def _shapes(flags, model):
    given = dict(each.rsplit(":", 1) for each in flags.get("input_shape", "").split(";") if each)
    require(given.keys() <= {x.name for x in model.inputs}, "E10016", f"No input among {given}.")
    shapes = {}
    for each in model.inputs:
        dims = given.get(each.name, ",".join(map(str, each.shape or ())))
        require(re.fullmatch(r"[-0-9,~]*", dims), "E10001", f"{each.name} needs a shape.")
        extents = [[*map(int, dim.split("~"))] for dim in dims.split(",") if dim]
        shapes[each.name] = [[0, math.inf] if x == [-1] else [x[0], x[-1]] for x in extents]
    return shapes


def _gears(flags, shapes):
    name = next((name for name in _GEARS if name in flags), None)
    if not name:
        return []
    text = flags[name].replace(",", ";") if name == "dynamic_batch_size" else flags[name]
    gears = [[*map(int, gear.split(","))] for gear in text.split(";")]
    require(2 <= len(gears) <= 100, "E10035", "There must be 2 to 100 gears.")
    free = [axis for dims in shapes.values() for axis, (a, b) in enumerate(dims) if a != b]
    require(free, "E10031", "No axis of --input_shape is -1.")
    require(name != "dynamic_batch_size" or not any(free), "E10018", "-1 is outside the batch.")
    return gears


def _largest(compiled):
    """Inputs of the largest gear, or of some size in each range."""
    gear = max(compiled.gears, key=math.prod, default=[])
    sizes = iter(gear * len(compiled.shapes))
    return {
        name: [a if a == b else next(sizes, max(a, 1)) for a, b in dims]
        for name, dims in compiled.shapes.items()
    }


def _slot(name, array, dims, is_ranged):
    dtype = BY_NAME[array.dtype.name].ge_number
    return {"name": name, "dtype": dtype, "dims": dims, "size": 0 if is_ranged else array.nbytes}


def _described(compiled, model, inputs, outputs, is_ranged):
    described = []
    for name, array in inputs.items():
        dims = [a if a == b else -1 for a, b in compiled.shapes[name]]
        if name in compiled.flags.get("input_fp16_nodes", "").split(";"):
            array = array.astype(np.float16)
        if compiled.aipp and not described:
            array, dims = array.astype(np.uint8), [dims[0], *dims[2:], dims[1]]
        described.append(_slot(name, array, dims, is_ranged))
    if compiled.gears:
        described.append(_slot("ascend_mbatch_shape_data", np.zeros(1, np.int64), [1], False))
    results = []
    for name, array in reversed(outputs.items()):  # nothing promises the model's order
        dims = [-1] * array.ndim if is_ranged else array.shape
        results.append(_slot(f"{model.producers[name]}:{name}", array, dims, is_ranged))
    return compiled._replace(inputs=described, outputs=results)


def _unshaped(graph):
    def unknown(infos):
        return tuple(
            x._replace(shape=(-1,) * len(x.shape), origin_shape=(-1,) * len(x.origin_shape))
            for x in infos
        )

    ops = {
        name: op._replace(outputs=unknown(op.outputs), input_infos=unknown(op.input_infos))
        for name, op in graph.ops.items()
    }
    return Graph(graph.name, ops)


def main(arguments, scratch):
    log("atc", arguments)
    flags = _flags(arguments)
    paths = {_SUFFIXES[flags["framework"]]: flags["model"], ".caffemodel": flags.get("weight")}
    files = {suffix: Path(path).read_bytes().hex() for suffix, path in paths.items() if path}
    keep, switches = _text(flags, "keep_dtype"), _switches(_text(flags, "fusion_switch_file"))
    compiled = Compiled(
        flags, files, {}, [], keep.splitlines(), switches, _text(flags, "insert_op_conf")
    )
    model = compiled.model(scratch)
    shapes = _shapes(flags, model)
    compiled = compiled._replace(shapes=shapes, gears=_gears(flags, shapes))
    sizes = _largest(compiled)
    inputs = {each.name: np.ones(sizes[each.name], each.dtype) for each in model.inputs}
    emulator = compiled.emulator(model, inputs)
    is_free = any(a != b for dims in shapes.values() for a, b in dims)
    is_ranged = is_free and not compiled.gears
    if emulator.gears.sizes:
        graph = geared([*map(emulator._gear, range(len(compiled.gears)))])
    else:
        graph = _unshaped(emulator.graph) if is_free else emulator.graph
    write_om(
        Path(flags["output"] + ("_linux_x86_64.om" if is_ranged else ".om")),
        _described(compiled, model, inputs, emulator.expected, is_ranged),
        graph,
        " ".join(["atc.bin", *arguments]),
    )
    counts = {"RefreshInt64ToInt32FusionPass": "0", "ConstToAttrPass": "1"}
    passes = {name: {"effect_times": n, "match_times": "1"} for name, n in counts.items()}
    result = {"session_and_graph_id_0_0": {"graph_fusion": passes}}
    Path("fusion_result.json").write_text(json.dumps(result))
    print("ATC run success, welcome to the next use.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1:], folder)
