"""The runs that the speed benchmarks time. Each is written once, into the scratch folder."""

import os
import re
import struct
import tempfile
from pathlib import Path

import numpy as np

import opdiff
from benchmarks.timing import MIB, VENDOR
from opdiff.core import layouts
from opdiff.core.dtypes import FLOAT16
from opdiff.core.graph import Graph, Op, Port, TensorInfo
from opdiff.core.tensor import Tensor
from opdiff.formats.graphs import write_graph
from opdiff.formats.names import dump_name, reference_name
from opdiff.formats.v2 import write_dump

SCRATCH = Path(
    os.environ.get("OPDIFF_BENCHMARK_DATA") or Path(tempfile.gettempdir(), "opdiff-benchmarks")
)
DATA = VENDOR.parents[1] / "data"
TIME = 1_700_000_000_000_000


def kept(write):
    """Turn `write(folder, ...)` into a function that returns the folder, written if need be."""

    def folder_of(*args):
        folder = SCRATCH / "-".join(map(str, (write.__name__, *args)))
        if not folder.exists():
            SCRATCH.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=SCRATCH) as draft:
                write(Path(draft), *args)
                Path(draft).rename(folder)
        return folder

    return folder_of


def dumps_in(folder):
    """The vendor's tool needs the very folder of the dumps."""
    return next(path for path in (folder / "npu").rglob("*") if path.is_file()).parent


def compare_flags(folder):
    sides = ["-m", dumps_in(folder), "-g", folder / "reference"]
    return [*sides, "-f", folder / "graph.json", "-out", "{out}"]


@kept
def emulated(folder, name, batch, fault=None):
    from benchmarks import models
    from opdiff.emulation.planting import Fault

    sizes = {"tokens": 250} if name == "minilm" else {}
    faults = [Fault(fault, seed=1)] if fault else []
    models.emulator(name, batch, seed=7, sizes=sizes).write_run(folder, faults)


@kept
def demo(folder):
    opdiff.demo(folder, healthy=True)


@kept
def inputs(folder, name):
    from benchmarks import models

    for key, array in models.inputs(name).items():
        np.save(folder / f"{key}.npy", array)


def input_flags(name):
    return [f"--input={path.stem}={path}" for path in inputs(name).iterdir()]


def stored(values, layout="NC1HWC0", dtype=FLOAT16):
    recipe = layouts.design(layout, "NCHW", values.shape, dtype)
    raw = dtype.encode(recipe.pack(values))
    return Tensor(
        "", 0, dtype, recipe.stored_shape, layout, values.shape, "NCHW", fetch=raw.tobytes
    )


@kept
def chain(folder, count, *shape):
    """`count` operators in a row, each with one input and one output of this shape."""
    (folder / "npu").mkdir()
    (folder / "reference").mkdir()
    rng, ops, inputs, ports = np.random.default_rng(0), {}, [], ()
    for number in range(count):
        name, kind = f"block{number // 10}/op{number}", "Custom" if number else "Data"
        values = rng.standard_normal(shape, np.float32)
        output = stored(values)
        write_dump(
            folder / "npu" / dump_name(kind, name, number, TIME + number), name, inputs, [output]
        )
        np.save(folder / "reference" / reference_name(name, 0, TIME), values)
        info = TensorInfo(FLOAT16, "NC1HWC0", output.shape, None, "NCHW", shape)
        ops[name] = Op(name, kind, number, ports, (info,))
        inputs, ports = [output], (Port(name, 0),)
    write_graph(Graph("chain", ops), folder / "graph.json")


@kept
def trees(folder, steps, ranks=8):
    """One operator in each run. The sides differ by rounding, so that no pair is the same bytes."""
    for step, rank in np.ndindex(steps, ranks):
        values = np.random.default_rng([step, rank]).normal(size=64)
        for side, scale in (("actual", 1 + 2e-4), ("reference", 1)):
            (run := folder / side / f"20270101000000/{rank}/net/1/{step}").mkdir(parents=True)
            tensor = Tensor.of((values * scale).astype(np.float16))
            write_dump(run / dump_name("Mul", "op", 0, TIME), "op", [], [tensor])


def two_files():
    sides = ["-m", tiny_arrays() / "actual.npy", "-g", tiny_arrays() / "reference.npy"]
    return ["file_compare", *sides, "-out", "{out}"]


@kept
def tiny_arrays(folder):
    values = np.random.default_rng(0).standard_normal((4, 8), np.float32)
    np.save(folder / "actual.npy", values.astype(np.float16))
    np.save(folder / "reference.npy", values)


@kept
def overflow_record(folder):
    record = bytearray(2048)
    struct.pack_into("<3Q", record, 256, 0, 1, 7)  # the AI Core's model, stream and task
    struct.pack_into("<3Q", record, 1024, 0, 0, 32)  # its status
    raw = Tensor.of(np.frombuffer(record, np.uint8))
    write_dump(folder / dump_name("Opdebug", "Node_OpDebug", 7, TIME, 1), "", [], [raw])
    values = stored(np.random.default_rng(0).normal(0, 1e4, (8, 64, 56, 56)))
    write_dump(folder / dump_name("Add", "add", 7, TIME + 1, 1), "add", [values] * 2, [values])


@kept
def text_graph(folder, mebibytes):
    """A real training job's graph, repeated under other names."""
    source = (DATA / "graphs/ge_proto_00001_AfterInsertEventNodes.txt").read_text()
    with (folder / "ge_proto_00001_Build.txt").open("w") as file:
        for copy in range(mebibytes * MIB // len(source) + 1):
            file.write(re.sub(r'(?m)^( {2,4}(name|input): ")(?!")', rf"\g<1>copy{copy}/", source))
